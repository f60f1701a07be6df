"""Export transformers from Hugging Face to ONNX: python -m benchmarks.transformer_exports NAME OUT.onnx."""

import sys

import torch
import transformers

NAMES = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "vit": "google/vit-base-patch16-224",
    "gpt2": "openai-community/gpt2",
}


class Logits(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, names: list[str], **fixed: object) -> None:
        super().__init__()
        self.network, self.names, self.fixed = network, names, fixed

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.network(**dict(zip(self.names, inputs, strict=True)), **self.fixed).logits


def export_whisper_encoder(path: str) -> None:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager").encoder
    torch.onnx.export(
        encoder.eval(),
        (torch.zeros(1, 80, 3000),),
        path,
        input_names=["input_features"],
        output_names=["last_hidden_state"],
        dynamic_axes={"input_features": {0: "batch"}, "last_hidden_state": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def export(name: str, path: str) -> None:
    if name == "whisper":
        export_whisper_encoder(path)
        return
    tokens, sequence = torch.ones(2, 16, dtype=torch.int64), {0: "batch", 1: "length"}
    kind, inputs, axes, fixed = {
        "distilbert": ("SequenceClassification", {"input_ids": tokens, "attention_mask": tokens.clone()}, sequence, {}),
        "vit": ("ImageClassification", {"pixel_values": torch.zeros(1, 3, 224, 224)}, {0: "batch"}, {}),
        "gpt2": ("CausalLM", {"input_ids": tokens, "attention_mask": tokens.clone()}, sequence, {"use_cache": False}),
    }[name]
    network = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(NAMES[name], attn_implementation="eager")
    # GPT-2's own layers export as Gemm, which the peers' weight-only quantizers pass over.
    transformers.Conv1D.forward = lambda self, x: x @ self.weight + self.bias
    names = ["input"] if name == "vit" else list(inputs)
    torch.onnx.export(
        Logits(network, list(inputs), **fixed).eval(),
        tuple(inputs.values()),
        path,
        input_names=names,
        output_names=["logits"],
        dynamic_axes=dict.fromkeys(names, axes) | {"logits": axes if name == "gpt2" else {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    export(*sys.argv[1:])

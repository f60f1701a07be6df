"""Export small text models from Hugging Face, once, to folders with their configuration and tokenizer."""

from pathlib import Path
from typing import Any

from benchmarks.subjects import CACHE

_AXES = {0: "batch", 1: "length"}
_TEXT = ["input_ids", "attention_mask"]


def _export(call: Any, network: Any, inputs: dict[str, Any], output: str, axes: dict, path: Path) -> None:
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return call(**dict(zip(inputs, tensors, strict=True)))[0]

    dynamic = {name: {0: "batch", 1: "source" if "encoder" in name else "length"} for name in inputs} | {output: axes}
    names = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": dynamic}
    torch.onnx.export(Wrapped().eval(), tuple(inputs.values()), path, **names, opset_version=17, dynamo=False)


def exported(name: str, kind: str = "") -> Path:
    """`kind` is what follows `AutoModelFor` in the name of the class."""
    if (folder := CACHE / "text" / name.split("/")[1]).joinpath("config.json").exists():
        return folder
    import torch
    import transformers

    network = getattr(transformers, f"AutoModel{'For' * bool(kind)}{kind}").from_pretrained(
        name, attn_implementation="eager"
    )
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    names = [*_TEXT, *["token_type_ids"] * (network.config.model_type == "bert")]
    inputs = {one: torch.ones(2, 9, dtype=torch.int64) for one in names}
    if kind == "Seq2SeqLM":

        def decode(input_ids: Any, encoder_attention_mask: Any, encoder_hidden_states: Any) -> Any:
            encoded = {"encoder_outputs": (encoder_hidden_states,), "attention_mask": encoder_attention_mask}
            return network(decoder_input_ids=input_ids, **encoded, use_cache=False)

        _export(network.encoder, network, inputs, "last_hidden_state", _AXES, folder / "encoder_model.onnx")
        inputs = {
            "input_ids": torch.ones(2, 5, dtype=torch.int64),
            "encoder_attention_mask": inputs["attention_mask"],
            "encoder_hidden_states": torch.zeros(2, 9, network.config.d_model),
        }
        _export(decode, network, inputs, "logits", _AXES, folder / "decoder_model.onnx")
    else:
        network.config.use_cache = False
        axes = {0: "batch"} if kind == "SequenceClassification" else _AXES
        _export(network, network, inputs, "logits" if kind else "last_hidden_state", axes, folder / "model.onnx")
    network.config.save_pretrained(folder)
    return folder

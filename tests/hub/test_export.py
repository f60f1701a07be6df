"""From safetensors to ONNX. PyTorch is the oracle."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import session, sqnr
from tiny_folders import safetensors_folder, write_clips, write_texts

import bittrue
from bittrue._data.samples.inputs import model_inputs
from bittrue._hub.export.exporter import export_folder
from bittrue._hub.folder import configuration
from bittrue._hub.folder.model_folder import open_folder
from bittrue._hub.generation.greedy import Generator, find_roles
from bittrue._readers.models import read_model
from bittrue._support.process.progress import Progress

TOKENS = np.random.default_rng(1).integers(5, 300, (4, 21))
TEXT = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS), "token_type_ids": np.zeros_like(TOKENS)}
NODE_PACKAGES = Path(__file__).parents[2] / ".venv/js"


def exported(path):
    export_folder(folder := open_folder(path, Progress()), folder.scratch, Progress())
    folder.take_export()
    return folder


def in_pytorch(model, feeds):
    with torch.no_grad():
        return model.float()(**{name: torch.from_numpy(one) for name, one in feeds.items()})[0].numpy()


@pytest.mark.parametrize(
    ("architecture", "output", "dtype"),
    [("BertModel", "last_hidden_state", None), ("BertForTokenClassification", "logits", torch.bfloat16)],
)
def test_a_text_encoder_goes_from_safetensors_to_a_result(architecture, output, dtype, cli, tmp_path):
    model = safetensors_folder(tmp_path / "float", architecture, dtype)
    done = cli(
        "quantize", "float", "--data", write_texts(tmp_path / "t.txt"), "--effort", "fast", "-o", "int8", "--force"
    )
    assert done.status == 0, done.err
    assert not [*tmp_path.glob("int8/*.safetensors"), *tmp_path.glob("float/onnx")]
    assert (tmp_path / "int8/tokenizer.json").exists()
    found = session((tmp_path / "int8/onnx/model.onnx").read_bytes()).run([output], TEXT)[0]
    assert 20 < sqnr(in_pytorch(model, TEXT), found) < 70


def test_a_vision_encoder_takes_any_batch(tmp_path, rng):
    model, folder = safetensors_folder(tmp_path, "ViTForImageClassification"), exported(tmp_path)
    feeds = {"pixel_values": rng.normal(size=(5, 3, 32, 32)).astype(np.float32)}
    found = session(folder.path("onnx/model.onnx").read_bytes()).run(["logits"], feeds)[0]
    assert sqnr(in_pytorch(model, feeds), found) > 80


@pytest.mark.parametrize(("architecture", "heads"), [("GPT2LMHeadModel", 4), ("LlamaForCausalLM", 2)])
def test_a_decoder_goes_on_from_its_cache(architecture, heads, tmp_path):
    model, folder = safetensors_folder(tmp_path, architecture), exported(tmp_path)
    decoder = session(folder.path("onnx/model.onnx").read_bytes())
    names = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    cache = [np.zeros((4, heads, 0, 16), np.float32)] * 4
    for start, stop in ((0, 20), (20, 21)):
        feeds = {"input_ids": TOKENS[:, start:stop], "attention_mask": np.ones((4, stop), np.int64)}
        feeds |= {"position_ids": np.tile(np.arange(start, stop), (4, 1)), **dict(zip(names, cache, strict=True))}
        logits, *cache = decoder.run(["logits", *(one.replace("past_key_values", "present") for one in names)], feeds)
    assert sqnr(in_pytorch(model, {"input_ids": TOKENS})[:, -1:], logits) > 80


@pytest.mark.parametrize("architecture", ["T5ForConditionalGeneration", "WhisperForConditionalGeneration"])
def test_an_encoder_decoder_generates_what_pytorch_would(architecture, tmp_path, rng):
    model, folder = safetensors_folder(tmp_path, architecture), exported(tmp_path)
    assert folder.models == ["onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"]
    feeds = {"input_ids": TOKENS[:1], "attention_mask": np.ones((1, 21), np.int64)}
    if "Whisper" in architecture:
        feeds = {"input_features": rng.normal(size=(1, 80, 100)).astype(np.float32)}
    files = {name: folder.path(name) for name in folder.models}
    interfaces = {name: model_inputs(read_model(path).model) for name, path in files.items()}
    generator = Generator(find_roles(interfaces), files, interfaces, configuration.generation_settings(folder))
    tokens = generator.generate(feeds).tokens
    assert len(tokens) > 3
    assert in_pytorch(model, feeds | {"decoder_input_ids": np.array([tokens[:-1]])})[0].argmax(1).tolist() == tokens[1:]


def test_sizes_that_an_old_configuration_leaves_out_are_written(tmp_path):
    safetensors_folder(tmp_path / "float", "T5ForConditionalGeneration")
    config = json.loads((tmp_path / "float/config.json").read_text())
    del config["num_decoder_layers"]
    (tmp_path / "float/config.json").write_text(json.dumps(config))
    bittrue.quantize(tmp_path / "float", activations="dynamic", effort="fast").export(tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written == written | config | {"num_decoder_layers": 1}


def test_a_speech_model_goes_from_safetensors_to_one_summary(cli, tmp_path):
    safetensors_folder(tmp_path / "float", "WhisperForConditionalGeneration")
    done = cli("quantize", "float", "--data", write_clips(tmp_path / "clips"), "--effort", "fast", "-o", "int8")
    assert done.status == 0, done.err
    assert (done.out.count("Verdict"), "real-time factor" in done.out) == (1, True)


def test_a_size_that_was_traced_as_a_constant_is_caught(tmp_path, monkeypatch):
    model = safetensors_folder(tmp_path / "my model", "BertForSequenceClassification")
    forward = type(model).forward

    def by_length(self, input_ids, attention_mask, token_type_ids):
        found = forward(self, input_ids, attention_mask, token_type_ids)
        return {"logits": found.logits * int(input_ids.shape[1])}

    monkeypatch.setattr(type(model), "forward", by_length)
    with pytest.raises(bittrue.InputError, match=r"differs from PyTorch's.*'.*my model' --task text-classification"):
        bittrue.quantize(tmp_path / "my model", activations="dynamic")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["Custom"], "auto_map": {"AutoModel": "custom.Custom"}}, "Bittrue does not run"),
        ({"architectures": ["BertForTokenClassification"]}, "safetensors lack classifier"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
    ],
)
def test_what_cannot_be_exported_gets_its_cause(change, cause, tmp_path):
    safetensors_folder(tmp_path, "BertModel")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(bittrue.InputError, match=cause):
        bittrue.quantize(tmp_path, activations="dynamic")
    assert not (tmp_path / "executed").exists()


def with_side_file(tmp_path, monkeypatch):
    model = safetensors_folder(tmp_path / "float", "BertForSequenceClassification")
    result = bittrue.quantize(tmp_path / "float", write_texts(tmp_path / "t.txt"), effort="fast", activations="dynamic")
    monkeypatch.setattr("bittrue._graph.core.serial._SINGLE_FILE_BYTES", 1000)
    result.export(tmp_path / "out")
    return model


def test_external_data_is_named_as_transformers_js_wants(tmp_path, monkeypatch):
    with_side_file(tmp_path, monkeypatch)
    assert sorted(path.name for path in (tmp_path / "out/onnx").iterdir()) == ["model.onnx", "model.onnx_data"]
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["transformers.js_config"] == {"use_external_data_format": {"model.onnx": 1}}
    assert onnx.load(tmp_path / "out/onnx/model.onnx").graph.initializer


@pytest.mark.skipif(not NODE_PACKAGES.exists(), reason="needs `make node-check`")
def test_transformers_js_loads_a_result_with_external_data(tmp_path, monkeypatch):
    model = with_side_file(tmp_path, monkeypatch)
    script = """
        const { AutoModelForSequenceClassification, AutoTokenizer } = require("@huggingface/transformers");
        const folder = process.argv[1];
        (async () => {
            const model = await AutoModelForSequenceClassification.from_pretrained(folder, { dtype: "fp32" });
            const tokenizer = await AutoTokenizer.from_pretrained(folder);
            console.log(JSON.stringify((await model(tokenizer("w1 w20 w7"))).logits.tolist()));
        })();
    """
    environment = os.environ | {"NODE_PATH": str(NODE_PACKAGES / "node_modules")}
    printed = subprocess.check_output(["node", "-e", script, tmp_path / "out"], env=environment)
    assert sqnr(in_pytorch(model, {"input_ids": np.array([[2, 6, 25, 12, 3]])}), np.array(json.loads(printed))) > 20

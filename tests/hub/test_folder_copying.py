"""A folder's result gets what the loaders read, and nothing else."""

import json

import onnx
import pytest
from tiny_folders import text_encoder, write_folder, write_texts

import bittrue
from bittrue._hub.folder.model_folder import open_folder
from bittrue._support.process.progress import Progress

LOADED = {
    "transformers": {
        "config.json": {"auto_map": {"AutoModel": "modeling.Net"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["owner/name--words.Slow", None]}},
        "modeling.py": "from .layers import Block",
        **dict.fromkeys(["layers.py", "words.py", "spiece.model", "sentencepiece.bpe.model", "merges.txt"], ""),
        **dict.fromkeys(["chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE", "README.md"], ""),
        **{f"{name}_config.json": {} for name in ("generation", "processor", "preprocessor", "ort")},
    },
    "sentence-transformers": {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "head", "type": "custom_st.Head"}],
        **{name: {} for name in ("1_Pooling/config.json", "head/config.json", "sentence_bert_config.json")},
        **dict.fromkeys(["head/model.safetensors", "custom_st.py"], ""),
    },
    "onnxruntime-genai": {"genai_config.json": {"model": {"vision": {"config_filename": "eye.json"}}}, "eye.json": {}},
    "diffusers": {
        "model_index.json": {"_class_name": "Pipe", "scheduler": ["diffusers", "S"], "tokenizer_2": ["own", "T"]},
        **{name: {} for name in ("scheduler/scheduler_config.json", "tokenizer_2/vocab.json")},
        "tokenizer_2/own.py": "",
    },
    "piper": {"model.onnx.json": {}, "MODEL_CARD": ""},
    "kokoro": {"voices/af_heart.bin": "", "tokenizer.json": {}},
}
PRIVATE = {
    **dict.fromkeys(["notes.txt", "notes.md", "train.py", ".env", "training_args.bin", "model.safetensors"], ""),
    **dict.fromkeys(["calibration/README.md", "calibration/vocab.txt", "1_Pooling/notes.txt", "voices/me.wav"], ""),
    **{name: {} for name in ("checkpoint-5/config.json", "2024_runs/config.json", "wandb_config.json", "eval.json")},
}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def copied(source, output, data=None, **options):
    bittrue.quantize(source, data, activations="dynamic", effort="fast", **options).export(output)
    names = {path.relative_to(output).as_posix() for path in output.rglob("*") if not path.is_dir()}
    assert not any(path.is_symlink() for path in output.rglob("*"))
    return names - {"model.onnx", "bittrue.json"}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "float", {"model.onnx": text_encoder()})


@pytest.mark.parametrize("loader", LOADED)
def test_only_what_a_loader_reads_is_copied(loader, folder, tmp_path):
    write_files(folder, LOADED[loader] | PRIVATE)
    assert copied(folder, tmp_path / "out") == {*LOADED[loader], "vocab.txt"}
    assert open_folder(folder, Progress()).left_out == sorted(PRIVATE)


@pytest.mark.parametrize("source", ["dict.txt", "d*.txt"])
def test_the_users_samples_stay_behind_whatever_their_name(source, folder, tmp_path):
    write_texts(folder / "dict.txt")
    assert copied(folder, tmp_path / "out", eval=str(folder / source)) == {"vocab.txt"}


def test_links_are_followed_only_inside_the_folder(folder, tmp_path):
    write_files(tmp_path, {"secret.json": {"key": 1}, "theirs/a.bin": "", "float/terms": "MIT", "float/.env": "key"})
    links = {"config.json": "../secret.json", "voices": "../theirs", "LICENSE": "terms", "README.md": ".env"}
    for name, target in (links | {"merges.txt": "nowhere"}).items():
        (folder / name).symlink_to(target)
    assert copied(folder, tmp_path / "out") == {"vocab.txt", "LICENSE"}
    assert open_folder(folder, Progress()).left_out == [
        ".env",
        "README.md",
        "config.json",
        "merges.txt",
        "terms",
        "voices",
    ]


def test_weights_are_not_read_through_a_link_to_elsewhere(folder, tmp_path):
    onnx.save(text_encoder(), folder / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    (folder / "model.onnx_data").symlink_to((folder / "model.onnx_data").rename(tmp_path / "other"))
    with pytest.raises(bittrue.InputError, match=r"model\.onnx_data is a link"):
        bittrue.quantize(folder, activations="dynamic")


def test_a_snapshot_in_the_hubs_cache_is_copied_from_its_blobs(folder, tmp_path):
    onnx.save(text_encoder(), folder / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    snapshot = tmp_path / "models--owner--name/snapshots/abc"
    snapshot.mkdir(parents=True)
    blobs = folder.rename(snapshot.parents[1] / "blobs")
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / str(number)).name}")
    (tmp_path / "secret").write_text("key")
    (snapshot / "README.md").symlink_to(tmp_path / "secret")
    assert copied(snapshot, tmp_path / "out") == {"vocab.txt"}

"""A name on the Hub, served by a stand-in that keeps the layout of the client's cache."""

import types

import huggingface_hub
import onnx
import pytest
from huggingface_hub import constants, errors
from tiny_folders import text_encoder, write_folder

import bittrue

QUICK = {"activations": "dynamic", "effort": "fast"}


def failure(kind):
    """The client's constructors differ between its releases."""
    return kind.__new__(kind)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = write_folder(tmp_path / "remote", {"onnx/model_quantized.onnx": text_encoder()}, config={})
    onnx.save(text_encoder(), files / "onnx/model.onnx", save_as_external_data=True, location="vocab.json")
    (files / "model.safetensors").write_text("weights")
    names = [path.relative_to(files).as_posix() for path in files.rglob("*") if path.is_file()]
    repository, hub = tmp_path / "cache/models--owner--name", types.SimpleNamespace(asked=[], error=None)

    def model_info(name, revision):
        if hub.error is not None:
            raise hub.error
        return types.SimpleNamespace(siblings=[types.SimpleNamespace(rfilename=name) for name in names])

    def download(name, file, revision):
        hub.asked.append((file, revision))
        blob, link = repository / "blobs" / str(names.index(file)), repository / "snapshots/abc" / file
        reference = repository / "refs" / (revision or "main")
        for path in (blob, link, reference):
            path.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes((files / file).read_bytes())
        reference.write_text("abc")
        link.unlink(missing_ok=True)
        link.symlink_to(blob)
        return str(link)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub


def test_only_what_is_needed_is_fetched_and_float_weights_are_not_copied(hub, tmp_path):
    bittrue.quantize("owner/name", revision="v2", **QUICK).export("out")
    wanted = "config.json", "vocab.txt", "onnx/model.onnx", "onnx/vocab.json"
    assert set(hub.asked) == {(name, "v2") for name in wanted}
    assert [path.name for path in (tmp_path / "out/onnx").iterdir()] == ["model.onnx"]
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_a_cached_name_works_offline(hub, tmp_path):
    bittrue.quantize("owner/name", **QUICK).export("online")
    hub.error = ConnectionError("no route")
    bittrue.quantize("owner/name", **QUICK).export("offline")
    assert len({(tmp_path / name / "onnx/model.onnx").read_bytes() for name in ("online", "offline")}) == 1
    with pytest.raises(bittrue.InputError, match="no route"):
        bittrue.quantize("owner/name", revision="v2", **QUICK)


def test_a_file_in_the_cache_finds_its_side_file(hub, tmp_path):
    bittrue.quantize("owner/name", **QUICK)
    linked = tmp_path / "cache/models--owner--name/snapshots/abc/onnx/model.onnx"
    assert bittrue.quantize(linked, **QUICK).summary.size.integer_weight_share > 0.9


@pytest.mark.parametrize(
    ("kind", "remedy"),
    [(errors.GatedRepoError, "Ask for access at .*owner/name"), (errors.RevisionNotFoundError, "no revision 'v2'")],
)
def test_a_refusal_names_its_remedy(kind, remedy, hub):
    hub.error = failure(kind)
    with pytest.raises(bittrue.InputError, match=remedy):
        bittrue.quantize("owner/name", revision="v2", **QUICK)

"""What a release offered keeps working, and what it stored keeps opening. Each has a folder in `samples`."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import pytest
import stored_samples
import surface
import torch
from ai_edge_litert import schema_py_generated as schema
from support import normal, sqnr

import bittrue
import bittrue.torch

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("samples/*/surface.json"))
EXPORTS = sorted(path for release in RELEASES for path in release.glob("exports/*") if path.suffix != ".bittrue")
# Release 69469b0 leaked these internal metadata keys into the files that it wrote.
LEAKED = {"bittrue.accelerator", "bittrue.device", "bittrue.fixed_shapes", "bittrue.fixed_switches"}
# Integers are exact. Float kernels differ between CPUs, and can flip a code.
SAME_DB = 40
# Defaults that became None, as CHANGELOG.md tells.
NOW_NONE = {"bittrue.quantize": ["target"], "bittrue.torch.prepare_qat": ["target", "freeze_oscillations"]}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def pinned(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def expected(release, name):
    return np.load(release / "outputs.npz")[name]


@pytest.mark.parametrize("part", ["functions", "flags"])
def test_every_call_that_was_valid_still_is(release, part):
    present = getattr(surface, part)()
    for name, parameters in pinned(release, part).items():
        for key in ("progress", *NOW_NONE.get(name, ())):
            if present[name].get(key) == ["keyword", "None"]:
                parameters[key] = ["keyword", "None"]
        assert {key: present[name].get(key) for key in parameters} == parameters, name
        assert not [key for key, form in present[name].items() if key not in parameters and form[1] == "required"]


@pytest.fixture(scope="module")
def printed_now():
    return surface.json_keys()


def test_json_keys_and_exit_codes(release, printed_now):
    for command, printed in pinned(release, "json").items():
        assert printed_now[command]["status"] == printed["status"], command
        missing = set(printed["keys"]) - set(printed_now[command]["keys"])
        assert missing == set(), command


def test_targets_lose_nothing(release):
    present = {target["name"]: target for target in bittrue.targets()}
    for name, target in pinned(release, "targets").items():
        for key in ("suffixes", "integer_operators"):
            assert set(target[key]) <= set(present[name][key])
        for key in ("widest_bits", "kernel_bits"):
            assert target[key] <= present[name][key]


def test_exit_codes_of_a_missed_goal_a_wrong_flag_and_a_bug(cli, project, monkeypatch):
    tune = "tune model.onnx --data data.npz --eval data.npz --effort fast --max-drop 190dB --max-trials 1 -o t.onnx"
    assert cli(*tune.split()).status == 3
    assert cli("targets", "--no-such-flag").status == 2
    monkeypatch.setattr("bittrue.targets", lambda: 1 / 0, raising=False)
    assert cli("targets").status == 1
    assert issubclass(bittrue.InputError, ValueError)


@pytest.mark.parametrize("name", stored_samples.RUNS)
def test_a_run_file_opens_whole_and_can_be_saved_again(release, name, tmp_path):
    result = bittrue.load(release / f"{name}.bittrue")
    stored = json.loads(zipfile.ZipFile(release / f"{name}.bittrue").read("run.json"))
    assert holds(result.summary.to_dict(), stored["summary"])
    result.save(tmp_path / "again.bittrue")
    for opened in (result, bittrue.load(tmp_path / "again.bittrue")):
        found = bittrue.run(opened, stored_samples.RUNS[name][1][:4])["y"]
        assert sqnr(expected(release, name), found) > (SAME_DB if found.dtype.kind == "f" else 1e6)
        assert opened.formats() == result.formats()


@pytest.mark.parametrize("written", EXPORTS, ids=lambda path: f"{path.parents[1].name}-{path.name}")
def test_a_run_file_exports_what_its_release_did(written, tmp_path):
    result = bittrue.load(written.with_suffix(".bittrue"))
    result.save(tmp_path / "again.bittrue")
    content = {".onnx": onnx_content, ".tflite": tflite_content}[written.suffix]
    for number, opened in enumerate((result, bittrue.load(tmp_path / "again.bittrue"))):
        opened.export(path := tmp_path / f"{number}{written.suffix}")
        assert content(path.read_bytes(), ()) == content(written.read_bytes(), LEAKED)
    assert (tmp_path / "1_vela.tflite").exists() == (written.stem == "ethos-u")


def onnx_content(content, dropped):
    model = onnx.load_from_string(content)
    for entry in [entry for entry in model.metadata_props if entry.key in dropped]:
        model.metadata_props.remove(entry)
    return model.SerializeToString(deterministic=True)


def tflite_content(content, dropped):
    """The model without its metadata, the metadata by name, and the packed files."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    metadata = {entry.name.decode(): bytes(model.buffers[entry.buffer].data) for entry in model.metadata or ()}
    model.buffers = model.buffers[: 1 + max(tensor.buffer for graph in model.subgraphs for tensor in graph.tensors)]
    model.metadata, builder, files = None, flatbuffers.Builder(0), {}
    builder.Finish(model.Pack(builder))
    if zipfile.is_zipfile(stream := io.BytesIO(content)):
        with zipfile.ZipFile(stream) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
    return builder.Output(), {name: one for name, one in metadata.items() if name not in dropped}, files


def holds(present, stored):
    """Whether all that was stored is there, beside whatever came later."""
    if isinstance(stored, dict):
        return all(holds(present[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(present) == len(stored) and all(map(holds, present, stored))
    return present == stored


def test_a_tuning_history_resumes_without_repeating_a_trial(release, tmp_path):
    shutil.copytree(release / "history", workdir := tmp_path / "history")
    trials = json.loads((workdir / "history.json").read_text())["trials"]
    result = stored_samples.tune(release, workdir)
    assert result.summary.tuning.metric_calls == 0
    assert [trial.score for trial in result.summary.tuning.trials] == [trial["score"] for trial in trials]
    assert sqnr(expected(release, "tuned"), *bittrue.run(result, normal(4, 24)).values()) > SAME_DB
    further = stored_samples.tune(release, workdir, max_drop="30dB", max_trials=len(trials) + 1).summary.tuning
    assert (further.metric_calls, len(further.trials)) == (1, len(trials) + 1)
    assert not list(workdir.glob("earlier-*"))


@pytest.mark.parametrize("name", stored_samples.TRAINING)
def test_a_training_checkpoint_loads_and_converts(release, name):
    module, images = stored_samples.prepared(stored_samples.TRAINING[name]), torch.tensor(stored_samples.IMAGES[:4])
    wanted = expected(release, f"qat-{name}")
    assert sqnr(wanted, module.eval()(images).detach().numpy()) < 10
    module.load_state_dict({key: torch.tensor(array) for key, array in np.load(release / f"qat-{name}.npz").items()})
    assert sqnr(wanted, module(images).detach().numpy()) > SAME_DB
    assert bittrue.torch.convert(module, images).summary.outputs["output"].sqnr_db > 25

"""The workdir of `tune`: other people's files, a second search, and scores that no longer hold."""

import functools
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import build, exported, normal, outputs, weights

import bittrue
from bittrue import InputError
from bittrue._tuning.history.workdir import locked

TEXT = "(float[N,8] x) => (float[N,4] y) { h = MatMul(x, a)\n r = Relu(h)\n y = MatMul(r, b) }"
MODEL, DATA, FRESH = build(TEXT, a=weights(8, 16), b=weights(16, 4)), normal(24, 8), normal(16, 8, seed=1)
(WANTED,) = outputs(MODEL, FRESH)
HOLDER = """
import sys, pathlib
from bittrue._tuning.history.workdir import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def tune(workdir, model=MODEL, data=DATA, evaluation=FRESH, **options):
    options = {"effort": "fast", "max_drop": "90dB", "max_trials": 3} | options
    return bittrue.tune(model, data, evaluation, workdir=workdir, **options)


def restarted(result):
    return any("began afresh" in warning for warning in result.summary.warnings)


def version_1_digest(samples):
    text = (
        "(Preprocessing(size=None, crop=None, channels=None, divisor=None, offset=None, mean=None, std=None), {}, None)"
    )
    return hashlib.sha256(text.encode() + samples.tobytes()).hexdigest()


def test_files_that_the_search_did_not_write_stay_as_they_are(tmp_path):
    names = [f"{stem}.bittrue" for stem in ("start", "quantized", "trial-best", "trial-1", "trial-2", "trial-3")]
    for name in [*names, "earlier-1"]:
        (tmp_path / name).write_text(name)
    first, again = tune(tmp_path), tune(tmp_path)
    assert (again.summary.tuning.metric_calls, exported(again)) == (0, exported(first))
    assert restarted(tune(tmp_path, seed=1))
    assert all((tmp_path / name).read_text() == name for name in [*names, "earlier-1"])


@pytest.mark.parametrize("content", [{"loss": [0.5]}, {"version": 1, "settings": {}}])
def test_another_program_s_history_is_left_alone(content, tmp_path):
    (tmp_path / "history.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="is no tuning history"):
        tune(tmp_path)
    assert json.loads((tmp_path / "history.json").read_text()) == content


@pytest.mark.parametrize("listed", [True, False], ids=["today", "as earlier releases wrote it"])
def test_another_search_s_weights_are_never_the_result(listed, tmp_path):
    own = tune(tmp_path / "own")
    tune(tmp_path / "other", build(TEXT, a=-weights(8, 16), b=weights(16, 4)))
    for file in (tmp_path / "own").glob("*.bittrue"):
        shutil.copyfile(tmp_path / "other/start.bittrue", file)
    if not listed:
        history = json.loads((tmp_path / "own/history.json").read_text())
        del history["files"], history["settings"]["cut"], history["settings"]["labels"]
        history["settings"] |= {"data": version_1_digest(DATA), "eval data": version_1_digest(FRESH)}
        history["version"] = 1
        (tmp_path / "own/history.json").write_text(json.dumps(history))
    again = tune(tmp_path / "own")
    assert exported(again) == exported(own)
    assert not any("data changed" in warning for warning in again.summary.warnings)


def test_a_workdir_has_one_search_at_a_time_until_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("bittrue._tuning.history.workdir._LOCK_SECONDS", 0.1)
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="Another search"):
            tune(tmp_path)
        holder.kill()
    assert tune(tmp_path).summary.tuning.trials
    with locked(tmp_path), pytest.raises(InputError, match="Another search"):
        tune(tmp_path)


def error(run, labels):
    return np.abs(run(FRESH) - labels).mean()


def captured(form, labels, folder):
    np.save(folder / "labels.npy", labels)
    return {
        "closure": lambda run: error(run, labels),
        "partial": functools.partial(error, labels=labels),
        "file": lambda run: error(run, np.load(folder / "labels.npy")),
        # The float model scores zero whatever the labels, so only a trial shows the change.
        "weights": lambda run: (np.abs(run(FRESH) - WANTED).round(4) * np.abs(labels)).mean(),
    }[form]


@pytest.mark.parametrize("form", ["closure", "partial", "file", "weights"])
def test_scores_are_resumed_only_while_the_metric_gives_them(form, tmp_path):
    def search(labels, workdir):
        result = tune(workdir, metric=captured(form, labels, tmp_path), higher_is_better=False, max_drop=0)
        tuning = result.summary.tuning
        return restarted(result), tuning.metric_calls, [tuning.baseline, *(trial.score for trial in tuning.trials)]

    _, _, scores = search(WANTED, tmp_path / "work")
    assert search(WANTED, tmp_path / "work") == (False, 2, scores)
    told, _, changed = search(WANTED * 1.001, tmp_path / "work")
    assert told
    assert changed == search(WANTED * 1.001, None)[2] != scores


def test_another_cut_of_the_same_file_is_another_search(tmp_path):
    onnx.save(MODEL, model := tmp_path / "model.onnx")
    tune(tmp_path / "work", model)
    result = tune(tmp_path / "work", model, stop_at="r")
    assert (restarted(result), list(result.summary.outputs)) == (True, ["r"])


def test_an_edited_mask_is_another_search_and_the_history_names_no_path(tmp_path):
    model = build("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Conv(x, w) }", w=weights(3, 3, 1, 1))
    for folder in ("pictures", "masks"):
        (tmp_path / folder).mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (4, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"pictures/{number}.png")
        Image.fromarray(pixels[..., 0] % 3).save(tmp_path / f"masks/{number}.png")
    pictures, work = tmp_path / "pictures", tmp_path / "work"
    search = functools.partial(tune, work, model, pictures, pictures, labels=tmp_path / "masks", max_trials=1)
    assert [restarted(search()), restarted(search())] == [False, False]
    Image.fromarray(np.ones((8, 8), np.uint8)).save(tmp_path / "masks/0.png")
    assert restarted(search())
    assert tmp_path.name not in (work / "history.json").read_text()


def test_a_sample_that_was_left_out_is_kept_by_its_row(tmp_path):
    (tmp_path / "data").mkdir()
    for number, sample in enumerate(DATA):
        np.save(tmp_path / f"data/{number:02}.npy", sample * (np.nan if number == 5 else 1))
    first, again = (tune(tmp_path / "work", data=tmp_path / "data").summary.samples for _ in range(2))
    assert again == first
    assert [Path(name).name for name in first.left_out] == ["05.npy"]
    assert list(json.loads((tmp_path / "work/history.json").read_text())["start"]["left_out"]) == ["5"]

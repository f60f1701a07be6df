"""Streaming models, judged by a loop that carries the state by hand."""

import numpy as np
import onnx
import pytest
import soundfile
from streaming_model import integrator
from support import exported, formats, normal, session, sqnr

import bittrue
from bittrue import InputError
from bittrue._data.samples.splits import draw_guard_samples
from bittrue._pipeline import efforts


def stream(model, frames):
    runner, state, rows = session(model), np.zeros((1, 8), np.float32), []
    for frame in frames:
        y, state = runner.run(None, {"x": frame[None], "h": state})
        rows.append(y[0])
    return np.array(rows)


@pytest.mark.parametrize("effort", ["fast", "standard"])
def test_state_is_calibrated_and_verified_as_it_is_carried(effort):
    fresh = normal(100, 16, seed=1) + 1
    result = bittrue.quantize(integrator(), normal(300, 16) + 1, state={"next": "h"}, eval=fresh, effort=effort)
    decibels = sqnr(stream(integrator(), fresh), stream(exported(result), fresh))
    assert decibels > 25
    assert result.summary.outputs["y"].sqnr_db == pytest.approx(decibels, abs=0.01)
    assert effort != "fast" or formats(result)["h"]["scale"] * 255 > 15


def test_the_command_line_takes_frames_alone(cli):
    onnx.save(integrator(), "model.onnx")
    np.save("frames.npy", frames := normal(200, 16))
    arguments = ["--data", "frames.npy", "--state", "next=h"]
    assert cli("quantize", "model.onnx", *arguments, "-o", "q.onnx", "--json").json["outputs"]["y"]["sqnr_db"] > 25
    assert cli("run", "q.onnx", *arguments, "-o", "out.npz").status == 0
    assert np.array_equal(np.load("out.npz")["y"], stream("q.onnx", frames))


def test_a_given_state_is_the_first_one():
    found = bittrue.run(integrator(), {"x": np.zeros((3, 16)), "h": np.ones((3, 8))}, state="next=h")
    assert found["next"][:, 0] == pytest.approx([0.9, 0.81, 0.729])


def test_clips_are_cut_into_frames_and_each_starts_afresh(tmp_path):
    clips = [normal(160, seed=seed) / 8 for seed in range(2)]
    for index, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{index}.wav", clip, 16000, "FLOAT")
    wanted = np.concatenate([stream(integrator(), clip.reshape(10, 16)) for clip in clips])
    assert np.array_equal(bittrue.run(integrator(), tmp_path, state="next=h")["y"], wanted)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("h=next", "Did you mean next=h"),
        ("nxt=h", "Did you mean 'next'"),
        ("next=hh", "no input 'hh'"),
        ("next", "Expected OUTPUT=INPUT"),
        (["next=h", "y=h"], "twice"),
        (["next=h", "y=x"], "none is left"),
        ("y=h", "output 'y' .1x4, float32. does not fit the model's input 'h'"),
    ],
)
def test_a_wrong_link_is_explained(state, message):
    with pytest.raises(InputError, match=message):
        bittrue.quantize(integrator(), normal(30, 16), state=state)


@pytest.mark.parametrize("seed", range(3))
def test_held_out_frames_are_stretches_from_all_parts_of_the_stream(seed, monkeypatch):
    seen = []
    monkeypatch.setattr(
        efforts, "draw_guard_samples", lambda *given: seen.append(draw_guard_samples(*given)) or seen[0]
    )
    bittrue.quantize(integrator(), normal(800, 16), state={"next": "h"}, seed=seed)
    guard, verification, calibration = (
        np.array(one.rows) for one in (seen[0].guard, seen[0].verification, seen[0].calibration)
    )
    assert sorted([*guard, *verification, *calibration]) == list(range(800))
    for rows in (guard, verification):
        assert rows.min() < 200 < 600 < rows.max()
        assert np.mean(np.diff(rows) == 1) > 0.9

"""Tuning histories of every version."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bittrue._data.labels.annotations import BoxLabels, MaskLabel, TextLabel
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._tuning.history.migration import ResumingSearch, upgraded
from bittrue._tuning.history.workdir import read_history

SAMPLES = Path(__file__).parents[1] / "samples"
SETTINGS = {"labels": "new labels", "cut": "new cut", "data": "new data", "eval data": "new eval data"}
PREPROCESSING = Preprocessing(size=(8, 8), mean=(0.5,), letterbox=114)
BOXES = BoxLabels(np.ones((1, 4)), np.array([2]), np.array([False]), (6, 8), PREPROCESSING)
# As the release that wrote version 1 computed them for `one_sample`.
V1_DIGESTS = [
    (3, "9eaf576e715241d9408a206f6587a80aab56e58b411168a20907a47979e6de6d"),
    (TextLabel("ab", ("a", "b")), "508f6feaa7728ac30daa75230c1eb2a149a11a437e1e954801fe2a9f092c45b6"),
    (MaskLabel(Path("0.png"), PREPROCESSING), "9411be54ce81e85a107285b262f86b9e682932bd02b317f5d6e495bc0f92b79f"),
    (BOXES, "00fef44691d5b6f0887bbcb09b4b4435902cb49e0edd97eaf7f2826979511666"),
]


def one_sample(label, value=1):
    labels = np.empty(1, object)
    labels[0] = label
    return SimpleNamespace(
        preprocessing=PREPROCESSING,
        state_map={"h_out": "h"},
        labels=labels,
        rows=[0],
        columns={"x": SimpleNamespace(read=lambda _: np.full(2, value, np.float32))},
        name=lambda row: f"data/{row}.npy",
    )


def search(folder, data=None):
    return ResumingSearch(folder, SETTINGS, data, None, lambda: range(3))


def version_1():
    return json.loads((SAMPLES / "history-v1.json").read_text())


def test_version_1_opens_whole(tmp_path):
    history, stored = read_history(SAMPLES / "history-v1.json", search(tmp_path)), version_1()
    assert (history.version, history.spaces["raising"].upgrades[13].layers) == (2, ["layer13"])
    assert [trial.score for trial in history.trials] == [trial["score"] for trial in stored["trials"]]
    assert (history.start.calibration, history.start.verification) == (stored["start"]["calibration"], [0, 1, 2])
    assert history.settings == stored["settings"] | {"labels": "new labels", "cut": "new cut"}


def test_version_2_is_written_as_it_is_read(tmp_path):
    path = SAMPLES / "history-v2.json"
    assert json.loads(read_history(path, search(tmp_path)).to_json()) == json.loads(path.read_text())


@pytest.mark.parametrize(("label", "digest"), V1_DIGESTS, ids=["class", "text", "mask", "boxes"])
def test_a_version_1_digest_holds_only_for_the_same_samples(label, digest, tmp_path):
    content = version_1()
    content["settings"]["data"] = digest
    assert upgraded(content, search(tmp_path, one_sample(label)))["settings"]["data"] == "new data"
    for other in (one_sample(label, value=2), one_sample(4)):
        assert upgraded(content, search(tmp_path, other))["settings"]["data"] == digest


def test_samples_that_version_1_left_out_by_name_get_their_rows(tmp_path):
    content = version_1()
    content["start"]["left_out"] = {"data/0.npy": "NaN"}
    assert upgraded(content, search(tmp_path, one_sample(3)))["start"]["left_out"] == {"0": "NaN"}

"""Arrays saved by position, subfolders that are no classes, and annotations among pictures."""

import numpy as np
import pytest
from PIL import Image
from support import build, normal

import bittrue
from bittrue import InputError
from bittrue._data.sources.finding import find_files

CLASSIFIER = build("(float[N,5] x) => (float[N,5] y) { y = Gemm(x, w) }", w=np.eye(5))


@pytest.mark.parametrize(("count", "shape"), [(2, (5,)), (2, (1, 5)), (12, (5,)), (12, (1, 5)), (3, (4, 5))])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_each_positional_array_is_a_sample_or_a_batch(count, shape, save, tmp_path):
    samples = normal(count, *shape)
    save(tmp_path / "a.npz", *samples)
    np.testing.assert_array_equal(bittrue.run(CLASSIFIER, tmp_path / "a.npz")["y"], samples.reshape(-1, 5))


def test_positional_samples_may_differ_in_length(tmp_path):
    model = build("(float[N,T] x) => (float[N,1] y) { y = ReduceMax<axes=[1]>(x) }")
    np.savez(tmp_path / "a.npz", [1.0, 4], [2.0, 0, 1], [3.0])
    assert bittrue.run(model, tmp_path / "a.npz")["y"].tolist() == [[4], [2], [3]]


@pytest.mark.parametrize("by_name", [False, True])
def test_labels_beside_positional_arrays(by_name, tmp_path):
    x, y = np.eye(5), np.array([0, 1, 2, 3, 0])
    np.savez(tmp_path / "a.npz", *x, labels=y) if by_name else np.savez(tmp_path / "a.npz", x, y)
    assert bittrue.quantize(CLASSIFIER, tmp_path / "a.npz", effort="fast").summary.accuracy.float_top1 == 0.8


def test_positional_arrays_that_could_be_targets_or_either_input_are_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", normal(4, 5), normal(4, 5))
    for model in (CLASSIFIER, build("(float[N,5] a, float[N,5] b) => (float[N,5] y) { y = Sub(a, b) }")):
        with pytest.raises(InputError, match="Name each array after its input"):
            bittrue.run(model, path)


def folders(root, answers):
    """For each folder, the class that the model gives each of its samples."""
    for name, classes in answers.items():
        (root / name).mkdir()
        for at, hot in enumerate(classes):
            np.save(root / name / f"{at}.npy", 5 * np.eye(5)[hot] + at / 100)
    return root


@pytest.mark.parametrize(
    "answers",
    [
        {"monday": [0, 1, 2, 3, 4] * 2, "tuesday": [0, 1, 2, 3, 4] * 2},
        {"1": [0, 1, 2] * 3, "2": [0, 1, 2] * 3},
        {f"day{at}": [at % 2, 4] for at in range(7)},  # more than the model has classes
        {"monday": [0] * 12, "tuesday": [0] * 2},  # mostly right, as any constant answer is
        {"a": [0] * 5, "b": [1] * 5, "c": [2] * 5, "d": [4] * 5, "e": [3] * 5},  # classes, in another order
    ],
)
def test_folders_that_the_model_does_not_confirm_are_no_labels(answers, tmp_path):
    summary = bittrue.quantize(CLASSIFIER, normal(8, 5), eval=folders(tmp_path, answers), effort="fast").summary
    assert summary.accuracy is None
    assert any("not taken for classes" in text for text in summary.warnings)


@pytest.mark.parametrize(
    ("answers", "accuracy"),
    [
        ({"cat": [0], "dog": [1]}, 1),
        ({"cat": [0] * 5, "dog": [1] * 5, "wolf": [1] * 5}, 2 / 3),
        ({name: [at, at, 4, 4, 4] * 4 for at, name in enumerate("abcd")}, 0.4),
        ({"1": [1, 1], "4": [4, 0]}, 0.75),
    ],
)
def test_class_folders_are_labels_even_for_a_weak_model(answers, accuracy, tmp_path):
    summary = bittrue.quantize(CLASSIFIER, normal(8, 5), eval=folders(tmp_path, answers), effort="fast").summary
    assert summary.accuracy.float_top1 == pytest.approx(accuracy)


def test_tune_does_not_judge_by_days(tmp_path):
    days = folders(tmp_path, {"monday": [0, 1, 2, 3, 4] * 2, "tuesday": [0, 1, 2, 3, 4] * 2})
    assert bittrue.tune(CLASSIFIER, days, days, effort="fast", max_trials=1).summary.tuning.metric != "top1"
    with pytest.raises(InputError, match="needs labels"):
        bittrue.tune(CLASSIFIER, days, days, metric="top1")


@pytest.mark.parametrize("options", [{}, {"texts": True}, {"any_kind": True}])
def test_annotations_among_pictures_are_passed_over_without_a_warning(options, tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "b.png")
    for name in ("_annotations.coco.json", "b.xml", "b.txt", "classes.txt"):
        (tmp_path / name).write_text("0")
    found = find_files([tmp_path], **options)
    assert found.files == [tmp_path / "b.png"]
    assert set(found.passed_over.values()) == {"annotations of the pictures"}

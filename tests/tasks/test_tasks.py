"""Each task is recognised, and its metric has the value that is worked out by hand."""

import numpy as np
import pytest
from support import build, normal, weights
from task_cases import ANCHORED_HEADS, CORNERS, OBJECTS, PLACED_HEADS, SIDE, as_outputs, batch_of, tasks_of, value_of

import bittrue
from bittrue import InputError
from bittrue._tasks.transcription import edit_distance

VECTORS = {"x": normal(1, 7)}
DENSE = build("(float[N,7] x) => (float[N,M] y) { y = Gemm(x, w) }", w=weights(7, 5))


def only_task(samples, name, **options):
    (task,) = tasks_of(samples, **options)
    assert task.name == name
    return task


@pytest.mark.parametrize("form", PLACED_HEADS)
def test_a_detectors_boxes_are_decoded(form):
    outputs = PLACED_HEADS[form](OBJECTS)
    (boxes,) = only_task([outputs], "detection").decode(as_outputs(outputs), batch_of())
    assert boxes.classes.tolist() == OBJECTS[:, 0].tolist()
    assert boxes.corners == pytest.approx(CORNERS, abs=0.2)


@pytest.mark.parametrize("form", PLACED_HEADS | ANCHORED_HEADS)
def test_a_lost_box_and_a_wrong_class_lower_the_f1_and_the_order_does_not(form):
    head = (PLACED_HEADS | ANCHORED_HEADS)[form]
    task, renamed = only_task([head(OBJECTS)], "detection"), OBJECTS.copy()
    assert task.head.is_in_pixels == (form in PLACED_HEADS)
    renamed[0, 0] = 1
    values = [value_of(task, [head(OBJECTS)], [head(other)]).value for other in (OBJECTS[::-1], OBJECTS[1:], renamed)]
    assert values == pytest.approx([1, 4 / 5, 2 / 3])


def test_boxes_match_from_an_iou_of_a_half_and_only_with_their_keypoints():
    def outputs(shift, points=(1.5, 9, 30, 4)):
        return [{"y": np.array([[[shift, 0, 30 + shift, 10, 0.9, 2, *points], [0] * 10]])}]

    task = only_task(outputs(0), "detection")
    assert [value_of(task, outputs(0), outputs(shift)).value for shift in (9.9, 10.1)] == [1, 0]
    assert value_of(task, outputs(0), outputs(0, (30, 4, 1.5, 9))).value == 0


def test_a_head_that_cannot_be_decoded_is_not_guessed():
    levels = [{f"y{side}": normal(1, 19, side, side) for side in (8, 4, 2)}]
    assert not only_task(levels, "detection").is_decoded
    assert [task.name for task in tasks_of(levels, chosen={"": "regression"})] == ["regression"] * 3


@pytest.mark.parametrize("shape", [(1, 6), (1, 80), (1, 40, 97), (1, 1, 17, 3), (1, 1, SIDE, SIDE), (1, 32, 32)])
@pytest.mark.parametrize("power", [1, 8])
def test_other_numbers_between_zero_and_one_are_no_boxes(shape, power):
    samples = [{"y": values**power} for values in np.random.default_rng(0).random((4, *shape))]
    normalized = [{"y": one["y"] / one["y"].sum(axis=-1, keepdims=True)} for one in samples]
    assert "detection" not in [task.name for outputs in (samples, normalized) for task in tasks_of(outputs)]


def test_scores_a_sigmoid_several_labels_numbers_and_names():
    def agreement(wanted, actual, model=DENSE):
        wanted, actual = ([{"y": np.array([row])} for row in rows] for rows in (wanted, actual))
        return value_of(only_task(wanted, "classification", model=model, feeds=VECTORS), wanted, actual).value

    gated = build("(float[N,7] x) => (float[N,M] y) { y = Sigmoid(x) }")
    assert agreement([[3.1, -1], [0.2, 2]], [[2.0, 1], [2.1, 2]]) == 0.5
    assert agreement([[0.9], [0.45], [0.1], [0.7]], [[0.6], [0.55], [0.4], [0.9]], gated) == 0.75
    assert agreement([[0.9, 0.8, 0.1, 0.1]], [[0.9, 0.4, 0.1, 0.1]], gated) == 0.5
    assert agreement([2003, 7], [2002, 7]) == agreement(["cat", "dog"], ["cat", "cow"]) == 0.5


def test_columns_with_their_own_offsets_are_quantities_and_judged_by_their_variation():
    values = normal(200, 1, 3) + np.array([1000, 10, -5])
    wanted, actual = ([{"y": row} for row in rows] for rows in (values, values + 0.1))
    task = only_task(wanted[:16], "regression", model=DENSE, feeds=VECTORS)
    assert value_of(task, wanted, actual).value == pytest.approx(
        10 * np.log10(values.var(axis=0).mean() / 0.01), abs=0.01
    )


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask[None],
        lambda mask: np.eye(2)[mask].transpose(2, 0, 1)[None] * 0.8 + 0.1,
        lambda mask: mask[None, None] * 0.9 + 0.05,
    ],
    ids=["numbers", "probabilities", "one channel"],
)
def test_masks(encode):
    wanted, actual = np.zeros((2, SIDE, SIDE), np.int64)
    wanted[:16], actual[:8] = 1, 1
    task = only_task([{"y": encode(wanted)}], "segmentation")
    assert value_of(task, [{"y": encode(wanted)}], [{"y": encode(actual)}]).value == pytest.approx((1 / 2 + 6 / 7) / 2)


def _bumps(places):
    return np.exp(-np.square(np.arange(SIDE) - places[:, None]) / 8)


@pytest.mark.parametrize(
    "encode",
    [
        lambda points: {"y": points[None] + 0.5},
        lambda points: {"y": (_bumps(points[:, 1])[:, :, None] * _bumps(points[:, 0])[:, None])[None]},
        lambda points: {"a": _bumps(points[:, 0])[None], "b": _bumps(points[:, 1])[None]},
    ],
    ids=["coordinates", "heat maps", "bins"],
)
def test_keypoints(encode):
    points = np.array([[10, 10], [50, 10], [10, 40], [50, 40], [30, 25]])  # with a diagonal of 50
    moved = points + np.array([[2, 0], [3, 0], [0, 0], [0, 0], [0, 0]])
    assert value_of(only_task([encode(points)], "keypoints"), [encode(points)], [encode(moved)]).value == 0.8


def test_embeddings():
    wanted = normal(6, 1, 128)
    actual = wanted + 0.2 * normal(6, 1, 128, seed=1)
    cosines = (wanted * actual).sum(axis=2) / np.linalg.norm(wanted, axis=2) / np.linalg.norm(actual, axis=2)
    wanted, actual = ([{"y": row} for row in rows] for rows in (wanted, actual))
    task = only_task(wanted, "embedding")
    assert value_of(task, wanted, actual).value == pytest.approx(cosines.mean())
    assert value_of(task, wanted, wanted).beside == {"same_neighbour": 1}
    assert value_of(task, wanted, wanted[::-1]).beside["same_neighbour"] < 1


def test_a_language_model_and_its_cache():
    text = """(int64[N,T] ids) => (float[N,T,V] y, float[N,T,8] present) {
        present = Gather(table, ids) y = MatMul(present, w)
    }"""
    model, feeds = build(text, table=weights(20, 8), w=weights(8, 20)), {"ids": np.array([[4, 9, 1]])}
    wanted, actual = normal(2, 1, 3, 20)
    outputs = [[{"y": scores, "present": normal(1, 3, 8)}] for scores in (wanted, actual + 100)]
    metric = value_of(only_task(outputs[0], "language", model=model, feeds=feeds), *outputs, feeds)
    p, q = (np.exp(scores[0]) / np.exp(scores[0]).sum(axis=1, keepdims=True) for scores in (wanted, actual))
    assert metric.value == pytest.approx((p * np.log(p / q)).sum() / 3, rel=1e-4)
    assert metric.beside["perplexity_ratio"] == pytest.approx(np.sqrt(p[0, 9] * p[1, 1] / q[0, 9] / q[1, 1]), rel=1e-4)


def test_text_is_compared_after_repeats_and_blanks_are_dropped():
    def frames(symbols):
        return [{"y": np.eye(12)[symbols][None] * 0.88 + 0.01}]

    wanted = frames([3, 3, 0, 3, 5, 0, 0, 7, 0, 0])
    task = only_task(wanted, "transcription")
    assert value_of(task, wanted, frames([0, 3, 0, 0, 3, 3, 5, 7, 7, 0])).value == 0
    assert value_of(task, wanted, frames([3, 3, 3, 3, 5, 0, 0, 7, 0, 0])).value == 0.25
    assert edit_distance(*(np.array([*word]) for word in ("kitten", "sitting"))) == 3


def test_sound_is_judged_without_its_phase():
    def tone(phase, gain=0.5, length=16000):
        return [{"y": gain * np.hanning(length)[None] * np.sin(0.3 * np.arange(length) + phase)}]

    task = only_task(tone(0), "audio", feeds=VECTORS)
    assert value_of(task, tone(0), tone(np.pi / 2)).value > 40
    assert value_of(task, tone(0), tone(0, 0.45)).value == pytest.approx(20, abs=0.01)
    assert (
        value_of(task, tone(0), tone(0, length=15000)).value
        > 20
        > 1
        > value_of(task, tone(0), tone(0, length=900)).value
    )


def test_pictures():
    wanted = np.random.default_rng(0).random((1, 3, 2 * SIDE, 2 * SIDE))
    task = only_task([{"y": wanted}], "image")
    assert value_of(task, [{"y": wanted}], [{"y": wanted + 0.01}]).value == pytest.approx(40, abs=0.01)


def test_the_interval_of_agreement_is_jeffreys():
    from scipy.stats import beta

    wanted = [{"y": np.array([row % 3])} for row in range(40)]
    task = only_task(wanted, "classification")
    for misses in (0, 6):
        metric = value_of(task, wanted, [{"y": np.array([9])}] * misses + wanted[misses:])
        assert [metric.low, metric.high] == pytest.approx(beta.interval(0.95, 40.5 - misses, misses + 0.5), abs=0.02)


def test_a_task_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match=r"'y' .* cannot be read as segmentation"):
        tasks_of([{"y": normal(1, 5)}], chosen={"y": "segmentation"})


def test_noise_in_the_pauses_of_a_voice_is_not_good_whatever_its_snr(rng):
    times, hiss = np.arange(16000), rng.choice([-0.0024, 0.0024], (24, 16000))  # which rounds up to one step
    sounds = np.sin(rng.uniform(0.1, 0.5, (24, 1)) * times) * (times < 8000) / 2 + hiss
    header = "(float[N,1,125,128] x) => (float[N,1,16000] audio) "
    model = build(header + "{ y = MatMul(x, w) audio = Reshape(y, s) }", w=np.eye(128, dtype="f"), s=[-1, 1, 16000])
    data = sounds.reshape(24, 1, 125, 128).astype(np.float32)
    narrow = bittrue.quantize(model, data, activations="int8", effort="fast").summary
    assert narrow.outputs["audio"].metric.value > 30
    assert (narrow.verdict, "more noise in its pauses" in narrow.verdict_reason) == ("degraded", True)
    assert bittrue.quantize(model, data).summary.verdict == "good"

"""Each estimate against labels that are drawn from the float model's own probabilities, or against a worked value."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import jaccard_score, r2_score, roc_auc_score
from support import build, normal
from task_cases import OBJECTS, PLACED_HEADS, judged, tasks_of

from bittrue._data.labels.annotations import BoxLabels, TextLabel
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.samples.samples import Batch
from bittrue._tasks.generation import GAP, Generation
from bittrue._verification.judging import judges_for
from bittrue._verification.loss import Optimism, loss_of
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.task_judge import Run
from bittrue._verification.verdict import findings_of

ROW = {"x": np.zeros((1, 3), np.float32)}


def each(name, array):
    return [{name: row[None]} for row in array]


def drawn(logits, rng):
    return np.argmax(logits + rng.gumbel(size=logits.shape), axis=-1)


def grade(judge, max_drop=None):
    return findings_of([judge], MaxDrop.parse(max_drop))[0].grade


@pytest.mark.parametrize(("noise", "verdict"), [(0.1, "good"), (0.8, "degraded"), (2.5, "broken")])
@pytest.mark.parametrize("form", [lambda logits: logits, lambda logits: softmax(logits, axis=1)])
def test_a_classifiers_loss(noise, verdict, form, rng):
    wanted = 3 * rng.normal(size=(100_000, 10))
    actual, labels = wanted + noise * rng.normal(size=wanted.shape), drawn(wanted, rng)
    lost = 1 - np.mean(actual.argmax(axis=1) == labels) / np.mean(wanted.argmax(axis=1) == labels)
    judge = judged(*(each("scores", form(one[:400])) for one in (wanted, actual)), feeds=ROW)
    loss = loss_of(judge.estimator)
    assert loss.value == pytest.approx(lost, rel=0.3, abs=0.002)
    assert loss.low < loss.value < loss.high
    assert (loss.source, loss.unit, grade(judge)) == ("estimate", "share", verdict)


def test_a_model_that_is_unsure_of_everything_still_has_something_to_lose(rng):
    wanted = 0.01 * rng.normal(size=(100, 10))
    actual = wanted + 0.003 * rng.normal(size=wanted.shape)
    assert grade(judged(each("scores", wanted), each("scores", actual), feeds=ROW)) in ("degraded", "broken")


def test_absent_labels_do_not_dilute_the_loss(rng):
    wanted = np.where(np.eye(200)[rng.integers(200, size=100)], 0.95, 0.01)
    actual = np.where(np.arange(100)[:, None] < 20, 0.01, wanted)  # an F1 score of 0.89
    judge = judged(each("labels", wanted), each("labels", actual), feeds=ROW)
    assert loss_of(judge.estimator).value == pytest.approx(0.11, abs=0.02)


def test_few_samples_say_how_many_would_do(rng):
    wanted = 8.5 * np.eye(4)[rng.integers(4, size=100)]
    actual = wanted + rng.normal(size=wanted.shape)
    few, all_ = (judged(each("scores", wanted[:n]), each("scores", actual[:n]), feeds=ROW) for n in (10, 100))
    (finding,) = findings_of([few], MaxDrop())
    assert (finding.grade, grade(all_)) == ("unknown", "good")
    assert "10 samples are too few to tell. About" in finding.text


def test_the_optimism_of_fitted_samples_is_measured_and_chance_is_not(rng):
    for true_ratio, tolerance in ((1, 0.05), (3, 0.5)):
        optimism = Optimism()
        for at in range(100):
            optimism.add(rng.lognormal(0, 0.2) / (true_ratio if at >= 25 else 1), is_fitted=at >= 25)
        assert optimism.ratio == pytest.approx(true_ratio, abs=tolerance)
    assert optimism.correction == pytest.approx(100 / (25 + 75 / 3), rel=0.1)


def test_a_segmentations_loss(rng):
    wanted = 3 * rng.normal(size=(20, 5, 64, 64))
    actual, truth = wanted + rng.normal(size=wanted.shape), drawn(np.moveaxis(wanted, 1, -1), rng).ravel()
    before, after = (jaccard_score(truth, one.argmax(axis=1).ravel(), average="macro") for one in (wanted, actual))
    judge = judged(each("mask", wanted), each("mask", actual))
    assert loss_of(judge.estimator).value == pytest.approx(1 - after / before, rel=0.1)


def test_a_regressions_loss_with_and_without_labels(rng):
    wanted = rng.normal(size=(2000, 1)) + 5
    truth, actual = wanted + 0.2 * rng.normal(size=(2000, 1)), wanted + 0.2 * rng.normal(size=(2000, 1))
    judge = judged(each("y", wanted), each("y", actual), feeds=ROW, labels=truth)
    score, expected = judge.labelled.score(), [r2_score(truth, one) for one in (wanted, actual)]
    assert [score.float_value, score.quantized_value] == pytest.approx(expected, abs=1e-5)
    assert loss_of(judge.estimator).value == pytest.approx(1 - expected[1] / expected[0], rel=0.2)
    assert loss_of(judged(each("y", wanted), each("y", actual), feeds=ROW, labels=100 * truth).labelled) is None


def test_seven_percent_more_perplexity_is_not_good(rng):
    wanted = 2 * rng.normal(size=(20, 50, 300))
    actual = wanted + 0.4 * rng.normal(size=wanted.shape)
    entropies = [-np.sum(softmax(wanted, 2) * np.log(softmax(one, 2)), axis=2).mean() for one in (wanted, actual)]
    judge = judged(each("logits", wanted), each("logits", actual), feeds=ROW, task="language")
    assert loss_of(judge.estimator).value == pytest.approx(np.exp(entropies[1] - entropies[0]) - 1, rel=1e-3)
    assert (grade(judge), grade(judge, "10%")) == ("degraded", "good")


def test_a_changed_character_counts_by_the_float_models_gap():
    wanted = np.full((8, 10, 9), 1e-6)
    wanted[:, 1::2, 0], wanted[:, ::2, 1], wanted[:, ::2, 2] = 1, 0.7, 0.3
    actual = wanted.copy()
    actual[:, 0, [1, 2]] = 0.3, 0.7
    judge = judged(each("ctc", wanted), each("ctc", actual), feeds=ROW)
    assert loss_of(judge.estimator).value == pytest.approx(0.4 / 5, abs=1e-4)


def test_a_pictures_loss_in_decibels(rng):
    truth = np.tile(np.linspace(0.1, 0.9, 32), (8, 1, 32, 1))
    wanted = truth + 0.02 * rng.normal(size=truth.shape)
    actual, feeds = wanted + 0.01 * rng.normal(size=truth.shape), {"x": truth[:1, :, ::2, ::2]}
    judge = judged(each("y", wanted), each("y", actual), feeds=feeds, labels=truth)
    measured, estimate = loss_of(judge.labelled), loss_of(judge.estimator)
    assert (judge.labelled.score().float_value, measured.unit) == (pytest.approx(34, abs=0.2), "db")
    assert measured.value == pytest.approx(10 * np.log10(1.25), abs=0.1)
    assert estimate.value == pytest.approx(measured.value, rel=0.7)
    assert (grade(judge), grade(judge, "2dB"), grade(judge, "38dB")) == ("degraded", "good", "good")


def test_keypoint_similarity(rng):
    truth = np.array([[10, 10], [50, 10], [50, 60], [10, 60.0]]) + rng.uniform(-1, 1, (8, 1, 2))
    judge = judged(each("kpts", truth), each("kpts", truth + np.array([3, 0])), labels=truth)
    kept = np.exp(-9 / (2 * 0.53 * 40 * 50 * 0.134**2))
    assert (judge.labelled.score().float_value, judge.labelled.score().quantized_value) == pytest.approx(
        (1, kept), 1e-3
    )
    assert loss_of(judge.estimator).value == pytest.approx(1 - kept**0.75, rel=0.01)


def test_a_peak_that_moves_loses_the_float_heat():
    maps = np.zeros((8, 4, 16, 16))
    maps[..., 5, 5], maps[..., 5, 6] = 0.8, 0.6
    assert loss_of(judged(each("heat", maps), each("heat", np.roll(maps, 1, 3))).estimator).value == pytest.approx(0.25)


def detector_judge(change, head="YOLOv5 decoded", **options):
    scenes = [OBJECTS + np.array([0, 0, at / 8, 0, 0, 0]) for at in range(8)]
    return judged(*([PLACED_HEADS[head](one) for one in some] for some in (scenes, map(change, scenes))), **options)


def test_boxes_lose_by_moving_and_vanishing_but_not_by_a_common_factor_on_their_scores():
    def lost(change):
        return loss_of(detector_judge(change).estimator).value

    assert lost(lambda objects: objects * [1, 0.8, 1, 1, 1, 1]) == pytest.approx(0, abs=1e-6)
    assert 0.1 < lost(lambda objects: objects[1:]) < 0.5
    slight, far = (lost(lambda objects, by=by: objects + np.array([0, 0, by, 0, 0, 0])) for by in (0.2, 2))
    assert (slight < 0.01, far > 0.1) == (True, True)


def test_the_interval_of_a_labelled_map_follows_the_pictures():
    """Half of the pictures lose one class of three."""
    corners = np.hstack([OBJECTS[:, 2:4] - OBJECTS[:, 4:] / 2, OBJECTS[:, 2:4] + OBJECTS[:, 4:] / 2])
    label = BoxLabels(corners, OBJECTS[:, 0].astype(int), np.zeros(3, bool), (64, 64), Preprocessing())
    head = PLACED_HEADS["YOLOv5 decoded"]
    judge = judged([head(OBJECTS)] * 16, [head(OBJECTS), head(OBJECTS[1:])] * 8, labels=np.array([label] * 16))
    loss = loss_of(judge.labelled)
    assert (loss.source, loss.value) == ("labels", pytest.approx(1 / 6, abs=0.005))
    assert (loss.low, loss.high) == pytest.approx((0.27 / 3, 0.73 / 3), abs=0.03)  # of a beta distribution


def test_masks_are_assembled_from_coefficients_and_prototypes():
    def outputs(rows):
        prototypes = -np.ones((1, 4, 64, 64))
        prototypes[0, 0, rows] = 1
        boxes = PLACED_HEADS["YOLOv8 decoded"](OBJECTS[:1])["y"]
        return {"y": np.hstack([boxes, np.tile([[[2.0], [0], [0], [0]]], boxes.shape[2])]), "maps": prototypes}

    judge = judged([outputs(slice(4, 20))] * 4, [outputs(slice(4, 16))] * 4)
    metric = judge.pooled.metric()
    assert (judge.task.name, judge.task.outputs) == ("instance_segmentation", ("y", "maps"))
    assert (metric.value, metric.beside) == (0.75, {"box_f1": 1})
    assert loss_of(judge.estimator).value > 0.1
    wanted = judge.task.decode(outputs(slice(4, 20)), batch := Batch((0,), "", {"x": normal(1, 3, 64, 64)}, None, 0))
    assert judge.task.draw(batch, wanted, wanted, wanted).picture.width == 320


def test_an_anomaly_scores_threshold_false_alarms_and_auc(rng):
    wanted = rng.lognormal(-8, 0.3, (3000, 1))
    actual = 1.3 * wanted
    judge = judged(each("anomaly", wanted), each("anomaly", actual), feeds=ROW)
    figures, threshold = judge.estimator.further_figures(), np.quantile(wanted, 0.99)
    assert [figures["float_threshold"], figures["threshold"]] == pytest.approx([threshold, 1.3 * threshold], rel=0.05)
    assert figures["false_alarms"] == pytest.approx(np.mean(actual > threshold), abs=0.02)
    assert grade(judge) == "degraded"
    labels = rng.integers(2, size=200)
    wanted = wanted[:200] * (1 + labels[:, None])
    actual = wanted * rng.lognormal(0, 0.3, wanted.shape)
    for given in (labels, 1 - 2 * labels):
        score = judged(each("anomaly", wanted), each("anomaly", actual), feeds=ROW, labels=given).labelled.score()
        assert (score.float_value, score.quantized_value) == tuple(roc_auc_score(labels, s) for s in (wanted, actual))


def pair_feeds(queries):
    return [{"input_ids": np.array([[2, 10 + query, 3, 50 + at, 3]])} for at, query in enumerate(queries)]


def test_a_reranker_is_judged_by_its_order_and_not_by_its_sign(rng):
    wanted, feeds = 3 * rng.normal(size=(100, 1)), pair_feeds(np.arange(100) % 20)
    shifted = judged(each("logits", wanted), each("logits", wanted - 1), feeds=feeds)
    assert (shifted.task.name, grade(shifted)) == ("ranking", "good")
    shuffled = np.sign(wanted) * rng.permutation(np.abs(wanted))
    for some in (feeds, pair_feeds(range(100))):
        assert grade(judged(each("logits", wanted), each("logits", shuffled), feeds=some)) in ("degraded", "broken")
    single = {"input_ids": np.array([[2, 10, 3, 0, 0]])}
    assert tasks_of(each("logits", wanted[:8]), feeds=single)[0].name == "classification"


def test_the_mean_reciprocal_rank():
    wanted, actual = np.array([[3, 2, 1, 1, 2, 3, 9.5]]).T, np.array([[1, 2, 3, 1, 2, 2, 9.5]]).T
    feeds, labels = pair_feeds([0, 0, 0, 1, 1, 1, 2]), np.array([1, 0, 0, 0, 1, 0, 1])
    score = judged(each("logits", wanted), each("logits", actual), feeds=feeds, labels=labels).labelled.score()
    assert (score.name, score.float_value) == ("mrr", (1 + 1 / 2) / 2)
    assert score.quantized_value == pytest.approx((1 / 3 + 1 / 1.5) / 2)


def test_entities_count_whole_and_the_many_other_tokens_do_not():
    truth, changed = [0, 1, 2, 0, 3, 0, 0, 0, 0, 0], [0, 1, 0, 0, 3, 0, 0, 0, 0, 0]
    wanted, actual = ([{"logits": 9.5 * np.eye(5)[[tags]]}] * 4 for tags in (truth, changed))
    judge = judged(wanted, actual, feeds={"input_ids": np.ones((1, 10), np.int64)}, labels=np.array([truth] * 4))
    assert (judge.task.name, judge.pooled.metric().value, judge.labelled.score().quantized_value) == (
        "entities",
        0.5,
        0.5,
    )
    assert loss_of(judge.estimator).value == pytest.approx(0.5, abs=0.01)
    named = replace(judge.task, tags=("O", "B-PER", "E-PER", "S-LOC", "I-PER"))
    assert named.spans([1, 4, 2, 4, 3, 3, 0]) == {(0, 3, "PER"), (3, 4, "PER"), (4, 5, "LOC"), (5, 6, "LOC")}


def test_generated_text_against_references():
    from sacrebleu import corpus_chrf

    truth, wanted = ["the cat sat", "a dog barks loudly"] * 3, ["the cat sat", "a dog barks"] * 3
    actual = ["the cat sat", "a frog parks"] * 3

    def run(at):
        before, after = ({"text": np.array([[*map(ord, texts[at])]])} for texts in (wanted, actual))
        return Run(Batch((at,), "", {}, np.array([TextLabel(truth[at])]), 0), before, after | {GAP: np.array(0.5)})

    (judge,) = judges_for([Generation(("text",), has_gap=True, holds_characters=True)], run(0), frames=False)
    for at in range(6):
        judge.verify(run(at))
    before, after = (corpus_chrf(texts, [truth]).score for texts in (wanted, actual))
    assert loss_of(judge.labelled).value == pytest.approx(1 - after / before)
    assert loss_of(judge.estimator).value == pytest.approx(0.5 * 3 / 22)


@pytest.mark.parametrize(("channels", "mixing", "task"), [(3, 1, "image"), (4, 1, "image"), (3, -1, "segmentation")])
def test_unbounded_colours_are_no_class_scores(channels, mixing, task, rng):
    model = build("(float[1,3,64,64] x) => (float[1,C,64,64] y) { y = Conv(x, w) }", w=normal(channels, 3, 1, 1))
    maps = 5 * rng.normal(size=(4, channels, 64, 64))
    maps += (5 if mixing > 0 else -1) * maps.mean(axis=1, keepdims=True)
    assert tasks_of(each("y", maps), model)[0].name == task


@pytest.mark.parametrize("side", [96, 192])
def test_an_enlarged_grey_picture_is_no_list_of_boxes(side, rng):
    pictures = np.where(rng.random((8, 1, side, 1)) < 0.1, 1, 0.2) * np.linspace(1, 0.6, side)
    pictures[..., :4] = rng.uniform(0.3, 0.6, (8, 1, side, 4))
    assert tasks_of(each("y", pictures), feeds={"x": normal(1, 1, 64, 64)})[0].name == "image"

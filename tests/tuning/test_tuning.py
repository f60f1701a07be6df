"""The search, its history, TensorBoard, and workers."""

import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import (
    build,
    exported,
    integer_share,
    needs_runtime,
    normal,
    outputs,
    small_cnn,
    sqnr,
    twenty_layers,
    weights,
)

import bittrue
from bittrue import InputError
from bittrue._backends.registry import find_backend
from bittrue._tuning.metrics import TuningMetric
from bittrue._writers.onnx.probe import probe

MODEL, DATA, FRESH = twenty_layers(), normal(80, 24), normal(60, 24, seed=1)
(WANTED,) = outputs(MODEL, FRESH)


def tune(**options):
    return bittrue.tune(MODEL, DATA, FRESH, **{"effort": "fast", "max_drop": "22dB"} | options)


class Errors:
    """Lower is better, with a score for each sample."""

    def __init__(self, dies_at=None):
        self.calls, self.dies_at = 0, dies_at

    def __call__(self, run):
        self.calls += 1
        if self.calls == self.dies_at:
            raise KeyboardInterrupt
        return np.square(run(FRESH) - WANTED).mean(axis=1)


def test_only_the_sensitive_layer_is_raised_in_few_calls():
    result = tune(metric=(metric := Errors()), higher_is_better=False, max_drop=0.005)
    tuning, written = result.summary.tuning, exported(result)
    errors = np.square(outputs(written, FRESH)[0] - WANTED).mean(axis=1)
    assert (tuning.met, tuning.raised, integer_share(written)) == (True, ["layer13"], 1)
    assert tuning.metric_calls == metric.calls <= 6
    assert errors.mean() == pytest.approx(tuning.trials[tuning.chosen - 1].drop)
    assert errors.mean() < 0.005
    assert tuning.trials[tuning.chosen - 1].interval == pytest.approx(1.96 * errors.std(ddof=1) / np.sqrt(60), rel=1e-3)


@pytest.mark.parametrize("strategy", ["milp", "tpe", "gp", "random", "exhaustive"])
def test_every_strategy_finds_it(strategy):
    result = tune(strategy=strategy, max_trials=8)
    assert "layer13" in result.summary.tuning.raised
    assert sqnr(WANTED, outputs(exported(result), FRESH)[0]) > 22


def test_a_relative_drop_in_accuracy_on_a_device_target():
    options = {"labels": WANTED.argmax(axis=1), "target": "pow2", "max_drop": "10%"}
    summary = tune(**options).summary
    assert (summary.tuning.metric, summary.tuning.goal, summary.tuning.met) == ("top1", 0.9, True)
    assert summary.accuracy.quantized_top1 >= 0.9 > summary.tuning.trials[0].score


@needs_runtime(23)
def test_size_budgets_and_the_size_objective():
    model, data = twenty_layers(), normal(80, 24)
    plain = bittrue.quantize(model, data, effort="fast").summary.size.quantized_bytes
    within = tune(max_drop=None, max_size=plain - 1500)
    assert exported(within).ByteSize() <= plain - 1500
    assert 0 < len(within.summary.tuning.lowered) < 19
    assert "layer13" not in within.summary.tuning.lowered
    smallest = tune(objective="size", max_drop="6dB").summary
    assert (smallest.tuning.met, smallest.size.quantized_bytes < plain) == (True, True)


def test_a_missed_goal_writes_the_best_model_and_exits_3_and_a_new_goal_reuses_trials(cli):
    onnx.save(MODEL, "model.onnx")
    np.save("data.npy", DATA)
    arguments = [
        "tune",
        "model.onnx",
        "--data",
        "data.npy",
        "--eval",
        "data.npy",
        "--effort",
        "fast",
        "-o",
        "q.onnx",
        "--json",
    ]
    missed = cli(*arguments, "--max-drop", "0", "--max-trials", 2, "--save", "run.bittrue")
    assert (missed.status, missed.json["tuning"]["chosen"], integer_share(onnx.load("q.onnx"))) == (3, 2, 1)
    assert "No trial met the goal" in missed.err
    assert bittrue.load("run.bittrue").summary.to_dict()["tuning"] == missed.json["tuning"]
    again = cli(*arguments, "--max-drop", "6dB")
    assert (again.status, again.json["tuning"]["metric_calls"]) == (0, 0)
    assert "The seed changed" in cli(*arguments, "--max-drop", "6dB", "--seed", 1).err
    assert Path("q.onnx.tuning/earlier-1/history.json").exists()


@pytest.mark.parametrize("strategy", ["sensitivity", "tpe"])
def test_after_a_kill_no_trial_is_repeated(strategy, tmp_path):
    options = {"higher_is_better": False, "max_drop": 1e-5, "max_trials": 4, "strategy": strategy}
    whole = tune(metric=(uninterrupted := Errors()), **options)
    with pytest.raises(KeyboardInterrupt):
        tune(metric=Errors(dies_at=4), workdir=tmp_path, **options)
    resumed = tune(metric=(rest := Errors()), workdir=tmp_path, **options)
    assert rest.calls == uninterrupted.calls - 3 + 2  # the float model and the best trial are scored again
    assert exported(resumed) == exported(whole)


def test_a_damaged_history_is_refused(tmp_path):
    (tmp_path / "history.json").write_text(json.dumps({"format": "bittrue-tuning", "version": 1, "trials": 3}))
    with pytest.raises(InputError, match="is damaged"):
        tune(workdir=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": "one"}, "such as 1%"),
        ({"max_size": "3 floppies"}, "500kB"),
        ({"metric": "top5"}, "needs labels"),
        ({"metric": "agrement"}, "Did you mean 'agreement'"),
        ({"metric": lambda run: None, "max_drop": 1}, "returned NoneType"),
        ({"strategy": "tpee"}, "Did you mean 'tpe'"),
    ],
)
def test_a_wrong_wish_is_explained(options, message):
    with pytest.raises(InputError, match=message):
        tune(**options)


def test_tensorboard_reads_the_runs_back_under_module_names(tmp_path):
    import torch
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    module = torch.nn.Sequential()
    module.features = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
    module.flat, module.classifier = torch.nn.Flatten(), torch.nn.Linear(144, 5)
    images = normal(40, 3, 8, 8)
    score = (
        bittrue.tune(module, images, images, metric="agreement", max_drop=0.5, tensorboard=tmp_path)
        .summary.tuning.trials[0]
        .score
    )
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["baseline_acc1.0000", f"trial_1_acc{score:.4f}"]
    baseline, trial = (EventAccumulator(str(folder)).Reload() for folder in sorted(tmp_path.iterdir()))
    assert {"features/0", "classifier"} <= {node.name for node in baseline.Graph().node}
    assert {"features.0/output/uint8", "features.0/weight/int8", "classifier/bias/int32"} <= set(
        trial.Tags()["histograms"]
    )
    (event,) = baseline.Histograms("features.0/output/float32")
    assert (event.histogram_value.min, event.histogram_value.num) == (0, 4 * 144)
    assert trial.Histograms("classifier/weight/int8")[0].step == 1


class Broken(Executor):
    def submit(self, *_):
        raise BrokenExecutor


@pytest.mark.parametrize("executor", [ThreadPoolExecutor(2), Broken()], ids=["threads", "broken"])
def test_sharded_calibration_gives_the_same_bytes(executor):
    alone, sharded = (
        exported(bittrue.quantize(small_cnn(), normal(150, 3, 8, 8), divisor=3, executor=one))
        for one in (None, executor)
    )
    assert alone == sharded


def scores(result):
    return {json.dumps(trial.recipe): (trial.score, trial.bytes) for trial in result.summary.tuning.trials}


def test_local_processes_give_the_same_trials():
    options = {"strategy": "exhaustive", "max_trials": 3}
    assert scores(tune(workers=2, **options)) == scores(tune(**options))


def test_a_cluster_finishes_with_a_worker_killed_midway(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, dask = f"tcp://127.0.0.1:{port}", shutil.which("dask", path=Path(sys.executable).parent)
    local, quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"], subprocess.DEVNULL
    commands = [["scheduler", "--port", str(port)], *[["worker", address, "--nthreads", "1", "--no-nanny"]] * 2]
    processes = [subprocess.Popen([dask, *command, *local], cwd=tmp_path, stderr=quiet) for command in commands]
    try:
        from distributed import Client

        with Client(address, timeout=60) as client, ThreadPoolExecutor(1) as background:
            client.wait_for_workers(2, timeout=60)
            search = background.submit(
                tune, scheduler=address, workdir=tmp_path / "work", strategy="exhaustive", max_trials=6
            )
            while not search.done() and sum("on_worker" in str(keys) for keys in client.processing().values()) < 2:
                time.sleep(0.02)
            assert not search.done(), search.result()
            processes[1].kill()
            assert scores(search.result()) == scores(tune(strategy="exhaustive", max_trials=6))
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_without_labels_the_goal_is_a_good_verdict():
    text = "(float[N,3,8,8] x) => (float[N,4,8,8] y) { y = Conv(x, w, b) }"
    model, images = build(text, w=weights(4, 3, 1, 1), b=np.full(4, -90.0)), normal(12, 3, 8, 8)
    summary = bittrue.tune(model, images, images, effort="fast", task="segmentation").summary
    assert (summary.tuning.metric, summary.tuning.goal, summary.verdict) == ("loss", 1, "good")
    assert summary.tuning.trials[0].score > 1
    assert summary.tuning.trials[0].sqnr_db > 40


def test_the_result_is_no_worse_than_that_of_quantize():
    """The target has nothing wider than 8 bits to search, and only float fallback helps."""
    options = {
        "target": "tensorrt",
        "recipe": {"steps": dict.fromkeys(("equalization", "rounding", "bias_correction"), False)},
    }
    plain = bittrue.quantize(MODEL, DATA, eval=FRESH, **options)
    tuned = tune(**options, effort="standard", max_drop="90dB", max_trials=2)
    assert np.array_equal(*(outputs(exported(result), FRESH) for result in (tuned, plain)))
    assert tuned.summary.tuning.trials[1].drop > 4 * tuned.summary.tuning.trials[0].drop


def test_work_is_given_up_when_the_time_budget_ends(monkeypatch):
    clock = time.perf_counter
    late = []

    def slow(*arguments):
        late.append(1000)
        return probe(*arguments)

    monkeypatch.setattr("bittrue._pipeline.search.space.probe", slow)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(late))
    tuning = tune(time_budget=900).summary.tuning
    assert (len(late), len(tuning.trials), tuning.met) == (1, 1, False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("metric = lambda run: np.mean(run)", "metric = lambda run: np.median(run)"),
        ("metric = lambda run: [x + 1 for x in run]", "metric = lambda run: [x + 2 for x in run]"),
        ("metric = lambda run, k=1: k", "metric = lambda run, k=5: k"),
        ("f = lambda x: x; metric = lambda run: f(run)", "f = lambda x: -x; metric = lambda run: f(run)"),
        (
            "class M:\n def __call__(s, run): return 1\nmetric = M()",
            "class M:\n def __call__(s, run): return 2\nmetric = M()",
        ),
    ],
)
def test_the_history_notices_a_changed_metric(before, after):
    def identity(code):
        exec(code, scope := {})
        return TuningMetric.parse(scope["metric"], None, None, higher_is_better=True).identity

    assert identity(before) == identity(before) != identity(after)


def test_a_relu_is_not_taken_for_a_prelu():
    target = find_backend("tflite-micro").target
    assert (target.is_byte_only(ir.node("PRelu", [])), target.is_byte_only(ir.node("Relu", []))) == (True, False)

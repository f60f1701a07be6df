"""What a long run shows while it works."""

import threading
from types import SimpleNamespace

from support import normal, small_cnn

import bittrue
from bittrue._steps import rounding
from bittrue._support.process import deadline, progress


def test_a_log_names_a_stage_once_it_has_lasted(capsys, monkeypatch):
    shown = progress.Progress(True)
    with shown.stage("Brief"):
        pass
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with shown.stage("Long [red]"):
        for timer in (thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)):
            timer.join()
    assert capsys.readouterr().err == "Long [red]...\n"


def test_a_terminal_shows_every_stage(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # the same, for Rich before 14
    monkeypatch.setenv("TERM", "xterm")
    bittrue.quantize(small_cnn(), normal(40, 3, 8, 8), progress=True)
    shown = capsys.readouterr().err
    for title in ("Calibrating", "Equalizing channels", "mixed precision", "Clipping", "Rounding", "biases"):
        assert title in shown


def test_a_log_tells_the_time_left_of_a_long_loop(capsys, monkeypatch):
    clock = iter([0, 10, 20, 30, 40])
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    list(progress.Progress(True).track(range(4), "Rounding", 4))
    assert "Rounding: 2 of 4, about 20 s left\n" in capsys.readouterr().err


def test_a_time_budget_gives_up_steps_and_still_verifies(monkeypatch):
    data = normal(40, 3, 8, 8)
    spent = bittrue.quantize(small_cnn(), data, time_budget=1e-3).summary
    assert all(stage.out_of_time for stage in spent.stages)
    assert spent.outputs["y"].sqnr_db > 25
    assert "out of time" in str(spent)

    def draw(*arguments):  # the clock jumps in the middle of rounding
        monkeypatch.setattr(deadline, "time", SimpleNamespace(perf_counter=lambda: float("inf")))
        return plain(*arguments)

    plain = rounding.draw_patches
    monkeypatch.setattr(rounding, "draw_patches", draw)
    stages = bittrue.quantize(small_cnn(), data, time_budget=1e6).summary.stages
    assert [stage.name for stage in stages if stage.out_of_time] == ["rounding", "bias_correction"]


def test_a_silent_stage_says_that_it_still_runs(monkeypatch):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.001)
    shown, spoke = progress.Progress(True), threading.Event()
    monkeypatch.setattr(shown, "_tell", lambda line: line.startswith("Inner: still running after") and spoke.set())
    with shown.stage("Outer"), shown.stage("Inner"):
        assert spoke.wait(60)

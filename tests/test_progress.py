"""What a long run shows while it works."""

import threading

from support import normal, small_cnn

import bittrue
from bittrue._support import progress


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
    monkeypatch.setenv("TERM", "xterm")
    bittrue.quantize(small_cnn(), normal(40, 3, 8, 8), progress=True)
    shown = capsys.readouterr().err
    for title in ("Calibrating", "Equalizing channels", "sensitive layers", "Clipping", "Rounding", "biases"):
        assert title in shown

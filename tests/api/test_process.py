"""Bittrue as a process: its workers, threads, pipes and output files."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import bittrue
from bittrue._support.process import threads, workers

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and /proc")
POOL = """
import os, time
from bittrue._support.process.workers import open_executor
with open_executor(2, None) as (pool, _):
    print(pool.submit(os.getpid).result(), flush=True)
    time.sleep(600)
"""
ENVIRONMENT_WATCH = """
import sys, threading
import bittrue
def watch(event, arguments):
    if event in ("os.putenv", "os.unsetenv") and threading.active_count() > 1:
        print(arguments[0])
sys.addaudithook(watch)
bittrue.quantize(sys.argv[1], sys.argv[2], divisor=16)
"""


def test_the_environment_stays_as_it_is_while_threads_run():
    """glibc frees the old environment, and a runtime that reads it on another thread then crashes."""
    demo, inherited = Path(bittrue.__file__).parent / "_demo", ("ORT_DISABLE_TELEMETRY", "KMP_DUPLICATE_LIB_OK")
    command = [sys.executable, "-c", ENVIRONMENT_WATCH, demo / "digits.onnx", demo / "calibration.npz"]
    fresh = {name: value for name, value in os.environ.items() if name not in inherited}
    assert subprocess.check_output(command, env=fresh, text=True) == ""


@posix
def test_workers_end_when_their_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", POOL], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        worker = int(parent.stdout.readline())
        parent.kill()
        try:
            parent.communicate(timeout=60)  # the pipe closes only when the worker, which shares it, has ended
        except subprocess.TimeoutExpired:
            os.kill(worker, signal.SIGKILL)
            raise


@posix
@pytest.mark.parametrize("allowed_failures", [0, 3], ids=["Dask gives up", "no worker is left"])
def test_a_task_that_kills_its_dask_worker_is_done_here(allowed_failures, monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 3)
    here = os.getpid()

    def work(task):
        if task == 1 and os.getpid() != here:
            os._exit(1)
        return task * task

    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"allowed_failures": allowed_failures}}
    with distributed.LocalCluster(n_workers=0, **local) as cluster, distributed.Client(cluster) as client:
        address = cluster.scheduler_address
        flags = ["--host", "127.0.0.1", "--no-dashboard", "--no-nanny", "--nthreads", "1"]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, *flags]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as worker:
            try:
                client.wait_for_workers(1, timeout=120)
                with workers.open_executor(None, address) as (pool, _):
                    assert list(workers.remote_map(pool, work, range(3))) == [0, 1, 4]
                assert worker.wait(60) == 1
            finally:
                worker.kill()


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "150000 100000"}, 2),
        ({"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "400000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_quota_is_the_tightest_of_the_control_groups(files, quota, tmp_path):
    paths = {"proc/self/cgroup": "0::/pod/job"} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads.cpu_quota(tmp_path) == quota


def test_threads_follow_the_quota(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 3)
    assert threads.worker_count() == 3


@posix
def test_closed_pipes_change_neither_the_files_nor_the_status(project):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "bittrue", "quantize", "model.onnx", "--data", "data.npz", "-o", "out.onnx"]
    done = subprocess.run([*command, "--effort", "fast"], cwd=project, stdout=writing, stderr=writing)
    os.close(writing)
    assert done.returncode == 0
    assert (project / "out.onnx").exists()


@pytest.mark.parametrize(("flag", "place"), [("--report", "data.npz/r.html"), ("--tensorboard", "data.npz/runs")])
def test_an_unwritable_place_is_refused_before_the_model_is_read(flag, place, cli, project):
    (project / "model.onnx").write_bytes(b"never read")
    done = cli("tune", "model.onnx", "--data", "data.npz", "--eval", "data.npz", "-o", "out.onnx", flag, place)
    assert done.status == 2
    assert f"Cannot write {Path(place)}" in done.err


def test_the_report_is_written_with_the_other_files_or_not_at_all(cli, project, monkeypatch):
    def fail(*_):
        raise bittrue.InputError("the disk is full")

    command = ["quantize", "model.onnx", "--data", "data.npz", "-o", "out.onnx", "--effort", "fast"]
    with monkeypatch.context() as patch:
        patch.setattr(bittrue.Result, "save", fail)
        assert cli(*command, "--report", "r.html", "--save", "a.bittrue").status == 2
    assert sorted(file.name for file in project.iterdir()) == ["data.npz", "model.onnx"]
    assert "Wrote out.onnx, r.html" in cli(*command, "--report", "r.html").out
    assert "<html" in (project / "r.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_a_loaded_run_does_not_hold_its_file(project):
    bittrue.quantize(project / "model.onnx", project / "data.npz", effort="fast").save(path := project / "a.bittrue")
    loaded = bittrue.load(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    loaded.save(path)
    assert bittrue.load(path).formats() == loaded.formats()


def test_an_internal_error_is_one_line_that_names_its_trace(cli, project, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(project))
    monkeypatch.setattr("bittrue._readers.onnx.file.check_size", lambda *_: {}["oops"])
    done = cli("stats", "model.onnx")
    (trace,) = project.glob("bittrue-bug-*.txt")
    assert done.status == 1
    assert done.err.count("\n") == 1
    assert str(trace) in done.err
    assert "damaged" not in done.err
    assert "KeyError: 'oops'" in trace.read_text()

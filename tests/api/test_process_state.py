"""The library leaves the settings of its caller's process as it found them."""

import logging
import os
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import onnx
import onnxruntime
import pytest
import threadpoolctl
import torch
from PIL import Image, ImageFile
from support import normal, small_cnn

import bittrue
from bittrue._support.process.threads import parallel_map

IMAGES = normal(16, 3, 8, 8)


def blas_threads():
    return {one["filepath"]: one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"}


def test_overlapping_loops_keep_blas_at_one_thread_until_the_last_ends():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        first, second = parallel_map(abs, range(3)), parallel_map(abs, range(3))
        assert next(first) == next(second) == 0
        list(first)
        assert 1 in blas_threads().values()
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(list, second).result()
        assert blas_threads() == before


def test_an_error_that_is_kept_does_not_hold_blas_at_one_thread():
    model, before = small_cnn(), blas_threads()
    model.graph.node.append(onnx.helper.make_node("ReduceSum", [model.graph.output[0].name], ["total"], keepdims=0))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("total", onnx.TensorProto.FLOAT, []))
    with pytest.raises(bittrue.InputError, match="class scores") as kept:
        bittrue.tune(model, IMAGES, IMAGES, metric="agreement", effort="fast")
    assert kept.tb is not None
    assert blas_threads() == before


def test_interleaved_captures_each_record_their_own_time(tmp_path):
    onnx.save(small_cnn(), path := tmp_path / "model.onnx")
    session, before = onnxruntime.InferenceSession(path), dict(vars(onnxruntime.InferenceSession))
    blocks, captured = [ExitStack(), ExitStack()], []
    for block in blocks:
        captured.append(block.enter_context(bittrue.capture()))
        session.run(None, {"x": IMAGES[:1]})
    for block in blocks:
        block.close()
        session.run(None, {"x": IMAGES[:1]})
    assert [len(calls[path]) for calls in captured] == [2, 2]
    assert dict(vars(onnxruntime.InferenceSession)) == before


def settings():
    loggers = map(logging.getLogger, (None, "optuna", "torch.onnx", "torch.export"))
    return {
        "threads": (blas_threads(), torch.get_num_threads()),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),  # noqa: NPY002
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.backends.mkldnn.enabled),
        "numpy": (np.geterr(), np.get_printoptions()),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "logging": [logger.level for logger in loggers],
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "system": (list(sys.path), sys.stdout, sys.stderr, sys.getrecursionlimit()),
    }


def test_runs_in_threads_change_no_setting(tmp_path):
    modules = [torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.ReLU()) for _ in range(2)]
    (tmp_path / "reading.py").write_text("import numpy\nload = numpy.load\n")
    np.save(tmp_path / "sample.npy", IMAGES[0])
    search = {"effort": "fast", "strategy": "tpe", "max_drop": "90dB", "max_trials": 2}
    runs = [
        *(lambda module=module: bittrue.quantize(module, IMAGES, effort="fast") for module in modules),
        *[lambda: bittrue.tune(small_cnn(), IMAGES, IMAGES, **search)] * 2,
        lambda: bittrue.torch.prepare_qat(modules[0], torch.tensor(IMAGES)),
        lambda: bittrue.run(small_cnn(), tmp_path / "sample.npy", preprocess=f"{tmp_path / 'reading.py'}:load"),
    ]
    for run in (runs[0], runs[2]):  # libraries set some of these when they are imported
        run()
    before = settings()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda run: run(), runs))
    assert settings() == before

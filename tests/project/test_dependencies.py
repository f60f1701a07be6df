"""Bittrue beside other tools, and on an older ONNX Runtime."""

import pytest
from support import normal, small_cnn

import bittrue
from scripts.requirements import requirements


def test_every_dependency_has_a_lower_bound_and_the_runtime_can_be_left_out():
    names = [line.split(">=")[0] for line in requirements()]
    assert {line.split("==")[0] for line in requirements(lowest=True)} >= {*names, "dask", "tokenizers"}
    assert {*requirements()} - {*requirements(without="onnxruntime")} == {requirements()[names.index("onnxruntime")]}


def test_an_older_runtime_gets_what_it_can_run_or_is_named(monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.20.1")
    summary = bittrue.quantize(small_cnn(), activations="dynamic").summary
    assert [names for reason, names in summary.left_in_float.items() if "no dynamic Conv" in reason] == [
        ["stem", "body"]
    ]
    with pytest.raises(bittrue.InputError, match=r"needs ONNX Runtime 1\.23 or newer.*1\.20\.1 is installed"):
        bittrue.quantize(small_cnn(), normal(8, 3, 8, 8), weights="int4", effort="fast")

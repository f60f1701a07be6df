"""Export one graph with `torch.onnx.export`, and check the file against PyTorch at other sizes."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from bittrue._execution.session import Session
from bittrue._graph.core import serial
from bittrue._hub.export.graphs import Feeds, Graph
from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Tensors, shape_text

_OPSET = 18  # the newest that every release of transformers.js loads
_SAME_DB = 60.0  # float32 kernels agree to about 100 dB, and a size that was traced as a constant leaves under 30


class _Call(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, graph: Graph) -> None:
        super().__init__()
        self.model, self._graph = model, graph

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._graph.call(dict(zip(self._graph.feeds[0], tensors, strict=True))).values())


def export_graph(model: torch.nn.Module, graph: Graph, path: Path) -> ir.Model:
    """Weights of over 2 GB stay in files beside `path`."""
    feeds, wanted = graph.feeds[0], graph.wanted
    axes = _free_axes(graph.feeds, wanted)
    names: dict[str, Any] = {"input_names": [*feeds], "output_names": [*wanted[0]], "dynamic_axes": axes}
    with contextlib.redirect_stdout(io.StringIO()):  # on failure it prints the whole trace
        torch.onnx.export(
            _Call(model, graph).eval(), tuple(feeds.values()), str(path), opset_version=_OPSET, dynamo=False, **names
        )
    exported = serial.load(path)
    for value in exported.graph.outputs:  # the tracer forgets sizes that the loaders read, such as a cache's heads
        sizes = wanted[0][value.name or ""].shape
        value.shape = ir.Shape([axes[value.name or ""].get(axis, size) for axis, size in enumerate(sizes)])
    return exported


def check_export(path: Path, calls: Sequence[tuple[Tensors, Feeds]]) -> None:
    """Raises ValueError unless the file gives PyTorch's outputs for each call."""
    session = Session(path)
    for feeds, wanted in calls:
        found = session.run(feeds)
        for name, tensor in wanted.items():
            expected, actual = tensor.numpy(), found[name]
            if actual.shape != expected.shape or not Energy.between(expected, actual).sqnr_db > _SAME_DB:
                fed = shape_text(next(iter(feeds.values())).shape)
                raise ValueError(f"its output {name} differs from PyTorch's for an input of {fed}")


def _free_axes(feeds: Sequence[Feeds], wanted: Sequence[Feeds]) -> dict[str, dict[int, str]]:
    """The axes that differ between the calls, and a cache's length. Those that are always equal share a name."""
    calls, names = [given | found for given, found in zip(feeds, wanted, strict=True)], dict[tuple[int, ...], str]()
    return {
        name: {
            axis: names.setdefault(sizes, _axis_name(name, axis))
            for axis, sizes in enumerate(zip(*(call[name].shape for call in calls), strict=True))
            if len(set(sizes)) > 1 or (axis == 2 and name.startswith(("past", "present")))
        }
        for name in calls[0]
    }


def _axis_name(name: str, axis: int) -> str:
    """As Optimum and transformers.js know them."""
    if not axis:
        return "batch_size"
    if name == "pixel_values":
        return ("num_channels", "height", "width")[axis - 1]
    if "encoder" in name:
        return "encoder_sequence_length"
    if name.startswith("past"):
        return "past_sequence_length"
    if name.startswith("present") or name == "attention_mask":
        return "total_sequence_length"
    return "sequence_length" if name in ("input_ids", "input_values") else f"{name}_size_{axis}"

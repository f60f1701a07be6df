"""Prepare a graph for the HTP, and verify its file on the simulator."""

import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Artifact, Deployment, Kernels, Npu, Portability
from bittrue._backends.onnx_common.backend import OnnxBackend
from bittrue._backends.qnn import simulator
from bittrue._backends.qnn.dialect import QnnLowering
from bittrue._backends.qnn.preparation import prepare_for_htp
from bittrue._backends.qnn.target import TARGET
from bittrue._execution.session import RuntimeRefusalError, Session, runtime_name
from bittrue._graph.core.access import static_shape
from bittrue._graph.core.traits import copies_values
from bittrue._graph.patterns.layers import all_layers
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import Mode, State
from bittrue._plan.recipe import Recipe
from bittrue._support.arrays import shape_text
from bittrue._support.errors import listing

_ESTIMATED = "Its accuracy was estimated on ONNX Runtime's float kernels."
_INSTALLING = "For Qualcomm's simulator, on x86 Linux, run in Bittrue's folder: pip install '.[qnn]'"


class Qnn(OnnxBackend):
    target = TARGET
    dialect = QnnLowering
    device_options = OnnxBackend.device_options | {"integer_only"}

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        return prepare_for_htp(model, shapes, recipe)

    def open_artifact(self, state: State, path: Path, size: int) -> Artifact:
        load = functools.cache(lambda: _load(path))
        return Artifact(size, lambda: _deployment(state, path, load()), portability=lambda: _portability(state, load()))

    def deploy(self, state: State, path: Path) -> Deployment:
        return _deployment(state, path, _load(path))


def _load(path: Path) -> simulator.HtpSession | str:
    """Load the file on the simulator, or return a warning that says why it cannot be."""
    if not simulator.is_installed():
        return f"This file was not run on the HTP. {_ESTIMATED} {_INSTALLING}"
    try:
        return simulator.HtpSession(path)
    except RuntimeRefusalError as error:
        return f"The HTP refuses this file: {error}. {_ESTIMATED} Find the operator at fault with --stop-at."


def _deployment(state: State, path: Path, loaded: simulator.HtpSession | str) -> Deployment:
    """A simulator's speed says nothing of the device's, so nothing is timed. The kernels are those of the plan."""
    plan, layers = state.plan, all_layers(state.model)
    computing = [node for node in state.model.graph if node.name in plan.nodes and not copies_values(node)]
    integer, floating = (
        Counter(node.op_type for node in computing if (plan.mode(node.name or "") is Mode.INTEGER) is side)
        for side in (True, False)
    )
    integer_layers = sum(plan.mode(layer.name) is Mode.INTEGER for layer in layers)
    kernels = Kernels(len(layers), integer_layers, dict(integer.most_common()), dict(floating.most_common()), 0)
    if isinstance(loaded, str):
        return Deployment(Session(path, "float"), runtime_name(), kernels, None, verified_by="estimate")
    return Deployment(loaded, simulator.simulator_name(), kernels, None, verified_by="file")


def _portability(state: State, loaded: simulator.HtpSession | str) -> Portability:
    warnings = []
    if names := DeviceOptions.of(state.model).fixed_inputs:
        inputs = (value for value in state.model.graph.inputs if value.name in names)
        fixed = " and ".join(f"{value.name!r} is now {shape_text(static_shape(value))}" for value in inputs)
        warnings.append(f"The HTP needs fixed shapes, so {fixed}. Quantize once for each shape that you need.")
    if isinstance(loaded, str):
        return Portability(warnings=(*warnings, loaded))
    if loaded.cpu_operators:
        warnings.append(
            f"{listing(list(loaded.cpu_operators))} would leave the NPU and run on the CPU, so the file loads only "
            "with CPU fallback on. Cut that part off with --start-at or --stop-at."
        )
    return Portability(npu=Npu("HTP", "the QNN provider", loaded.cpu_operators), warnings=tuple(warnings))


BACKEND = Qnn()

"""Load, time and audit a file on ONNX Runtime."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Deployment, Kernels, Portability, Runnable
from bittrue._backends.onnx_common.backend import OnnxBackend, as_runnable, open_unfused
from bittrue._backends.onnxruntime.audit import audit
from bittrue._backends.onnxruntime.lowering.dialect import OnnxRuntimeLowering
from bittrue._backends.onnxruntime.lowering.products import fuse_static_biases
from bittrue._backends.onnxruntime.profile import COSTS, profile
from bittrue._backends.onnxruntime.providers import contrib_operators, integer_providers
from bittrue._backends.onnxruntime.releases import oldest_release
from bittrue._backends.onnxruntime.rewrites.attention import fuse_attention
from bittrue._backends.onnxruntime.rewrites.depthwise import pad_depthwise_channels
from bittrue._backends.onnxruntime.rewrites.float_kernels import with_fused_float_ops
from bittrue._backends.onnxruntime.rewrites.gate_form import with_plain_gates
from bittrue._backends.onnxruntime.rewrites.islands import without_float_islands
from bittrue._backends.onnxruntime.rewrites.short_names import shorten_names
from bittrue._backends.onnxruntime.target import TARGET
from bittrue._execution.running import open_user_model
from bittrue._execution.session import Session, runtime_name
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core import serial
from bittrue._graph.core.random_ops import draws_noise
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._readers.models import read_model
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Tensors
from bittrue._support.process.threads import meanwhile

_MOST_PROFILED_BYTES, _PROFILED_RUNS = 128 << 20, 3  # of float weights; a profile loads the file once more


class OnnxRuntime(OnnxBackend):
    target = TARGET
    dialect = OnnxRuntimeLowering
    optimization = "all"

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        model = without_float_islands(with_fused_float_ops(model), recipe, TARGET.kernel_bits)
        return (with_plain_gates(model) if 0 < recipe.widest_activations <= TARGET.kernel_bits else model), {}

    def lower_for_file(self, state: State) -> ir.Model:
        if fuse_attention(state, lowered := self.lower(state)):  # so the file needs the runtime's own operators anyway
            fuse_static_biases(lowered)
        pad_depthwise_channels(lowered)
        shorten_names(lowered)
        return lowered

    def deploy(self, state: State, path: Path) -> Deployment:
        is_profiled = serial.constant_bytes(state.model) <= _MOST_PROFILED_BYTES
        return replace(_deployed(path), profile=partial(profile, path, runs=_PROFILED_RUNS) if is_profiled else None)

    def estimated_seconds(self, state: State, feeds: Tensors) -> float:
        return COSTS.seconds(profile(self.lower_for_file(state), feeds))

    def portability(self, path: Path) -> Portability:
        model = serial.load(path)
        return Portability(oldest_release(model), None, (), contrib_operators(model), integer_providers)

    def open_file(self, path: Path) -> Runnable:
        source = read_model(path)
        return as_runnable(source.model, open_user_model(source.loadable, source.name))

    def deploy_file(self, source: SourceModel, planned: Kernels) -> Deployment:
        return _deployed(canonicalize(source.model) if draws_noise(source.model) else source.loadable)


def _deployed(written: Path | ir.Model) -> Deployment:
    with (
        meanwhile(lambda: open_unfused(written)) as loading,
        tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder,
    ):
        session = Session(written, optimized_copy=Path(folder, "optimized.onnx"))
        kernels = audit(Path(folder, "optimized.onnx"))
    return Deployment(
        session,
        runtime_name(),
        kernels,
        lambda feeds: partial(session.run, feeds),
        loading.result(),
        verified_by="file",
    )


BACKEND = OnnxRuntime()

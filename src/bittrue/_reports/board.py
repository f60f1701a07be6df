"""TensorBoard runs: one for the float model, and one for each trial."""

from collections.abc import Iterator
from pathlib import Path
from uuid import uuid4

import numpy as np
import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._data.samples.samples import Samples
from bittrue._execution.taps import Taps
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.patterns.layers import all_layers
from bittrue._inspection.pairing import result_of
from bittrue._plan.plan import State
from bittrue._support.arrays import Array
from bittrue._support.extras import require
from bittrue._support.files.output import check_output_folder

_SAMPLES = 4  # that are run for the outputs' histograms
_BINS = 64


class Board:
    def __init__(self, folder: Path) -> None:
        check_output_folder(folder)
        self._folder, self._library = folder, require("tensorboardX", "tune", "Writing for TensorBoard")

    def add_run(self, number: int, score: float, state: State, samples: Samples, backend: Backend) -> None:
        """Log one trial. Number zero is the float model, which also gets the graph."""
        name = f"{f'trial_{number}' if number else 'baseline'}_acc{score:.4f}"
        # The library names a file after the second and the host, and replaces one of that name.
        with self._library.SummaryWriter(str(self._folder / name), filename_suffix=f".{uuid4().hex}") as writer:
            writer.add_scalar("score", score, number)
            for tag, values in _distributions(state, samples, backend):
                finite = values[np.isfinite(values)].astype(np.float64)
                if finite.size:
                    counts, edges = np.histogram(finite, _BINS)
                    sums = finite.size, finite.sum(), finite @ finite
                    writer.add_histogram_raw(
                        tag, finite.min(), finite.max(), *sums, edges[1:].tolist(), counts.tolist(), number
                    )
            if not number:
                writer.file_writer.add_event(self._graph_event(state.model.graph))

    def _graph_event(self, graph: ir.Graph) -> object:
        drawn = require("tensorboardX.proto.graph_pb2", "tune", "Writing for TensorBoard").GraphDef()

        def label(item: ir.Node | ir.Value) -> str:
            return name_of(item).strip("/").replace(".", "/").replace(":", "_")

        for value in graph.inputs:
            drawn.node.add(name=label(value), op="Input")
        for node in graph:
            sources = [
                label(value.producer() or value) for value in node.inputs if value and not value.is_initializer()
            ]
            drawn.node.add(name=label(node), op=node.op_type, input=sources)
        return require("tensorboardX.proto.event_pb2", "tune", "Writing for TensorBoard").Event(
            graph_def=drawn.SerializeToString()
        )


def _distributions(state: State, samples: Samples, backend: Backend) -> Iterator[tuple[str, Array]]:
    """Each layer's dequantized weights, bias and output. The output is taken after all that is fused into it."""
    plan, layers = state.plan, all_layers(state.model)
    results = [name_of(result_of(layer)) for layer in layers]
    taps = Taps(backend.lower(state, results), results, backend.optimization)
    seen = [taps.run(batch.feeds) for batch in samples.few(_SAMPLES).batches()]

    def tag(layer: str, what: str, tensor: str) -> str:
        return f"{layer.strip('/')}/{what}/{plan.specs[tensor].format.name if tensor in plan.specs else 'float32'}"

    for layer, result in zip(layers, results, strict=True):
        yield (
            tag(layer.name, "output", result),
            np.concatenate([np.zeros(0), *(array.ravel() for found in seen for array in found[result])]),
        )
        for what, value in (("weight", layer.weight), ("bias", layer.bias)):
            if value is not None and (array := constant(value)) is not None:
                array, spec = array + plan.corrections.get(name_of(value), 0), plan.specs.get(name_of(value))
                if spec is not None:
                    array = spec.fitted.dequantize(spec.fitted.quantize(array) if spec.codes is None else spec.codes)
                yield tag(layer.name, what, name_of(value)), array.ravel()

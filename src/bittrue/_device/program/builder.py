"""The builder that operator lowerings emit into, and the entry that registers a lowering."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bittrue._device.program.arithmetic import Arithmetic, Tflite
from bittrue._device.program.layout import Memory, View, as_image, channels_last, plain
from bittrue._device.program.operation import Op, OpHeader, Requantize, Shape, Tensor
from bittrue._device.program.unquantized import FLOAT, Dequantize, Quantize, is_quantized, unquantized
from bittrue._graph.core.access import constant, name_of, static_shape
from bittrue._graph.core.traits import data_inputs
from bittrue._graph.patterns.clamps import clamp_limits, clamps_after
from bittrue._numerics.formats import QParams, fit_qparams
from bittrue._plan.placement import written_values
from bittrue._plan.plan import State
from bittrue._support.arrays import Array

MAX_TFLITE_AXES = 5


class ProgramBuilder:
    def __init__(self, state: State, arithmetic: Arithmetic, *, keeps_loops: bool = False) -> None:
        graph, self.keeps_loops = state.model.graph, keeps_loops
        self._plan, self.arithmetic = state.plan, arithmetic
        self.memory = Memory([name_of(value) for value in (*graph.inputs, *graph.outputs)])
        self.views: dict[ir.Value, View] = {}
        self._converted: dict[tuple[Tensor, QParams], Tensor] = {}

    def written(self, node: ir.Node) -> list[ir.Value]:
        """The node's outputs, or those of the last clamp that is fused into it."""
        return written_values(node, self._plan.nodes[name_of(node)])

    def qparams(self, value: ir.Value) -> QParams:
        return self._plan.specs[name_of(value)].fitted

    def limits(self, node: ir.Node, qparams: QParams) -> tuple[Array, Array]:
        """The bounds of the node's fused clamps, as integers. The upper one may differ by channel."""
        low, high = np.asarray(-np.inf), np.asarray(np.inf)
        for clamp in (node, *clamps_after(node.outputs[0])[: len(self._plan.nodes[name_of(node)].fused)]):
            if (limits := clamp_limits(clamp)) is not None:
                low, high = np.clip(low, *limits), np.clip(high, *limits)
        return qparams.quantize(np.asarray(low.min())), qparams.quantize(np.asarray(high))

    def head(self, node: ir.Node, inputs: tuple[Tensor, ...], shape: Shape) -> OpHeader:
        (written,) = self.written(node)
        low, high = self.limits(node, self.qparams(written))
        output = self.memory.tensor(name_of(written), shape, self.qparams(written))
        return OpHeader(name_of(node), inputs, (output,), (int(low), int(high.max())))

    def constant(self, value: ir.Value | None) -> Tensor:
        array = constant(value)
        assert value is not None
        assert array is not None
        spec, shift = self._plan.specs[name_of(value)], self._plan.corrections.get(name_of(value), np.float32(0))
        codes = spec.fitted.quantize(np.asarray(array + shift)) if spec.codes is None else spec.codes
        return Tensor(name_of(value), array.shape, spec.fitted, codes)

    def read(self, node: ir.Node, index: int = 0) -> View:
        """An input, with the quantization parameters that the plan gives it at this node."""
        value = node.inputs[index]
        assert value is not None
        if value not in self.views:
            tensor = self.constant(value)
            return View(tensor, tensor.shape, plain(len(tensor.shape)))
        return self.requantized(self.views[value], self._plan.reading(name_of(value), name_of(node)).fitted, node)

    def requantized(
        self, view: View, qparams: QParams, node: ir.Node | ir.Value, limits: tuple[int, int] | None = None
    ) -> View:
        source, full_range = view.tensor, (qparams.format.lowest, qparams.format.highest)
        if source.qparams.same_as(qparams) and limits in (None, full_range):
            return view
        if source.codes is not None:
            return replace(
                view,
                tensor=replace(
                    source, qparams=qparams, codes=qparams.quantize(source.qparams.dequantize(source.codes))
                ),
            )
        if FLOAT in (source.qparams, qparams):
            converted = replace(view, tensor=self._convert(source, qparams))
            return self.requantized(converted, qparams, node, limits)
        result = self.memory.tensor(f"{source.name}_requantized", source.shape, qparams)
        scaling = self.arithmetic.scaling(source.scale / result.scale)
        op = Requantize(name_of(node), (source,), (result,), limits or full_range, scaling)
        return replace(view, tensor=self.memory.emit(op))

    def _convert(self, source: Tensor, qparams: QParams) -> Tensor:
        """Quantize or dequantize a tensor, once for all of its readers."""
        if (source, qparams) not in self._converted:
            result = self.memory.tensor(f"{source.name}_{qparams.format.name}", source.shape, qparams)
            ends, limits = (source.name, (source,), (result,)), (qparams.format.lowest, qparams.format.highest)
            op = Dequantize(*ends) if is_quantized(source) else Quantize(*ends, limits)
            self._converted[source, qparams] = self.memory.emit(op)
        return self._converted[source, qparams]

    def aligned(self, operand: View, lead: View) -> Tensor:
        """An operand with the rank and memory order of `lead`, for broadcasting."""
        shape = (1,) * (len(lead.shape) - len(operand.shape)) + operand.shape
        return self.memory.arranged(self.memory.reshaped(operand, shape), lead.order)

    def operands(self, node: ir.Node) -> tuple[list[View], View]:
        """The inputs, and a view of the result's shape in the order of the largest."""
        views, shape = [self.read(node, at) for at in range(len(data_inputs(node)))], static_shape(node.outputs[0])
        lead = max(views, key=lambda view: (view.tensor.codes is None, view.tensor.size))
        lead = self.memory.reshaped(lead, (1,) * (len(shape) - len(lead.shape)) + lead.shape)
        return views, replace(lead, shape=shape)

    def image(self, node: ir.Node) -> Tensor:
        """The first input, as NHWC."""
        view = self.read(node)
        tensor = self.memory.arranged(view, channels_last(len(view.shape)))
        return self.memory.shaped(tensor, as_image(view.shape))

    def emit_image(self, op: Op, node: ir.Node) -> View:
        shape = static_shape(node.outputs[0])
        return View(self.memory.emit(op), shape, channels_last(len(shape)))

    def in_bytes(self, qparams: QParams) -> QParams:
        """The same range in 8 bits, for an operator that TFLite Micro has no 16-bit kernel for."""
        if isinstance(self.arithmetic, Tflite) and qparams.format.bits > 8:
            return fit_qparams(replace(qparams.format, bits=8), *qparams.bounds())
        return qparams

    def unquantized(self, value: ir.Value) -> QParams:
        """The parameters of a value that has no scale. On a microcontroller, indices have 32 bits."""
        assert value.dtype is not None
        is_long = isinstance(self.arithmetic, Tflite) and self.arithmetic.long_indices
        return unquantized("int32" if value.dtype == ir.DataType.INT64 and not is_long else value.dtype.numpy().name)

    def moved(self, source: Tensor, result: ir.Value, shape: Shape) -> Tensor:
        """An output that has the quantization parameters of `source`."""
        return self.memory.tensor(name_of(result), shape, source.qparams)


@dataclass(frozen=True)
class OpLowering:
    """How one ONNX operator becomes operations of the program."""

    # Emits the operations, and returns a view of the node's output, or a list with one for each named output.
    # An output that holds indices has no place in that list, and goes straight into `ProgramBuilder.views`.
    lower: Callable[[ProgramBuilder, ir.Node], View | list[View]]
    # The classes that it may emit, besides those in `operation.py`. A writer needs an entry for each.
    emits: tuple[type[Op], ...] = ()
    # Says why a node cannot be lowered, in words that follow the operator's name; None if it can.
    refusal: Callable[[ir.Node, Arithmetic], str | None] | None = None
    keeps_scale: bool = False  # the outputs have the input's scale, so they are requantized and clamped afterwards
    reads_images: bool = False  # the second axis holds channels, which the kernel needs last
    moves_axes: bool = False  # an axis of the output need not be the same axis of the input
    has_indices: bool = False  # some inputs or outputs hold whole numbers, and `refusal` checks their types
    max_tflite_axes: int | None = MAX_TFLITE_AXES

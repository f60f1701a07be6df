"""From a state to the integer program. `support.py` has refused whatever is not covered here."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.access import attribute, constant, input_at, name_of, static_shape
from bittrue._graph.clamps import clamp_limits, clamps_after
from bittrue._graph.layers import as_layer
from bittrue._graph.traits import RESHAPES, data_inputs, is_op
from bittrue._graph.windows import Window, sampling_of, window_of
from bittrue._integer import program
from bittrue._integer.arithmetic import Arithmetic, Head
from bittrue._integer.layout import Memory, View, channels_last, images, permuted, plain
from bittrue._integer.program import Op, Port, Program, Shape, Tensor
from bittrue._integer.resampling import taps
from bittrue._integer.tidying import tidy
from bittrue._numerics.formats import QParams
from bittrue._plan.integer_only import behind_cast
from bittrue._plan.placement import written_values
from bittrue._plan.plan import State
from bittrue._support.arrays import Array


def lower_program(state: State, arithmetic: Arithmetic) -> Program:
    return _Lowering(state, arithmetic).run()


class _Lowering:
    def __init__(self, state: State, arithmetic: Arithmetic) -> None:
        self._graph, self._plan, self._arithmetic = state.model.graph, state.plan, arithmetic
        self._memory = Memory([name_of(value) for value in (*self._graph.inputs, *self._graph.outputs)])
        self._views: dict[ir.Value, View] = {}
        self._computing: dict[str, Callable[[ir.Node], View]] = {
            **dict.fromkeys(("Conv", "ConvTranspose"), self._convolution),
            **dict.fromkeys(("Add", "Sub", "Mul", "PRelu", "LeakyRelu"), self._elementwise),
            **dict.fromkeys(("Sigmoid", "Tanh", "HardSwish"), self._elementwise),
            **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), self._mean),
            "Gemm": self._dense,
            "Softmax": self._softmax,
        }
        self._moving: dict[str, Callable[[ir.Node, ir.Value], View]] = {
            **dict.fromkeys((*RESHAPES, "Identity", "Relu", "Clip", "Min"), self._reshape),
            **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool"), self._pool),
            **dict.fromkeys(("Slice", "Split"), self._slice),
            **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), self._rearrange_blocks),
            "Transpose": self._transpose,
            "Concat": self._concat,
            "Pad": self._pad,
            "Resize": self._resize,
        }

    def run(self) -> Program:
        pictures = images(self._graph)

        def order(value: ir.Value) -> Shape:
            return (channels_last if value in pictures else plain)(len(static_shape(value)))

        inputs = []
        for value in self._graph.inputs:
            inner, shape = behind_cast(value), static_shape(value)
            tensor = Tensor(name_of(value), permuted(shape, order(inner)), self._qparams(inner))
            self._views[inner] = View(tensor, shape, order(inner))
            inputs.append(Port(name_of(value), tensor, order(inner)))
        for node in self._graph:
            if node.name in self._plan.nodes:
                self._lower(node)
        outputs = []
        for value in self._graph.outputs:
            inner = behind_cast(value)
            tensor = self._memory.arranged(self._views[inner], order(inner))
            named = self._memory.emit(program.Reshape(name_of(value), (tensor,), replace(tensor, name=name_of(value))))
            outputs.append(Port(name_of(value), named, order(inner)))
        return tidy(Program(tuple(inputs), tuple(outputs), tuple(self._memory.ops)))

    def _lower(self, node: ir.Node) -> None:
        results = [value for value in node.outputs if value.name]
        for result, written in zip(results, self._written(node), strict=True):
            qparams = self._qparams(written)
            low, high = self._limits(node, qparams)
            if node.op_type in self._computing:
                view = self._computing[node.op_type](node)
            else:
                view = self._requantized(
                    self._moving[node.op_type](node, result), qparams, node, (int(low), int(high.max()))
                )
            if high.min() < high.max():
                caps = self._aligned(
                    View(Tensor("caps", high.shape, qparams, high), high.shape, plain(high.ndim)), view
                )
                inputs = self._memory.arranged(view, view.order), caps
                capped = self._memory.tensor(f"{written.name}_capped", inputs[0].shape, qparams)
                view = replace(view, tensor=self._memory.emit(program.Minimum(name_of(node), inputs, capped)))
            self._views[written] = view

    def _written(self, node: ir.Node) -> list[ir.Value]:
        return written_values(node, self._plan.nodes[name_of(node)])

    def _qparams(self, value: ir.Value) -> QParams:
        return self._plan.specs[name_of(value)].fitted

    def _limits(self, node: ir.Node, qparams: QParams) -> tuple[Array, Array]:
        """In codes. The upper one may differ by channel."""
        low, high = np.asarray(-np.inf), np.asarray(np.inf)
        for clamp in (node, *clamps_after(node.outputs[0])[: len(self._plan.nodes[name_of(node)].fused)]):
            if (limits := clamp_limits(clamp)) is not None:
                low, high = np.clip(low, *limits), np.clip(high, *limits)
        return qparams.quantize(np.asarray(low.min())), qparams.quantize(np.asarray(high))

    def _head(self, node: ir.Node, inputs: tuple[Tensor, ...], shape: Shape) -> Head:
        (written,) = self._written(node)
        low, high = self._limits(node, self._qparams(written))
        output = self._memory.tensor(name_of(written), shape, self._qparams(written))
        return Head(name_of(node), inputs, output, (int(low), int(high.max())))

    def _constant(self, value: ir.Value | None) -> Tensor:
        array = constant(value)
        assert value is not None
        assert array is not None
        spec, shift = self._plan.specs[name_of(value)], self._plan.corrections.get(name_of(value), np.float32(0))
        codes = spec.fitted.quantize(np.asarray(array + shift)) if spec.codes is None else spec.codes
        return Tensor(name_of(value), array.shape, spec.fitted, codes)

    def _read(self, node: ir.Node, index: int = 0) -> View:
        value = node.inputs[index]
        assert value is not None
        if value not in self._views:
            tensor = self._constant(value)
            return View(tensor, tensor.shape, plain(len(tensor.shape)))
        return self._requantized(self._views[value], self._plan.reading(name_of(value), name_of(node)).fitted, node)

    def _requantized(self, view: View, qparams: QParams, node: ir.Node, limits: tuple[int, int] | None = None) -> View:
        source, whole = view.tensor, (qparams.format.lowest, qparams.format.highest)
        if source.qparams.same_as(qparams) and limits in (None, whole):
            return view
        if source.codes is not None:
            return replace(
                view,
                tensor=replace(
                    source, qparams=qparams, codes=qparams.quantize(source.qparams.dequantize(source.codes))
                ),
            )
        result = self._memory.tensor(f"{source.name}_requantized", source.shape, qparams)
        scaling = self._arithmetic.scaling(source.scale / result.scale)
        op = program.Requantize(name_of(node), (source,), result, limits or whole, scaling)
        return replace(view, tensor=self._memory.emit(op))

    def _aligned(self, operand: View, lead: View) -> Tensor:
        """An operand with the rank and the order of another, for broadcasting."""
        shape = (1,) * (len(lead.shape) - len(operand.shape)) + operand.shape
        return self._memory.arranged(self._memory.reshaped(operand, shape), lead.order)

    def _operands(self, node: ir.Node) -> tuple[list[View], View]:
        """The inputs, and a view of the result's shape in the order of the largest."""
        views, shape = [self._read(node, at) for at in range(len(data_inputs(node)))], static_shape(node.outputs[0])
        lead = max(views, key=lambda view: (view.tensor.codes is None, view.tensor.size))
        lead = self._memory.reshaped(lead, (1,) * (len(shape) - len(lead.shape)) + lead.shape)
        return views, replace(lead, shape=shape)

    def _image(self, node: ir.Node) -> Tensor:
        view = self._read(node)
        tensor = self._memory.arranged(view, channels_last(len(view.shape)))
        return self._memory.shaped(tensor, _as_image(view.shape))

    def _emit_image(self, op: Op, node: ir.Node) -> View:
        shape = static_shape(node.outputs[0])
        return View(self._memory.emit(op), shape, channels_last(len(shape)))

    def _convolution(self, node: ir.Node) -> View:
        head = self._head(node, (self._image(node),), _as_image(static_shape(node.outputs[0])))
        return self._emit_image(self._layer(node, head, window_of(node), slice(None)), node)

    def _dense(self, node: ir.Node) -> View:
        """Where an image was flattened for this layer, its weights are reordered instead of the image."""
        view, value, columns = self._read(node), node.inputs[0], np.arange(static_shape(node.inputs[0])[1])
        source = self._memory.arranged(view, (0, 1))
        while value is not None and (before := value.producer()) is not None and is_op(before, *RESHAPES):
            value = before.inputs[0]
            earlier = self._views.get(value) if value is not None else None
            if earlier is None or not earlier.tensor.qparams.same_as(source.qparams):
                break
            places = np.arange(source.size).reshape(earlier.shape).transpose(earlier.order).reshape(source.shape)
            if (places == places[:1] + len(columns) * np.arange(len(places))[:, None]).all():
                source, columns = self._memory.shaped(earlier.tensor, source.shape), places[0]
        shape = static_shape(node.outputs[0])
        op = self._layer(node, self._head(node, (source,), shape), Window((1, 1), (1, 1), (1, 1)), columns)
        return View(self._memory.emit(op), shape, (0, 1))

    def _layer(self, node: ir.Node, head: Head, window: Window, columns: Array | slice) -> program.Layer:
        layer = as_layer(node)
        assert layer is not None
        (source,), weights, bias = head.inputs, self._constant(layer.weight), self._constant(layer.bias)
        codes = layer.to_matrix(weights.values)[..., columns].reshape(layer.output_channels, *window.kernel, -1)
        weights = replace(weights, shape=codes.shape, codes=codes)
        shift = round(math.log2(bias.qparams.scale.flat[0] / (source.scale * weights.qparams.scale.flat[0].item())))
        limits = np.iinfo(source.dtype)
        swing = max(limits.max - source.zero_point, source.zero_point - limits.min)
        sums = np.abs(codes.reshape(len(codes), -1).astype(np.int64)).sum(axis=1).tolist()
        largest = max(
            swing * total + (abs(start) << shift) for total, start in zip(sums, bias.values.tolist(), strict=True)
        )
        scaling = self._arithmetic.layer(source, weights, head.output, dense=not layer.is_convolution)
        if not layer.is_convolution:
            return program.Layer(*head, "Dense", window, weights, bias, shift, largest, scaling)
        if layer.is_transposed:
            return program.Layer(*head, "TransposedConv", window, weights, bias, shift, largest, scaling)
        depthwise = layer.groups == layer.input_channels > 1
        return program.Layer(
            *head, "DepthwiseConv" if depthwise else "Conv", window, weights, bias, shift, largest, scaling
        )

    def _elementwise(self, node: ir.Node) -> View:
        (views, lead), arithmetic = self._operands(node), self._arithmetic
        inputs = tuple(self._aligned(view, lead) for view in views)
        head = self._head(node, inputs, permuted(lead.shape, lead.order))
        first, last, result = inputs[0], inputs[-1], head.output
        op: Op
        if is_op(node, "Add", "Sub"):
            op = program.Add(*head, *arithmetic.sum(first, last, result), is_op(node, "Sub"))
        elif is_op(node, "Mul"):
            op = program.Mul(*head, arithmetic.scaling(first.scale * last.scale / result.scale))
        elif is_op(node, "PRelu"):
            scalings = (arithmetic.scaling(first.scale * factor / result.scale) for factor in (1, last.scale))
            op = program.Rectify(*head, next(scalings), next(scalings), 0)
        elif is_op(node, "LeakyRelu"):
            slope = attribute(node, "alpha", 0.01)
            scalings = (arithmetic.scaling(first.scale * factor / result.scale) for factor in (1, slope))
            op = program.Rectify(*head, next(scalings), next(scalings), slope)
        else:
            op = arithmetic.curve(node.op_type, head)
        return replace(lead, tensor=self._memory.emit(op))

    def _mean(self, node: ir.Node) -> View:
        view, given = self._read(node), constant(input_at(node, 1))
        rank = len(view.shape)
        axes = (
            (given % rank).tolist()
            if given is not None and given.size
            else range(2 * (node.op_type != "ReduceMean"), rank)
        )
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(view.shape))
        source = self._memory.arranged(view, view.order)
        head = self._head(node, (source,), permuted(shape, view.order))
        op = program.Mean(*head, tuple(sorted(map(view.order.index, axes))), self._arithmetic.mean(source, head.output))
        return self._memory.reshaped(View(self._memory.emit(op), shape, view.order), static_shape(node.outputs[0]))

    def _softmax(self, node: ir.Node) -> View:
        view = self._read(node)
        last = attribute(node, "axis", -1) % len(view.shape)
        order = (*(axis for axis in view.order if axis != last), last)
        source = self._memory.arranged(view, order)
        return View(
            self._memory.emit(self._arithmetic.softmax(self._head(node, (source,), source.shape))), view.shape, order
        )

    def _reshape(self, node: ir.Node, result: ir.Value) -> View:
        return self._memory.reshaped(self._read(node), static_shape(result))

    def _transpose(self, node: ir.Node, result: ir.Value) -> View:
        view = self._read(node)
        return view.transposed(attribute(node, "perm", plain(len(view.shape))[::-1]))

    def _rearrange_blocks(self, node: ir.Node, result: ir.Value) -> View:
        view, block = self._read(node), attribute(node, "blocksize")
        batch, channels, rows, columns = view.shape
        if is_op(node, "SpaceToDepth"):
            shape, axes = (batch, channels, rows // block, block, columns // block, block), (0, 3, 5, 1, 2, 4)
        elif attribute(node, "mode", "DCR") == "DCR":
            shape, axes = (batch, block, block, channels // block**2, rows, columns), (0, 3, 4, 1, 5, 2)
        else:
            shape, axes = (batch, channels // block**2, block, block, rows, columns), (0, 1, 4, 2, 5, 3)
        blocks = self._memory.reshaped(view, shape).transposed(axes)
        order = (0, 4, 5, 1, 2, 3) if is_op(node, "SpaceToDepth") else (0, 2, 3, 4, 5, 1)
        return View(self._memory.arranged(blocks, order), static_shape(result), channels_last(4))

    def _moved(self, source: Tensor, result: ir.Value, shape: Shape) -> Tensor:
        return self._memory.tensor(name_of(result), shape, source.qparams)

    def _pool(self, node: ir.Node, result: ir.Value) -> View:
        source = self._image(node)
        pooled = self._moved(source, result, _as_image(static_shape(result)))
        op = program.Pool(name_of(node), (source,), pooled, window_of(node), is_op(node, "AveragePool"))
        return self._emit_image(op, node)

    def _resize(self, node: ir.Node, result: ir.Value) -> View:
        source, sampling, linear = self._image(node), sampling_of(node), attribute(node, "mode") == "linear"
        assert sampling is not None
        resized = self._moved(source, result, _as_image(static_shape(result)))
        rows, columns = (taps(source.shape[axis], resized.shape[axis], sampling, linear=linear) for axis in (1, 2))
        return self._emit_image(
            program.Resize(name_of(node), (source,), resized, rows, columns, linear, sampling), node
        )

    def _slice(self, node: ir.Node, result: ir.Value) -> View:
        view, shape = self._read(node), static_shape(result)
        starts, steps = [0] * len(shape), [1] * len(shape)
        if is_op(node, "Split"):
            axis = attribute(node, "axis", 0)
            starts[axis] = sum(static_shape(value)[axis] for value in node.outputs[: result.index()])
        else:
            begins, ends, axes, strides = (constant(input_at(node, index)) for index in range(1, 5))
            assert begins is not None
            assert ends is not None
            for at, axis in enumerate(range(len(begins)) if axes is None else axes):
                cut = slice(max(begins[at], -view.shape[axis]), ends[at], 1 if strides is None else strides[at])
                starts[axis], _, steps[axis] = cut.indices(view.shape[axis])
        source, order = self._memory.arranged(view, view.order), view.order
        part = self._moved(source, result, permuted(shape, order))
        op = program.Slice(name_of(node), (source,), part, permuted(starts, order), permuted(steps, order))
        return View(self._memory.emit(op), shape, order)

    def _pad(self, node: ir.Node, result: ir.Value) -> View:
        view, shape = self._read(node), static_shape(result)
        pads, axes, before = constant(node.inputs[1]), constant(input_at(node, 3)), np.zeros(len(shape), int)
        assert pads is not None
        before[slice(None) if axes is None else axes] = pads[: len(pads) // 2]
        source = self._memory.arranged(view, view.order)
        padded = self._moved(source, result, permuted(shape, view.order))
        op = program.Pad(name_of(node), (source,), padded, permuted(before.tolist(), view.order))
        return View(self._memory.emit(op), shape, view.order)

    def _concat(self, node: ir.Node, result: ir.Value) -> View:
        (views, lead), qparams = self._operands(node), self._qparams(self._written(node)[0])
        parts = tuple(self._aligned(self._requantized(view, qparams, node), lead) for view in views)
        joined = self._moved(parts[0], result, permuted(lead.shape, lead.order))
        axis = lead.order.index(attribute(node, "axis") % len(lead.shape))
        return replace(lead, tensor=self._memory.emit(program.Concat(name_of(node), parts, joined, axis)))


def _as_image(shape: Shape) -> Shape:
    """Batch, rows, columns and channels, from a shape with channels first."""
    return (shape[0], *(1, *shape[2:])[-2:], shape[1])

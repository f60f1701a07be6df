"""Write an integer program as TFLite operators that compute the same bits."""

from dataclasses import replace
from functools import singledispatchmethod
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.tflite_extras import Extras
from bittrue._graph.windows import Window
from bittrue._integer import program
from bittrue._integer.program import Computation, Op, Program, Shape, Tensor
from bittrue._writers.flatbuffer import FlatModel

_FUSED_CLAMPS = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_CURVES = {"Sigmoid": "LOGISTIC", "Tanh": "TANH", "HardSwish": "HARD_SWISH"}
_MOST_JOINED = 10  # by one operator of TFLite Micro
_PER_CHANNEL_DENSE_VERSION = 12
_GROUPED_CONV_VERSION = 6


def tflite_bytes(source: Program, model: ir.Model) -> bytes:
    """`model` supplies the signatures and the metadata."""
    writer = _Writer()
    for op in source.ops:
        writer.write_clamped(op)
    return writer.flat.to_bytes(
        source, Extras.from_properties(model.metadata_props), model.doc_string or "Quantized by Bittrue"
    )


class _Writer:
    def __init__(self) -> None:
        self.flat = FlatModel()
        self._fused = 0

    def write_clamped(self, op: Op) -> None:
        """A clamp that TFLite cannot fuse follows as operators of its own."""
        self._fused = 0
        if not isinstance(op, Computation):
            self._write(op)
            return
        result, container = op.output, np.iinfo(op.output.dtype)
        whole = replace(result.qparams, format=replace(result.qparams.format, bits=container.bits, narrow=False))
        fuses = isinstance(op, program.Layer | program.Add | program.Mul)
        for name, ends in _FUSED_CLAMPS.items():
            if (fuses or name == "NONE") and tuple(whole.quantize(np.array(ends)).tolist()) == op.limits:
                self._fused = getattr(self.flat.schema.ActivationFunctionType, name)
                self._write(op)
                return
        steps = [
            (kind, end)
            for kind, end in zip(("MAXIMUM", "MINIMUM"), op.limits, strict=True)
            if container.min < end < container.max or op.limits[0] == op.limits[1]
        ]
        if isinstance(op, program.Requantize) and op.inputs[0].qparams.same_as(result.qparams):
            current = op.inputs[0]
        else:
            self._write(replace(op, output=(current := _variant(result, "unclamped"))))
        for kind, end in steps:
            limit = replace(_variant(result, kind.lower(), (1,)), codes=np.array([end]))
            source, current = current, result if kind == steps[-1][0] else _variant(result, "floored")
            self.flat.add(kind, [source, limit], current)

    @singledispatchmethod
    def _write(self, op: Op) -> None:
        raise NotImplementedError(type(op).__name__)

    @_write.register
    def _layer(self, op: program.Layer) -> None:
        flat, (source,), window, weights = self.flat, op.inputs, op.window, op.weights
        wide = source.dtype.itemsize > 1
        bias = flat.index(op.bias, dtype=np.dtype(np.int64 if wide else np.int32))
        if op.kind == "Dense":
            matrix = replace(weights, shape=(weights.shape[0], weights.shape[3]))
            version = _PER_CHANNEL_DENSE_VERSION * (weights.qparams.scale.size > 1)
            flat.add(
                "FULLY_CONNECTED",
                [source, matrix, bias],
                op.output,
                "FullyConnected",
                version,
                fusedActivationFunction=self._fused,
            )
        elif op.kind == "TransposedConv":
            self._transposed(op, bias)
        else:
            source = self._padded(source, window, None)
            options = self._sliding(window) | dict(
                zip(("dilationHFactor", "dilationWFactor"), window.dilations, strict=True)
            )
            if op.kind == "Conv":
                flat.add(
                    "CONV_2D",
                    [source, weights, bias],
                    op.output,
                    "Conv2D",
                    _GROUPED_CONV_VERSION * (op.groups > 1),
                    **options,
                )
                return
            kernel = replace(
                weights, shape=(1, *window.kernel, weights.shape[0]), codes=weights.values.transpose(3, 1, 2, 0)
            )
            options["depthMultiplier"] = weights.shape[0] // op.groups
            flat.add(
                "DEPTHWISE_CONV_2D", [source, flat.index(kernel, axis=3), bias], op.output, "DepthwiseConv2D", **options
            )

    def _transposed(self, op: program.Layer, bias: int) -> None:
        window, result = op.window, op.output
        if window.named_padding is None:
            area = tuple(max(window.span[axis], window.before[axis] + window.area[axis]) for axis in (0, 1))
            result = _variant(result, "uncropped", (result.shape[0], *area, result.shape[3]))
        inputs: list[Tensor | int] = [self.flat.numbers(result.shape), op.weights, op.inputs[0], bias]
        self.flat.add("TRANSPOSE_CONV", inputs, result, "TransposeConv", 4 * bool(self._fused), **self._sliding(window))
        if result is not op.output:
            self._write(program.Slice(op.name, (result,), op.output, (0, *window.before, 0), (1, 1, 1, 1)))

    def _sliding(self, window: Window) -> dict[str, Any]:
        padding = getattr(self.flat.schema.Padding, window.named_padding or "VALID")
        return {
            "padding": padding,
            "strideH": window.strides[0],
            "strideW": window.strides[1],
            "fusedActivationFunction": self._fused,
        }

    def _padded(self, source: Tensor, window: Window, fill: int | None) -> Tensor:
        """Padding that TFLite has no name for is an operator of its own."""
        if window.named_padding is not None:
            return source
        sides = np.array([(0, 0), *zip(window.before, window.after, strict=True), (0, 0)])
        padded = _variant(source, "padded", tuple((source.shape + sides.sum(axis=1)).tolist()))
        filler = [] if fill is None else [replace(_variant(source, "filler", (1,)), codes=np.array([fill]))]
        self.flat.add("PADV2" if filler else "PAD", [source, self.flat.numbers(sides), *filler], padded)
        return padded

    @_write.register
    def _add(self, op: program.Add) -> None:
        name = "Sub" if op.subtract else "Add"
        self.flat.add(
            name.upper(), op.inputs, op.output, name, fusedActivationFunction=self._fused, potScaleInt16=False
        )

    @_write.register
    def _mul(self, op: program.Mul) -> None:
        self.flat.add("MUL", op.inputs, op.output, "Mul", fusedActivationFunction=self._fused)

    @_write.register
    def _requantize(self, op: program.Requantize) -> None:
        self.flat.add("QUANTIZE", op.inputs, op.output)

    @_write.register
    def _rectify(self, op: program.Rectify) -> None:
        if len(op.inputs) == 2:
            self.flat.add("PRELU", op.inputs, op.output)
        else:
            self.flat.add("LEAKY_RELU", op.inputs, op.output, "LeakyRelu", alpha=op.slope)

    @_write.register
    def _mean(self, op: program.Mean) -> None:
        self.flat.add("MEAN", [*op.inputs, self.flat.numbers(op.axes)], op.output, "Reducer", keepDims=True)

    @_write.register
    def _curve(self, op: program.Lookup | program.WideSigmoid) -> None:
        self.flat.add(_CURVES[op.function], op.inputs, op.output)

    @_write.register
    def _softmax(self, op: program.Softmax) -> None:
        self.flat.add("SOFTMAX", op.inputs, op.output, "Softmax", beta=1.0)

    @_write.register
    def _minimum(self, op: program.Minimum) -> None:
        self.flat.add("MINIMUM", op.inputs, op.output)

    @_write.register
    def _pool(self, op: program.Pool) -> None:
        source = self._padded(op.inputs[0], op.window, np.iinfo(op.output.dtype).min)
        options = self._sliding(op.window) | {"filterHeight": op.window.kernel[0], "filterWidth": op.window.kernel[1]}
        self.flat.add("AVERAGE_POOL_2D" if op.average else "MAX_POOL_2D", [source], op.output, "Pool2D", **options)

    @_write.register
    def _resize(self, op: program.Resize) -> None:
        kind, options = (
            ("RESIZE_BILINEAR", "ResizeBilinear") if op.linear else ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
        )
        inputs: list[Tensor | int] = [*op.inputs, self.flat.numbers(op.output.shape[1:3])]
        self.flat.add(
            kind,
            inputs,
            op.output,
            options,
            alignCorners=op.sampling == "align_corners",
            halfPixelCenters=op.sampling == "half_pixel",
        )

    @_write.register
    def _reshape(self, op: program.Reshape) -> None:
        self.flat.add("RESHAPE", [*op.inputs, self.flat.numbers(op.output.shape)], op.output)

    @_write.register
    def _transpose(self, op: program.Transpose) -> None:
        self.flat.add("TRANSPOSE", [*op.inputs, self.flat.numbers(op.order)], op.output)

    @_write.register
    def _slice(self, op: program.Slice) -> None:
        (source,), numbers = op.inputs, self.flat.numbers
        if set(op.steps) == {1}:
            self.flat.add("SLICE", [source, numbers(op.starts), numbers(op.output.shape)], op.output)
            return
        ends = op.starts + np.multiply(op.steps, np.subtract(op.output.shape, 1)) + np.sign(op.steps)
        open_ends = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
        self.flat.add(
            "STRIDED_SLICE",
            [source, *map(numbers, (op.starts, ends, op.steps))],
            op.output,
            "StridedSlice",
            endMask=open_ends,
        )

    @_write.register
    def _pad(self, op: program.Pad) -> None:
        after = np.subtract(op.output.shape, op.inputs[0].shape) - op.before
        self.flat.add("PAD", [*op.inputs, self.flat.numbers(np.transpose([op.before, after]))], op.output)

    @_write.register
    def _concat(self, op: program.Concat) -> None:
        parts = op.inputs
        while len(parts) > _MOST_JOINED:
            shape = list(op.output.shape)
            shape[op.axis] = sum(part.shape[op.axis] for part in parts[:_MOST_JOINED])
            joined = _variant(op.output, f"first_{shape[op.axis]}", tuple(shape))
            self.flat.add("CONCATENATION", parts[:_MOST_JOINED], joined, "Concatenation", axis=op.axis)
            parts = (joined, *parts[_MOST_JOINED:])
        self.flat.add("CONCATENATION", parts, op.output, "Concatenation", axis=op.axis)


def _variant(tensor: Tensor, what: str, shape: Shape | None = None) -> Tensor:
    return Tensor(f"{tensor.name}_{what}", tensor.shape if shape is None else shape, tensor.qparams)

"""The program's inputs and outputs, in the types that the caller gets."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bittrue._device.ops.lstm import fixed_qparams
from bittrue._device.program.builder import ProgramBuilder
from bittrue._device.program.input_stages import Features, Normalize, Spectrogram
from bittrue._device.program.layout import View, permuted, plain
from bittrue._device.program.operation import Reshape, Shape, Tensor
from bittrue._device.program.program import Port
from bittrue._device.program.unquantized import FLOAT, is_quantized, unquantized
from bittrue._graph.core.access import constant, holds_indices, name_of, sole_reader, static_shape
from bittrue._graph.core.traits import Trait, has
from bittrue._numerics.formats import Format, QParams, fit_qparams
from bittrue._numerics.front_ends.definition import PCM_SCALE, FrontEnd
from bittrue._numerics.front_ends.fixed_point import Finishing, Spectrum
from bittrue._numerics.rounding import Rounding
from bittrue._plan.device.front_end import FRONT_END
from bittrue._plan.device.full_integer import behind_cast
from bittrue._plan.device.options import DeviceOptions, is_edge
from bittrue._plan.plan import Mode, State
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError

_UINT8 = Format(8, signed=False, symmetric=False, rounding=Rounding.HALF_AWAY_FROM_ZERO)


@dataclass(frozen=True, eq=False)
class _Pixels(QParams):
    """Maps the float model's normalized input back to the raw pixels that the device takes."""

    gain: Array
    offset: Array

    def quantize(self, values: Array) -> Array:
        return super().quantize(values * self.gain + self.offset)


class Ports:
    def __init__(self, state: State, builder: ProgramBuilder) -> None:
        self._plan, self._builder, self._options = state.plan, builder, DeviceOptions.of(state.model)
        self._front_end = FRONT_END.get(state.model)

    def input(self, value: ir.Value, order: Shape) -> Port:
        name, inner, shape = name_of(value), behind_cast(value), static_shape(value)
        readers, spec = inner.consumers(), self._plan.specs.get(name_of(inner))
        stated = self._options.types.get(name)
        if self._front_end is not None:
            return self._through_front_end(value, self._front_end)
        if stated == "float32" and is_edge(sole_reader(value)) and not holds_indices(inner):
            return self._normalized(value, order)
        read_in_float = any(self._plan.mode(name_of(reader)) is not Mode.INTEGER for reader in readers)
        if spec is None or stated == "float32" or (read_in_float and stated is None):
            inside = self._builder.unquantized(inner)
        else:
            inside = spec.fitted
        outside = self._typed(name, inside) if name not in self._options.pixels else self._pixels(name)
        tensor = Tensor(name, permuted(shape, order), outside)
        self._builder.views[inner] = self._converted(View(tensor, shape, order), inside, value)
        return Port(name, tensor, order, _undoing_normalization(value, outside))

    def _through_front_end(self, value: ir.Value, front_end: FrontEnd) -> Port:
        name, shape, inner, memory = name_of(value), static_shape(value), behind_cast(value), self._builder.memory
        pcm = fixed_qparams(PCM_SCALE * front_end.full_scale)
        pcm = replace(pcm, format=replace(pcm.format, rounding=Rounding.HALF_AWAY_FROM_ZERO))
        port = Port(name, Tensor(name, shape, self._typed(name, pcm)), plain(len(shape)))
        signal = self._converted(View(port.tensor, shape, port.order), pcm, value).tensor
        levels = memory.tensor("levels", (front_end.frames, len(front_end.bands) + 1), unquantized("uint16"))
        memory.emit(Spectrogram("front end", (signal,), (levels,), Spectrum(front_end)))
        qparams, sizes = (
            self._builder.qparams(inner),
            (front_end.frames, math.prod(front_end.shape) // front_end.frames),
        )
        codes, limits = memory.tensor(name_of(inner), sizes, qparams), (qparams.format.lowest, qparams.format.highest)
        memory.emit(Features("front end", (levels,), (codes,), limits, Finishing(front_end, codes.scale)))
        view = View(codes, sizes, (0, 1)).transposed((0, 1) if front_end.time_first else (1, 0))
        self._builder.views[inner] = memory.reshaped(view, tuple(front_end.shape))
        return port

    def _normalized(self, value: ir.Value, order: Shape) -> Port:
        name, shape, inner = name_of(value), static_shape(value), behind_cast(value)
        port, qparams = Port(name, Tensor(name, permuted(shape, order), FLOAT), order), self._builder.qparams(inner)
        operands = (constant(node.inputs[1]) for node in (sole_reader(value), inner.producer()) if node)
        offsets, gains = (port.to_device(np.asarray(one)) for one in operands)
        codes = self._builder.memory.tensor(name_of(inner), port.tensor.shape, qparams)
        limits = qparams.format.lowest, qparams.format.highest
        self._builder.memory.emit(Normalize(name, (port.tensor,), (codes,), limits, offsets, gains))
        self._builder.views[inner] = View(codes, shape, order)
        return port

    def output(self, value: ir.Value, order: Shape, like: Port | None) -> Port:
        """An output port. For a state output, `like` is the input that it feeds."""
        name, memory, view = name_of(value), self._builder.memory, self._builder.views[behind_cast(value)]
        if like is None or is_quantized(like.tensor) == is_quantized(view.tensor):
            view = self._converted(view, self._typed(name, view.tensor.qparams), value)
        else:
            view = self._converted(view, like.tensor.qparams, value)
        tensor = memory.arranged(view, order)
        return Port(name, memory.emit(Reshape(name, (tensor,), (replace(tensor, name=name, codes=None),))), order)

    def _pixels(self, name: str) -> QParams:
        scale, zero_point = self._options.pixels[name]
        return QParams(_UINT8, np.asarray(scale, np.float32), np.asarray(zero_point, np.uint8))

    def _typed(self, name: str, inside: QParams) -> QParams:
        """The parameters of a port in its prescribed type. Indices always keep their own type."""
        stated, dtype = self._options.types.get(name), inside.format.dtype
        if stated in (None, dtype.name) or (inside is not FLOAT and inside is unquantized(dtype.name)):
            return inside
        if stated == "float32":
            return FLOAT
        if inside is FLOAT:
            raise InputError(
                f"{name!r} cannot be {stated}, because the activations are not calibrated. Make it float32, or use "
                "int8 activations."
            )
        return _in_type(inside, np.dtype(stated))

    def _converted(self, view: View, qparams: QParams, port: ir.Value) -> View:
        """Convert a port's type. TFLite converts uint8 only to and from int8 and float."""
        types = {view.tensor.dtype.name, qparams.format.dtype.name}
        if "uint8" in types and types & {"int16", "int32"}:
            unsigned = qparams if qparams.format.dtype == np.uint8 else view.tensor.qparams
            view = self._builder.requantized(view, _in_type(unsigned, np.dtype(np.int8)), port)
        return self._builder.requantized(view, qparams, port)


def _in_type(qparams: QParams, dtype: np.dtype[np.integer]) -> QParams:
    """The same range in another type. Between int8 and uint8, only the zero point shifts."""
    old, bits = qparams.format, 8 * dtype.itemsize
    form = replace(old, bits=bits, signed=dtype.kind == "i", narrow=False, symmetric=old.symmetric or bits > 8)
    if old.dtype.itemsize == dtype.itemsize:
        zero_point = int(qparams.zero_point) - old.middle + form.middle
        return QParams(form, qparams.scale, np.asarray(zero_point, dtype))
    return fit_qparams(form, *qparams.bounds())


def _undoing_normalization(port: ir.Value, pixels: QParams) -> QParams | None:
    gain, offset, value = np.ones((), np.float32), np.zeros((), np.float32), port
    while (node := sole_reader(value)) is not None and is_edge(node) and not has(node, Trait.CASTS):
        operand, value = constant(node.inputs[1]), node.outputs[0]
        assert operand is not None
        gain, offset = (gain * operand, offset * operand) if has(node, Trait.MULTIPLIES) else (gain, offset + operand)
    return None if value is port else _Pixels(pixels.format, pixels.scale, pixels.zero_point, gain, offset)

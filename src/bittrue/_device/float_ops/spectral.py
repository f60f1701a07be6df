"""Fourier transforms, in float."""

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, NoKernelError, as_view, required
from bittrue._device.float_ops.linear import along_axis
from bittrue._device.float_ops.movement import padded, taken
from bittrue._device.program.layout import View, permuted
from bittrue._graph.core.access import attribute, input_at, static_shape
from bittrue._support.arrays import Array


def _spectrum(floats: FloatBuilder, frames: View, bins: int) -> View:
    """The Fourier transform of the last axis, which becomes [bin, (real, imaginary)]."""
    *outer, length = frames.shape
    if length & (length - 1) or bins != length // 2 + 1:  # TFLite's kernel has only powers of two, and one side
        turns = np.exp(-2j * np.pi * np.outer(np.arange(bins), np.arange(length)) / length)
        matrix = np.stack([turns.real, turns.imag], axis=1).reshape(-1, length)
        return floats.reshaped(along_axis(floats, frames, len(outer), matrix), (*outer, bins, 2))
    rows = floats.plain(floats.reshaped(frames, (*outer, 1, length)))
    found = floats.emit("RFFT2D", [rows, floats.sizes([1, length])], (*outer, 1, bins), "complex64")
    parts = [floats.emit(kind, [found], found.shape, "float32") for kind in ("REAL", "IMAG")]
    columns = [floats.memory.shaped(part, (*outer, bins, 1)) for part in parts]
    return as_view(floats.emit("CONCATENATION", columns, (*outer, bins, 2), None, "Concatenation", axis=-1))


def _real_signal(floats: FloatBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    if len(x.shape) > 2 and x.shape[-1] != 1:
        raise NoKernelError(f"{node.op_type} of complex values")
    return floats.reshaped(x, x.shape[:-1]) if x.shape[-1] == 1 else x


def _short_time(floats: FloatBuilder, node: ir.Node) -> View:
    x, (batch, count, bins, _) = _real_signal(floats, node), static_shape(node.outputs[0])
    has_window = input_at(node, 2) is not None
    length = static_shape(node.inputs[2])[0] if has_window else required(node, 3).item()
    places: Array = np.arange(count)[:, None] * required(node, 1).item() + np.arange(length)
    frames = floats.reshaped(taken(floats, x, 1, places.ravel()), (batch, count, length))
    return _spectrum(floats, floats.mul(frames, floats.read(node, 2)) if has_window else frames, bins)


def _by_matrix(floats: FloatBuilder, node: ir.Node, axis: int) -> View:
    """Compute a transform that TFLite has no kernel for as a matrix product over the real and imaginary parts."""
    x, shape = floats.read(node), static_shape(node.outputs[0])
    count, parts = x.shape[axis], x.shape[-1]
    is_inverse, gives_real = attribute(node, "inverse"), shape[-1] == 1
    length = shape[axis] if gives_real else count if input_at(node, 1) is None else required(node, 1).item()
    units = np.kron(np.eye(count), [1, 1j][:parts])
    turns = (np.fft.irfft if gives_real else np.fft.ifft if is_inverse else np.fft.fft)(units, length, 0)[: shape[axis]]
    matrix = np.stack([turns.real, turns.imag][: shape[-1]], axis=1).reshape(-1, count * parts)
    axes = [*(other for other in range(len(shape) - 1) if other != axis), axis, len(shape) - 1]
    outer = permuted(shape, axes[:-2])
    lines = along_axis(floats, floats.reshaped(x.transposed(axes), (*outer, count * parts)), len(outer), matrix)
    return floats.reshaped(lines, permuted(shape, axes)).transposed(np.argsort(axes).tolist())


def _transform(floats: FloatBuilder, node: ir.Node) -> View:
    shape = static_shape(node.outputs[0])
    axis = (-2 if input_at(node, 2) is None else required(node, 2).item()) % len(shape)
    if attribute(node, "inverse") or static_shape(node.inputs[0])[-1] == 2:
        return _by_matrix(floats, node, axis)
    x = _real_signal(floats, node)
    length = x.shape[axis] if input_at(node, 1) is None else required(node, 1).item()
    sides = np.zeros((len(x.shape), 2), int)
    sides[axis, 1] = max(length - x.shape[axis], 0)
    x = taken(floats, x, axis, np.arange(length)) if length < x.shape[axis] else padded(floats, x, sides)
    axes = [*(other for other in range(len(x.shape)) if other != axis), axis]
    return _spectrum(floats, x.transposed(axes), shape[axis]).transposed([*np.argsort(axes).tolist(), len(axes)])


LOWERINGS: dict[str, FloatLowering] = {"STFT": _short_time, "DFT": _transform}

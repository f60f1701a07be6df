"""Unquantized tensors, such as floats and indices, and the Quantize and Dequantize operations."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bittrue._device.program.operation import Computation, Op, Tensor
from bittrue._numerics.formats import Format, QParams
from bittrue._support.arrays import Array


@dataclass(frozen=True)
class _NativeFormat(Format):
    native: np.dtype[Any] = field(kw_only=True)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.native

    @property
    def name(self) -> str:
        return self.native.name


class _Unquantized(QParams):
    def quantize(self, values: Array) -> Array:
        return values.astype(self.format.dtype, copy=False)

    def dequantize(self, codes: Array) -> Array:
        return codes


@cache
def unquantized(dtype: DTypeLike) -> QParams:
    """Identity quantization parameters, so that data movement operations work on unquantized tensors too."""
    return _Unquantized(_NativeFormat(32, native=np.dtype(dtype)), np.ones((), np.float32), np.zeros((), np.int32))


FLOAT = unquantized("float32")


def is_quantized(tensor: Tensor) -> bool:
    return not isinstance(tensor.qparams, _Unquantized)


@dataclass(frozen=True, eq=False)
class Quantize(Computation):
    computes = False

    def run(self, *inputs: Array) -> Array:
        return self.output.qparams.quantize(*inputs)


@dataclass(frozen=True, eq=False)
class Dequantize(Op):
    def run(self, *inputs: Array) -> Array:
        return self.inputs[0].qparams.dequantize(*inputs)

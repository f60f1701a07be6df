"""Read and assign the variables that a streaming model keeps between calls."""

from dataclasses import dataclass

import numpy as np

from bittrue._device.program.operation import Op
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class VariableAccess(Op):
    """The variable is the last input."""

    initial: Array | None  # its initial codes, unless they are the zero point

    @property
    def mask(self) -> Array | None:
        """An XOR mask for the stored codes.

        A reset fills a variable with its zero point, which then reads as `initial`.
        """
        return None if self.initial is None else self.initial ^ self.inputs[-1].qparams.zero_point

    def masked(self, codes: Array) -> Array:
        return codes if self.mask is None else np.asarray(codes ^ self.mask)


class ReadVariable(VariableAccess):
    def run(self, *inputs: Array) -> Array:
        return self.masked(inputs[0])


class AssignVariable(VariableAccess):
    def run(self, *inputs: Array) -> tuple[()]:
        codes, variable = inputs
        variable[...] = self.masked(codes)
        return ()

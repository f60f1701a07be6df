"""A recurrent layer as a loop over one step's operations."""

from dataclasses import dataclass

import numpy as np

from bittrue._device.program.operation import Op, Tensor
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class Recurrence(Op):
    """From the rows of all steps and the first state, to the hidden states of all steps and the last state."""

    kind: str
    body: tuple[Op, ...]
    row: Tensor  # the body's inputs
    state: tuple[Tensor, ...]
    updated: tuple[Tensor, ...]  # its outputs, the hidden state first
    backwards: bool

    computes = True

    @property
    def label(self) -> str:
        return self.kind

    @property
    def length(self) -> int:
        return self.inputs[0].size // self.row.size

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        rows, state, hidden = inputs[0].reshape(-1, *self.row.shape), inputs[1:], []
        for row in rows[::-1] if self.backwards else rows:
            values = {self.row: row, **dict(zip(self.state, state, strict=True))}
            for op in self.body:
                op.apply(values)
            state = tuple(values[tensor] for tensor in self.updated)
            hidden.append(state[0])
        return np.stack(hidden[::-1] if self.backwards else hidden), *state

"""Recognise the step of an LSTM, a GRU or a plain RNN. Each gate's role is guessed, and then checked by numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from bittrue._graph.canonical.loops.terms import FUNCTIONS, Source, Term
from bittrue._support.arrays import Array

_PROBES = 8
_TOLERANCE = 1e-4
_sigmoid = FUNCTIONS["Sigmoid"]


@dataclass(frozen=True)
class Cell:
    """Gates are in ONNX's order."""

    op_type: str
    row: Source
    states: tuple[Source, ...]  # the hidden state, and an LSTM's cell
    gates: Sequence[Term]
    recalled: Term | None = None  # what a GRU's last gate takes from the hidden state
    linear_before_reset: bool = False

    def parameters(self) -> list[Array]:
        """W, R and B."""
        later = [Term(gate.matrices, 0 * gate.bias) for gate in self.gates]
        later[-1] = self.recalled or later[-1]
        weights = np.hstack([gate.matrices[self.row] for gate in self.gates]).T
        recurrent = np.hstack([gate.matrices[self.states[0]] for gate in later]).T
        biases = np.hstack([gate.bias for gate in (*self.gates, *later)])
        return [np.ascontiguousarray(array[None], np.float32) for array in (weights, recurrent, biases)]

    def step(self, known: dict[Source, Array]) -> list[Array]:
        hidden, sums = known[self.states[0]], [gate.value(known) for gate in self.gates]
        if self.op_type == "LSTM":
            cell = _sigmoid(sums[2]) * known[self.states[1]] + _sigmoid(sums[0]) * np.tanh(sums[3])
            return [_sigmoid(sums[1]) * np.tanh(cell), cell]
        if self.recalled is None:
            return [np.tanh(sums[0])]
        kept, reset = _sigmoid(sums[0]), _sigmoid(sums[1])
        recalled = self.recalled.value({self.states[0]: hidden if self.linear_before_reset else reset * hidden})
        recalled = recalled * reset if self.linear_before_reset else recalled
        return [kept * hidden + (1 - kept) * np.tanh(sums[2] + recalled)]


def find_cell(
    sources: Sequence[Source], row: Source, widths: Mapping[Source, int], updates: Mapping[Source, Term]
) -> tuple[Cell, dict[Source, Array]] | None:
    """`updates` gives each state's next value. Also returns the inputs on which the cell was checked."""
    rng = np.random.default_rng(0)
    known = {source: rng.uniform(-1, 1, (_PROBES, width)) for source, width in widths.items()}
    for hidden in updates:
        for cell in _guesses(sources, row, hidden, widths[hidden], [one for one in updates if one is not hidden]):
            if all(widths[state] == widths[hidden] for state in cell.states):
                pairs = zip(cell.states, cell.step(known), strict=True)
                if all(agrees(updates[state], wanted, known) for state, wanted in pairs):
                    return cell, known
    return None


def agrees(term: Term, wanted: Array, known: dict[Source, Array]) -> bool:
    found = term.value(known)
    return found.shape == wanted.shape and bool(np.abs(found - wanted).max() < _TOLERANCE)


def _guesses(
    sources: Sequence[Source], row: Source, hidden: Source, units: int, others: list[Source]
) -> Iterator[Cell]:
    def gates(function: str) -> list[Term]:
        sums = [one.operands[0] for one in sources if one.function == function]
        sums = [one for one in sums if one.matrices.keys() == {row, hidden} and len(one.bias) % units == 0]
        return [one.part(slice(at, at + units)) for one in sums for at in range(0, len(one.bias), units)]

    opening, proposing = gates("Sigmoid"), gates("Tanh")
    if len(proposing) == 1 and not opening:
        yield Cell("RNN", row, (hidden,), proposing)
    if len(proposing) == 1 and len(opening) == 3:
        for order, cell in product(permutations(opening), others):
            yield Cell("LSTM", row, (hidden, cell), [*order, *proposing])
    for total in (one.operands[0] for one in sources if one.function == "Tanh" and len(opening) == 2):
        gated = [one for one in total.matrices if one.function == "Mul"]
        if len(gated) != 1 or total.matrices.keys() != {row, *gated} or len(total.bias) != units:
            continue
        own, matrix = Term({row: total.matrices[row]}, total.bias), total.matrices[gated[0]]
        forms = [(one, True) for one in gated[0].operands if one.matrices.keys() == {hidden}]
        forms += [(Term({hidden: matrix}, 0 * total.bias), False)]
        for (update, reset), (recalled, is_linear) in product(permutations(opening), forms):
            for kept in (update, -update) if recalled.matrices[hidden].shape == (units, units) else ():
                yield Cell("GRU", row, (hidden,), [kept, reset, own], recalled, is_linear)

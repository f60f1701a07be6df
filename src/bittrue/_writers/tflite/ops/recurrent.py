"""The fused LSTM as a TFLite operator."""

from dataclasses import replace

import numpy as np

from bittrue._device.ops.lstm import Lstm
from bittrue._device.program.operation import Op, Tensor
from bittrue._writers.tflite.writer import Entry, Writer, variant

_ABSENT = -1  # peepholes, projection and layer normalization


def _lstm(writer: Writer, op: Lstm) -> None:
    flat, (source, *state) = writer.flat, op.inputs
    for variable in state if op.restarts else ():  # the kernel itself goes on from the last call
        zeros = replace(variant(variable, "zeros"), codes=np.full(variable.shape, variable.zero_point))
        flat.add("MAXIMUM", [zeros, zeros], variable, versions=(2, 4))
    weights = [gate.weights[at] for at in (0, 1) for gate in op.gates]
    inputs: list[Tensor | int] = [source, *weights, *[_ABSENT] * 3, *(gate.bias for gate in op.gates)]
    flat.add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [*inputs, *[_ABSENT] * 2, *state, *[_ABSENT] * 4],
        op.output,
        "UnidirectionalSequenceLSTM",
        (1, 5),
        # LiteRT takes the hidden state's scale from the last of these, and the others only for layer normalization.
        intermediates=[variant(op.output, f"intermediate_{at}", (0,)) for at in range(5)],
        fusedActivationFunction=flat.schema.ActivationFunctionType.TANH,
        cellClip=op.cell_clip,
    )


WRITERS: dict[type[Op], Entry] = {Lstm: Entry(_lstm)}

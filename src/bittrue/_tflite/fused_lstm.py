"""The settings of TFLite's fused LSTM that ONNX's LSTM lacks. A node that has them is written as a fused one again."""

from typing import NamedTuple

import onnx_ir as ir

from bittrue._graph.core.annotations import Annotation

# ONNX's index for each of TFLite's gates: input, forget, cell and output. ONNX has input, output, forget and cell.
GATE_ORDER = (0, 2, 3, 1)


class FusedLstm(NamedTuple):
    cell_clip: float = 0  # 0 for none
    cell_scale: float | None = None  # of a pre-quantized model


_FUSED_LSTM = Annotation("fused_lstm", FusedLstm)


def set_fused_lstm(node: ir.Node, settings: FusedLstm) -> None:
    _FUSED_LSTM.set(node, settings)


def fused_lstm(node: ir.Node) -> FusedLstm | None:
    return _FUSED_LSTM.get(node)

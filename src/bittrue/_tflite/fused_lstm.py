"""What TFLite's fused LSTM has and ONNX's LSTM lacks. A node that came from one carries this, and stays fused."""

import json
from typing import NamedTuple

import onnx_ir as ir

_KEY = "bittrue.fused_lstm"


class FusedLstm(NamedTuple):
    cell_clip: float = 0  # 0 for none
    cell_scale: float | None = None  # of a model that came as integers


def set_fused_lstm(node: ir.Node, settings: FusedLstm) -> None:
    node.metadata_props[_KEY] = json.dumps(settings)


def fused_lstm(node: ir.Node) -> FusedLstm | None:
    return FusedLstm(*json.loads(node.metadata_props[_KEY])) if _KEY in node.metadata_props else None

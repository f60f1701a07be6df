"""Pass-through nodes: each wraps a TFLite operator that has no ONNX counterpart, as a TFLite model of one operator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute

PASSTHROUGH_DOMAIN = "tflite"


def passthrough_node(kind: str, inputs: Sequence[ir.Value], outputs: int, content: bytes, *, runs: bool) -> ir.Node:
    """`content` has the node's inputs and outputs as its own. `runs` says whether LiteRT has the kernel."""
    attributes: dict[str, Any] = {"model": ir.tensor(np.frombuffer(content, np.uint8)), "runs": int(runs)}
    return ir.node(kind, inputs, attributes, domain=PASSTHROUGH_DOMAIN, num_outputs=outputs)


def is_passthrough(node: ir.Node) -> bool:
    return node.domain == PASSTHROUGH_DOMAIN and "model" in node.attributes


def runs_on_litert(node: ir.Node) -> bool:
    return is_passthrough(node) and bool(attribute(node, "runs"))


def passthrough_model(node: ir.Node) -> bytes:
    return bytes(attribute(node, "model").tobytes())

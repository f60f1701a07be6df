"""Nearest-neighbour and bilinear resizing."""

from typing import Any

import numpy as np

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, finish, option, sizes

RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


def _resize(graph: GraphBuilder, op: Operator) -> None:
    source, result = (np.array(graph.shape(index)[1:3]) for index in (op.inputs[0], op.outputs[0]))
    sampling = (
        "align_corners"
        if option(op, "alignCorners")
        else "half_pixel"
        if option(op, "halfPixelCenters")
        else "asymmetric"
    )
    attributes: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": sampling}
    if op.kind == "RESIZE_NEAREST_NEIGHBOR":
        attributes |= {"mode": "nearest", "nearest_mode": "floor" if sampling == "asymmetric" else "round_prefer_ceil"}
    image = graph.value(op.inputs[0], first=True)
    if (result % source).any():
        finish(graph, op, "Resize", [image, None, None, sizes(graph, op, result)], True, axes=[2, 3], **attributes)
    else:
        scales = graph.constant(op.outputs[0], np.array([1, 1, *result // source], np.float32))
        finish(graph, op, "Resize", [image, None, scales], True, **attributes)


CONVERTERS: dict[str, Converter] = dict.fromkeys(RESIZES, _resize)

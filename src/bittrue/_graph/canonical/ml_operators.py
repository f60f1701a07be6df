"""Rewrite the linear operators of `ai.onnx.ml`, in which scikit-learn's pipelines are exported, as standard ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, rank_of
from bittrue._graph.core.editing import Editor, prune
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.shapes import infer_shapes
from bittrue._graph.core.traits import is_op

ML_DOMAIN = "ai.onnx.ml"
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def rewrite_ml_operators(model: ir.Model) -> None:
    """Those in a form that the rewrite lacks stay as they are."""
    if nodes := [node for node in all_nodes(model.graph) if node.domain == ML_DOMAIN and node.op_type in _REWRITES]:
        infer_shapes(model)
        editor = Editor(model)
        for node in nodes:
            if (source := node.inputs[0]) is not None:
                add = Inserter(editor, node)
                add.replace_by(*_REWRITES[node.op_type](add, node, source))
        prune(model.graph)


def class_labels(node: ir.Node) -> list[Any]:
    return [one for kind in ("strings", "ints", "int64s") for one in attribute(node, f"classlabels_{kind}", ())]


def _floats(add: Inserter, value: ir.Value) -> ir.Value:
    return value if value.dtype == ir.DataType.FLOAT else add("Cast", value, to=ir.DataType.FLOAT)


def _scaler(add: Inserter, node: ir.Node, source: ir.Value) -> list[ir.Value]:
    return [add("Mul", add("Sub", _floats(add, source), attribute(node, "offset", 0.0)), attribute(node, "scale", 1.0))]


def _scores(add: Inserter, node: ir.Node, source: ir.Value, count: int) -> ir.Value | None:
    if rank_of(source) not in (2, None) or attribute(node, "post_transform", "NONE") not in _TRANSFORMS:
        return None
    weights = np.reshape(attribute(node, "coefficients"), (count, -1))
    return add("Gemm", _floats(add, source), weights, attribute(node, "intercepts", np.zeros(count)), transB=1)


def _regressor(add: Inserter, node: ir.Node, source: ir.Value) -> list[ir.Value]:
    is_plain = attribute(node, "post_transform", "NONE") == "NONE"
    scores = _scores(add, node, source, attribute(node, "targets", 1)) if is_plain else None
    return [] if scores is None else [scores]


def _classifier(add: Inserter, node: ir.Node, source: ir.Value) -> list[ir.Value]:
    labels = class_labels(node)
    has_row_for_each = len(attribute(node, "intercepts", ())) == len(labels) > 1
    if not has_row_for_each or (scores := _scores(add, node, source, len(labels))) is None:
        return []
    label = add("ArgMax", scores, axis=1, keepdims=0)
    if isinstance(labels[0], str):
        label = add("LabelEncoder", label, keys_int64s=[*range(len(labels))], values_strings=labels)
        (label.producer() or node).domain = ML_DOMAIN
        if node.graph is not None:
            node.graph.opset_imports[ML_DOMAIN] = max(node.graph.opset_imports.get(ML_DOMAIN, 1), 2)
    elif labels != [*range(len(labels))]:
        label = add("Gather", labels, label)
    return [label, add(_TRANSFORMS[attribute(node, "post_transform", "NONE")], scores)]


def _normalizer(add: Inserter, node: ir.Node, source: ir.Value) -> list[ir.Value]:
    maker, norm = source.producer(), attribute(node, "norm", "MAX")
    while maker is not None and is_op(maker, "Identity") and maker.inputs[0] is not None:
        maker = maker.inputs[0].producer()
    if norm == "L1" and maker is not None and is_op(maker, "Softmax") and attribute(maker, "axis", -1) == -1:
        return [source]
    if norm == "L1" and is_op(maker, "Sigmoid"):
        return [add("Div", source, add("ReduceSum", source, [-1]))]
    return [] if norm == "MAX" else [add("LpNormalization", _floats(add, source), p=int(norm[1]))]


def _binarizer(add: Inserter, node: ir.Node, source: ir.Value) -> list[ir.Value]:
    above = add("Greater", _floats(add, source), attribute(node, "threshold", 0.0))
    return [add("CastLike", above, source)]


def _extractor(add: Inserter, node: ir.Node, source: ir.Value) -> list[ir.Value]:
    if (rank := rank_of(source)) is None or source.dtype == ir.DataType.STRING:
        return []
    places = add("Reshape", node.inputs[1], [-1]) if (fixed := constant(node.inputs[1])) is None else fixed.ravel()
    taken = add("Gather", source, places, axis=-1)
    return [taken if rank > 1 else add("Unsqueeze", taken, [0])]


_REWRITES: dict[str, Callable[[Inserter, ir.Node, ir.Value], list[ir.Value]]] = {
    "Scaler": _scaler,
    "LinearRegressor": _regressor,
    "LinearClassifier": _classifier,
    "Normalizer": _normalizer,
    "Binarizer": _binarizer,
    "ArrayFeatureExtractor": _extractor,
}

"""What a model from scikit-learn needs before it is quantized."""

from dataclasses import replace

import onnx_ir as ir

from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.canonical.ml_operators import ML_DOMAIN, class_labels
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.editing import prune
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.layers import all_layers
from bittrue._readers.source import SourceModel
from bittrue._support.errors import InputError

_WITHOUT_WEIGHTS = {"TreeEnsemble": "decision trees", "SVM": "a support vector machine"}  # by the start of the name


def refuse_trees(source: SourceModel) -> None:
    for node in (node for node in source.model.graph if node.domain == ML_DOMAIN):
        for start, kind in _WITHOUT_WEIGHTS.items():
            if node.op_type.startswith(start) and not all_layers(canonicalize(source.model)):
                raise InputError(
                    f"There is nothing to quantize: {source.name} is {kind}, with no layers of weights. Use it as it "
                    "is, or train a linear model or an MLP."
                )


def with_plain_outputs(source: SourceModel) -> tuple[SourceModel, list[str]]:
    """For a device: a label becomes its class's index, and a map of scores their row. Also returns the classes."""
    nodes = [node for node in source.model.graph if node.domain == ML_DOMAIN]
    if not (names := next(filter(None, [*map(class_labels, nodes), *map(_looked_up, nodes)]), None)):
        return source, []
    model = canonicalize(source.model)
    for port in [*model.graph.outputs]:
        inner = _before_tail(port)
        if inner is not port and not inner.is_graph_output():
            maker = inner.producer()
            is_label = inner.dtype == ir.DataType.INT64
            rows = (source.model.graph.inputs[0].shape or [None])[0]
            if is_label and maker is not None:
                maker.attributes.add(ir.AttrInt64("keepdims", 0))
            kind, shape = (ir.DataType.INT64, [rows]) if is_label else (ir.DataType.FLOAT, [rows, len(names)])
            name, port.name = name_of(port), f"{port.name}_replaced"
            model.graph.outputs[model.graph.outputs.index(port)] = inner
            inner.name, inner.type, inner.shape = name, ir.TensorType(kind), ir.Shape(shape)
    prune(model.graph)
    return replace(source, model=model, converted=True), [*map(str, names)]


def _looked_up(node: ir.Node) -> list[object]:
    table = constant(node.inputs[0]) if node.op_type == "ArrayFeatureExtractor" else None
    return [] if table is None else [one.decode() if isinstance(one, bytes) else one for one in table.ravel().tolist()]


def _before_tail(value: ir.Value) -> ir.Value:
    """The scores before a ZipMap, or the ArgMax that a label comes from."""
    if (maker := value.producer()) is None:
        return value
    is_float = value.dtype == ir.DataType.FLOAT and isinstance(value.type, ir.TensorType)
    moves = has(maker, Trait.RESHAPES | Trait.CASTS | Trait.LOOKS_UP) or maker.op_type in _TAIL
    sources = [one for one in maker.inputs if one is not None and not one.is_initializer()]
    return _before_tail(sources[0]) if moves and sources and not is_float else value


_TAIL = ("Identity", "ZipMap", "LabelEncoder", "ArrayFeatureExtractor")

"""Choose the tensors on which quantization error is measured."""

from collections.abc import Collection

import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, name_of, reads, values_by_name
from bittrue._graph.core.traits import Kind, Trait, has, kind_of


def smooth_outputs(model: ir.Model, ignored: Collection[str] = ()) -> list[str]:
    """The model's outputs, with each discrete one replaced by the continuous tensors that it is computed from.

    A class index or a list of boxes either jumps or does not move under noise, so its error says little.
    """
    computed: set[ir.Value] = set()  # from the weights
    jumpy: set[ir.Value] = set()
    for node in model.graph:
        sources = reads(node)
        if kind_of(node) in (Kind.LINEAR, Kind.RECURRENT, Kind.CONTROL):
            computed.update(node.outputs)
        elif kind_of(node) is not Kind.SHAPE and not computed.isdisjoint(sources):
            computed.update(node.outputs)
            if _decides(node) or not jumpy.isdisjoint(sources):
                jumpy.update(node.outputs)
    found: dict[ir.Value, None] = {}
    ignored = {*ignored, *cache_outputs(model)}
    waiting = [value for value in reversed(model.graph.outputs) if value.name not in ignored]
    while waiting:
        value = waiting.pop()
        if value in computed and value not in found:
            found[value] = None
            producer = value.producer()
            waiting += reads(producer) if producer is not None and value in jumpy else []
    return [name_of(value) for value in found if value not in jumpy]


def cache_outputs(model: ir.Model) -> list[str]:
    """The outputs of a decoder's key-value cache. Their error matters only where it shows in the other outputs."""
    names = [*map(name_of, model.graph.outputs)]
    caches = [name for name in names if name.lower().startswith("present")]
    return caches if len(caches) < len(names) else []


def _decides(node: ir.Node) -> bool:
    if has(node, Trait.CASTS):
        return not ir.DataType(attribute(node, "to")).is_floating_point()
    return kind_of(node) is Kind.DECISION or node.domain == "ai.onnx.ml"


def before_softmax(model: ir.Model, names: Collection[str]) -> list[str]:
    """These tensors, with logits in place of probabilities, whose error is dominated by a few uncertain samples."""
    values, found = values_by_name(model), []
    for name in names:
        node = values[name].producer()
        while node is not None and kind_of(node) is Kind.MOVE and node.inputs[0] is not None:
            node = node.inputs[0].producer()
        logits = node.inputs[0] if node is not None and has(node, Trait.TAKES_LOGITS) else None
        found.append(name if logits is None else name_of(logits))
    return list(dict.fromkeys(found))


def with_outputs(model: ir.Model, names: Collection[str]) -> ir.Model | None:
    """A copy with these tensors as extra outputs. None unless all are in the main graph and have a known type."""
    model = model.clone()
    values = values_by_name(model)
    added = [values[name] for name in dict.fromkeys(names) if values[name] not in model.graph.outputs]
    if any(value.graph is not model.graph or value.type is None or value.producer() is None for value in added):
        return None
    model.graph.outputs.extend(added)
    return model


def picked_row_counts(model: ir.Model) -> set[int]:
    """The sizes of the TopK operators that later layers read, as a DETR's decoder reads its best queries."""
    counts: dict[ir.Value, frozenset[int]] = {}
    found = set[int]()
    for node in model.graph:
        own = frozenset[int]().union(*(counts.get(value, ()) for value in reads(node)))
        if has(node, Trait.PICKS) and len(node.outputs) == 2 and (size := constant(node.inputs[1])) is not None:
            own |= {int(size.item())}
        if kind_of(node) is Kind.LINEAR:
            found |= own
        counts |= dict.fromkeys(node.outputs if own and kind_of(node) is not Kind.SHAPE else (), own)
    return found

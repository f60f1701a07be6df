"""Rewrite a TFLite file before it is converted: merge its signatures into one graph, and cut it at named tensors."""

from collections.abc import Sequence
from typing import Any

from bittrue._graph.core.editing import Names
from bittrue._readers.tflite.builder import text
from bittrue._support.errors import InputError, suggest
from bittrue._support.extras import tflite_schema
from bittrue._tflite.extras import Extras
from bittrue._tflite.objects import Copier, empty_model, frozen, indices


def merge_signatures(flat: Any, extras: Extras) -> Any:
    """Merge the signatures' subgraphs, so that a shared backbone is quantized once.

    Inputs of one shape are merged if they have the same name or first reach the same weights, and so are the operators
    that then compute the same. `extras` records how to split the graph again.
    """
    merged, names, same = empty_model(), Names(), dict[object, Any]()
    merged.description, into = flat.description, merged.subgraphs[0]

    def renamed(index: int) -> int:
        into.tensors[index].name = names.fresh(text(into.tensors[index].name) or f"tensor_{index}").encode()
        return index

    for signature in flat.signatureDefs:
        graph = flat.subgraphs[signature.subgraphIndex]
        copier = Copier(flat, graph, merged, into, {})
        for index, tensor in enumerate(graph.tensors):
            if content := _content(flat, tensor):
                constant = content, frozen([tensor.shape, tensor.type, tensor.quantization])
                copier.tensors[index] = same[constant] = same[constant] if constant in same else copier.tensor(index)
        for port in signature.inputs or ():
            tensor = graph.tensors[index := port.tensorIndex]
            marks = filter(None, [port.name, _first_weights(flat, graph, index)])
            keys = [("input", mark, frozen([tensor.shape, tensor.type, tensor.quantization])) for mark in marks]
            free = [same[key] for key in keys if key in same and same[key] not in copier.tensors.values()]
            copier.tensors[index] = free[0] if free else copier.tensor(index)
            same.update({key: copier.tensors[index] for key in keys if key not in same})
        for operator in graph.operators or ():
            inputs = tuple(map(copier.tensor, indices(operator.inputs)))
            described = {name: one for name, one in vars(operator).items() if name not in ("inputs", "outputs")}
            results = [graph.tensors[index].quantization for index in indices(operator.outputs)]
            if (computation := (inputs, frozen([described, results]))) in same:
                copier.tensors.update(zip(indices(operator.outputs), same[computation], strict=True))
            else:
                copier.operator(operator)
                same[computation] = into.operators[-1].outputs
        sides = []
        for ours, theirs in ((into.inputs, graph.inputs), (into.outputs, graph.outputs)):
            places = [copier.tensor(index) for index in indices(theirs)]
            ours += [renamed(place) for place in dict.fromkeys(places) if place not in ours]
            sides.append(
                [
                    (text(into.tensors[copier.tensor(one)].name), text(graph.tensors[one].name))
                    for one in indices(theirs)
                ]
            )
        extras.subgraphs[key := text(signature.signatureKey)] = (text(graph.name), sides[0], sides[1])
        extras.signatures[key] = [
            {text(port.name): text(into.tensors[copier.tensor(port.tensorIndex)].name) for port in ports or ()}
            for ports in (signature.inputs, signature.outputs)
        ]
    return merged


def _content(flat: Any, tensor: Any) -> bytes:
    data = flat.buffers[tensor.buffer].data
    return b"" if data is None else bytes(data)


def _first_weights(flat: Any, graph: Any, index: int) -> bytes:
    """The weights of the first layer that a tensor reaches."""
    reached = {index}
    for operator in graph.operators or ():
        if reached.intersection(inputs := [one for one in indices(operator.inputs) if one >= 0]):
            reached.update(indices(operator.outputs))
            for tensor in (graph.tensors[one] for one in inputs):
                is_matrix = sum(size > 1 for size in indices(tensor.shape)) > 1
                if (
                    is_matrix
                    and tensor.type != tflite_schema().TensorType.INT32
                    and (content := _content(flat, tensor))
                ):
                    return content
    return b""


def cut_tflite(flat: Any, starts: Sequence[str], stops: Sequence[str]) -> None:
    """Cut as `cut_model` does, by the file's own tensor names.

    A name with semicolons also matches by its first part.
    """
    graph = flat.subgraphs[0]
    computed = [*indices(graph.inputs), *(index for op in graph.operators for index in indices(op.outputs))]
    known = {text(graph.tensors[index].name).split(";")[0] or f"tensor_{index}": index for index in computed}
    known |= {text(graph.tensors[index].name): index for index in computed}
    for name in (name for name in (*starts, *stops) if name not in known):
        raise InputError(f"The model has no tensor {name!r} to cut at. {suggest(name, known)}")
    first, last = ([known[name] for name in dict.fromkeys(names)] for names in (starts, stops))
    behind = set(last)
    for operator in graph.operators:
        behind.update(indices(operator.outputs) if behind.intersection(indices(operator.inputs)) else ())
    graph.outputs = [*last, *(index for index in indices(graph.outputs) if index not in behind)]
    needed, kept = set(graph.outputs), list[Any]()
    for operator in reversed(graph.operators):
        if not indices(operator.outputs) or needed.difference(first).intersection(indices(operator.outputs)):
            kept.append(operator)
            needed.update(indices(operator.inputs))
    for name in starts:
        if known[name] not in needed or known[name] in graph.outputs:
            raise InputError(f"No output of the cut model depends on {name!r}. Start earlier, or stop later.")
    graph.operators, flat.signatureDefs = kept[::-1], []
    graph.inputs = list(dict.fromkeys(index for index in (*indices(graph.inputs), *first) if index in needed))

"""Export a module, and note which of its calls made which nodes of the graph."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import traceback

from bittrue._graph.core.access import name_of
from bittrue._readers.pytorch.module import call_arguments, read_module
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Tensors
from bittrue.torch._calls.scopes import CallRouter, Function, Key, Scope
from bittrue.torch._calls.trace import Trace, TracedCall, tensors_in
from bittrue.torch._prepared import copy_of, route

_ANNOTATION = "bittrue_call"


def trace_module(module: nn.Module, feeds: Tensors) -> tuple[SourceModel, Trace]:
    tracer = _Tracer(list(feeds))
    source, annotations = read_module(route(copy_of(module).float(), tracer), [feeds])
    numbers = {node: annotations.get(name_of(node), {}).get(_ANNOTATION) for node in source.model.graph}
    for node, number in numbers.items():
        if number is None:
            continue
        call, result = tracer.calls[number], node.outputs[0]
        call.nodes.append(name_of(node))
        leaves_call = result.is_graph_output() or any(numbers.get(reader) != number for reader in result.consumers())
        if call.gives_one_tensor and leaves_call:
            call.result = name_of(result)
    return source, Trace(tracer.calls, tracer.scopes)


class _Tracer(CallRouter):
    """Numbers the calls, and annotates the nodes that they make. Only the last run is kept: the exporter's."""

    def __init__(self, inputs: list[str]) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []
        self._inputs, self._depth = inputs, 0
        self._producers: dict[int, tuple[Tensor, int | str]] = {}  # holding a tensor keeps its id from being reused

    def scope_of(self, module: nn.Module, path: str, parent: Scope | None, key: Key | None) -> Scope:
        scope = Scope(path)
        if parent is None or key is None:
            self.scopes, self.calls = {}, []
        else:
            parent.children[key] = scope
        self.scopes.setdefault(path, []).append(scope)
        return scope

    def watches(self, scope: Scope, name: str) -> bool:
        return True

    def run(self, module: nn.Module, forward: Function, arguments: Sequence[Any], keywords: Any) -> Any:
        if self._depth == 0:
            positional, _ = call_arguments(module, dict(zip(self._inputs, self._inputs, strict=True)))  # type: ignore[arg-type]
            named = dict(zip(positional, arguments, strict=False)) | keywords
            self._producers = {id(tensor): (tensor, name) for name, tensor in named.items()}
        self._depth += 1
        try:
            return forward(*arguments, **keywords)
        finally:
            self._depth -= 1

    def call(self, scope: Scope, key: Key, function: Function, arguments: Sequence[Any], keywords: Any) -> Any:
        number = len(self.calls)
        sources = [self._producers.get(id(tensor), (None, None))[1] for tensor in tensors_in((arguments, keywords))]
        if all(source is None for source in sources):
            return function(*arguments, **keywords)
        self.calls.append(call := TracedCall(key[0], scope.path, sources, gives_one_tensor=False))
        with traceback.preserve_node_meta(), traceback.annotate({_ANNOTATION: number}):
            result = function(*arguments, **keywords)
        call.gives_one_tensor = isinstance(result, Tensor)
        if results := tensors_in(result):
            scope.calls[key] = number
            scope.functions.add(key[0])
            self._producers.update({id(tensor): (tensor, number) for tensor in results})
        return result

"""Identify each call that the user's `forward` makes, so that quantizers can be applied around it.

A call is known by the module calls that lead to it, its function, its line, and how often that line has called it.
So a branch that only training takes does not shift the calls after it.
"""

import inspect
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function

Function = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)
Line = tuple[str, int] | None  # a function, and a line counted from its start; None within PyTorch's own modules
Key = tuple[str, Line, int]

# Of PyTorch and of `bittrue.torch`. Any other frame on the stack is the user's code.
_LIBRARY_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_HOLDS_LAYERS = ("multi_head_attention_forward",)  # functions whose inner calls count as the module's own
_REDIRECTION = "_bittrue_quantized"


@dataclass(eq=False)
class Scope:
    """One call of a module, as it was traced."""

    path: str
    children: dict[Key, "Scope"] = field(default_factory=dict)
    calls: dict[Key, int] = field(default_factory=dict)  # each function call's number in the trace
    functions: set[str] = field(default_factory=set)


class CallRouter:
    """Receives every module call and function call. This base class just runs them."""

    def __init__(self) -> None:
        self.scopes: dict[str, list[Scope]] = {}  # by the module's path

    def scope_of(self, module: nn.Module, path: str, parent: Scope | None, key: Key | None) -> Scope:
        """The traced scope for a module call. Checkpointing or another method may call it from an untraced place."""
        if parent is not None and key in parent.children:
            return parent.children[key]
        traced = self.scopes.get(path, [])
        if not traced or (parent is not None and len(traced) > 1):
            return Scope(path)
        # A pooling or an activation that an auxiliary head borrows gets another tensor than the one that was planned.
        borrowed = parent is not None and traced[0] in parent.children.values() and not [*module.parameters()]
        return Scope(path) if borrowed else traced[0]

    def watches(self, scope: Scope, name: str) -> bool:
        return name in scope.functions

    def call(self, scope: Scope, key: Key, function: Function, arguments: Sequence[Any], keywords: Any) -> Any:
        return function(*arguments, **keywords)

    def run(self, module: nn.Module, forward: Function, arguments: Sequence[Any], keywords: Any) -> Any:
        return forward(*arguments, **keywords)


@dataclass
class _Frame:
    router: CallRouter
    scope: Scope
    counts: Counter[tuple[str, Line]] = field(default_factory=Counter)
    line: Line = None  # of calls that no line of the user's makes

    def next_key(self, name: str) -> Key:
        line = _calling_line() or self.line
        _resume_in_recomputation(self, line)
        self.counts[name, line] += 1
        return name, line, self.counts[name, line]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []


_running = _ThreadState()


class _Interceptor(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        frame, name, keywords = _running.frames[-1], getattr(function, "__name__", ""), keywords or {}
        if name == "__get__":
            return function(*arguments, **keywords)
        arguments = tuple(map(latest_version, arguments))
        if name in _HOLDS_LAYERS:
            with self:
                return redispatch_function(function, types, arguments, keywords)  # type: ignore[no-untyped-call]
        if not frame.router.watches(frame.scope, name):
            return function(*arguments, **keywords)
        return frame.router.call(frame.scope, frame.next_key(name), function, arguments, keywords)


def redirect_to(changed: Tensor, quantized: Tensor) -> None:
    """After an in-place call such as `x.relu_()`, give later calls the quantized tensor in place of `x`.

    Autograd forbids overwriting `x` itself.
    """
    setattr(changed, _REDIRECTION, quantized)


def latest_version(value: Any) -> Any:
    """The value, with each tensor replaced by the one that it was redirected to."""
    if type(value) in (list, tuple) and any(hasattr(item, _REDIRECTION) for item in value):
        return type(value)(map(latest_version, value))
    while isinstance(value, Tensor) and hasattr(value, _REDIRECTION):
        value = getattr(value, _REDIRECTION)
    return value


def run_module(
    router: CallRouter, module: nn.Module, path: str, forward: Function, arguments: Sequence[Any], keywords: Any
) -> Any:
    """Run a module's `forward` in its scope, with function calls intercepted."""
    caller = _running.frames[-1] if _running.frames and _running.frames[-1].router is router else None
    parent, key = (None, None) if caller is None else (caller.scope, caller.next_key(path))
    scope = router.scope_of(module, path, parent, key)
    return latest_version(_within(_Frame(router, scope), router.run, module, forward, arguments, keywords))


def never_compiled(function: _Function) -> _Function:
    """Calls are told apart by Python's stack, which compiled code lacks. So `torch.compile` runs this as it is."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class ScopedForward:
    """Replaces the `forward` of each submodule of a prepared module. Unlike a closure, it can be pickled."""

    def __init__(self, module: nn.Module, path: str, router: CallRouter) -> None:
        self.module, self.path, self.router, self.replaced = module, path, router, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Function:
        return self.replaced or type(self.module).forward.__get__(self.module)  # type: ignore[no-any-return]

    @never_compiled
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return run_module(self.router, self.module, self.path, self.__wrapped__, arguments, keywords)


def is_recomputing() -> bool:
    """Whether gradient checkpointing is repeating a call, which then must not update any state."""
    return torch._C._current_graph_task_id() != -1


def _within(frame: _Frame, function: Function, *arguments: Any) -> Any:
    with nullcontext() if _running.frames else _Interceptor():
        _running.frames.append(frame)
        try:
            return function(*arguments)
        finally:
            _running.frames.pop()


def _calling_line() -> Line:
    """The line of the user's code that makes this call, or None if one of PyTorch's own modules makes it."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        if frame.f_code is _within.__code__:
            return None
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_name, frame.f_lineno - frame.f_code.co_firstlineno)


def _resume_in_recomputation(frame: _Frame, line: Line) -> None:
    """Make gradient checkpointing restore this frame when it reruns a function outside of its module."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or not inspect.isfunction(pack := hooks[0]) or hasattr(pack, "resumes"):
        return
    pack.resumes = True  # type: ignore[attr-defined]
    checkpoint: Any = inspect.getclosurevars(pack).nonlocals.get("frame")
    if hasattr(checkpoint, "recompute_fn"):
        start = replace(frame, counts=frame.counts.copy(), line=line)
        checkpoint.recompute_fn = partial(_resumed, start, checkpoint.recompute_fn)


def _resumed(start: _Frame, recompute: Function, *arguments: Any) -> Any:
    return _within(replace(start, counts=start.counts.copy()), recompute, *arguments)

"""Hash a metric function's code, so that a history notices when it has changed."""

import functools
import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

_PLAIN = (bool, int, float, complex, str, bytes, type(None))


def code_digest(function: Any) -> str:
    """Hash the bytecode, names, constants and defaults, also of the functions in its file that it calls."""
    return hashlib.sha256(repr(list(_parts(function, set()))).encode()).hexdigest()[:16]


def _parts(function: Any, seen: set[int]) -> Iterator[object]:
    if isinstance(function, functools.partial):
        yield _plain((function.args, tuple(sorted(function.keywords.items()))))
        yield from _parts(function.func, seen)
        return
    function = getattr(function, "__func__", function)
    function = function if inspect.isfunction(function) else type(function).__call__
    if not inspect.isfunction(function) or id(function) in seen:
        return
    seen.add(id(function))
    yield _plain((function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items()))))
    codes = list(_nested(function.__code__))
    yield from ((code.co_code, code.co_names, _plain(code.co_consts)) for code in codes)
    used = [*inspect.getclosurevars(function).nonlocals.values()]
    used += [function.__globals__.get(name) for code in codes for name in code.co_names]
    for other in filter(inspect.isfunction, used):
        if other.__globals__ is function.__globals__ or other is getattr(function, "__wrapped__", None):
            yield from _parts(other, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _plain(value: Any) -> object:
    """A form without memory addresses or set order, which differ from one process to the next."""
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value if isinstance(value, _PLAIN) else getattr(value, "__name__", type(value).__name__)

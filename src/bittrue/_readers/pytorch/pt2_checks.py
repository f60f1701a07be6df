"""Check the JSON of an exported program, parts of which PyTorch would evaluate as Python.

Its loader gives shapes to `sympy.sympify`, imports modules that a tree structure names, and pastes names into the
source of a `forward` method. Every text must be a plain word here, unless its field is known to hold something else.
"""

import ast
import dataclasses
import json
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._export.serde import schema
from torch._export.serde.union import _Union
from torch.utils import _pytree
from torch.utils._sympy import functions


class UnsafeContentError(Exception):
    """A part of the file could run code. The message names that part."""


_LIBRARIES = ("aten", "prims", "onnx", "onnx_symbolic", "quantized_decomposed", "torchvision")
_FILE_OPERATORS = ("aten.from_file", "aten.save")
_FUNCTIONS = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|[lg][te]|and_|or_|not_|[lr]shift)"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_[a-z]+"
    r"|torch\._functorch\.predispatch\.(_[a-z_]+_(dim|nesting|dual|level|grad)|lazy_load_decompositions)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan|flex_attention|out_dtype"
    r"|invoke_subgraph|hints_wrapper|wrap_with_autocast|wrap_with_set_grad_enabled)"
)
_SHAPE_FUNCTIONS = {
    *("Symbol", "Integer", "Rational", "Float", "Add", "Mul", "Pow", "Abs", "floor", "ceiling", "And", "Or", "Not"),
    *("Eq", "Ne", "Equality", "Unequality", "LessThan", "GreaterThan", "StrictLessThan", "StrictGreaterThan"),
    *("Piecewise", "ExprCondPair"),
    *(name for name, one in vars(functions).items() if isinstance(one, type) and one.__module__ == functions.__name__),
}


def check_program(program: schema.ExportedProgram) -> None:
    """Refuse unsafe text.

    Also removes the guards, which are Python source, and metadata that the export does not read.
    """
    program.guards_code = []
    _check(program, "")


def _check(value: Any, field: str) -> None:
    if isinstance(value, schema.Node | schema.GraphModule):
        value.metadata = {key: value.metadata[key] for key in ("nn_module_stack", "torch_fn") if key in value.metadata}
    if isinstance(value, _Union):
        _check(value.value, str(value.type))
    elif dataclasses.is_dataclass(value):
        for part in dataclasses.fields(value):
            _check(getattr(value, part.name), part.name)
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check(item, field)
    elif isinstance(value, str) and field not in _FREE_TEXT:
        what, is_safe = _RULES.get(field, ("name", _is_word))
        if not is_safe(value):
            raise UnsafeContentError(f"the {what} {value[:80]!r}")


def _is_word(text: str) -> bool:
    return re.fullmatch(r"\w*", text) is not None


def _is_attribute_path(text: str) -> bool:
    """A module may be named "my layer", which PyTorch puts between quotes without escaping it."""
    return text.isprintable() and re.search(r"""["'\\]|(^|\.)__\w+__(\.|$)""", text) is None


def _is_operator(name: str) -> bool:
    if (found := re.fullmatch(r"torch\.ops\.((\w+)\.\w+)\.\w+", name)) is None:
        return _FUNCTIONS.fullmatch(name) is not None
    if found[2] not in _LIBRARIES or found[1] in _FILE_OPERATORS:
        return False
    return isinstance(operator.attrgetter(name.removeprefix("torch."))(torch), torch._ops.OpOverload)


def _is_arithmetic(text: str) -> bool:
    def is_plain(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="Symbol" | "Float"), args=[ast.Constant(value=str(word))]):
                return re.fullmatch(r"[\w.+-]+", word) is not None and all(map(is_plain, node.keywords))
            case ast.Call(func=ast.Name(id=name)):
                return name in _SHAPE_FUNCTIONS and all(map(is_plain, [*node.args, *node.keywords]))
            case ast.Name(id=name):
                return re.fullmatch(r"[a-z]+[0-9]+|true|false|oo|int_oo", name) is not None
            case ast.Constant(value=value):
                return isinstance(value, int | float)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.keyword():
                return all(map(is_plain, ast.iter_child_nodes(node)))
        return isinstance(node, ast.operator | ast.unaryop | ast.cmpop)

    return text.isascii() and text.isprintable() and is_plain(ast.parse(text, mode="eval").body)


def _imports_nothing(text: str) -> bool:
    """An enum among a dict's keys, and a defaultdict's factory, are loaded by importing their modules."""

    def is_plain(item: Any) -> bool:
        if isinstance(item, list):
            return all(map(is_plain, item))
        if not isinstance(item, dict):
            return True
        factory = item.get("default_factory_module", "builtins"), item.get("default_factory_name", "list")
        if "__enum__" in item or factory not in [("builtins", name) for name in ("list", "dict", "int", "float")]:
            return False
        context = item.get("context")  # JSON inside JSON, or the name of a named tuple
        if isinstance(context, str) and "{" in context and not is_plain(json.loads(context)):
            return False
        return all(map(is_plain, item.values()))

    return is_plain(json.loads(text))


def _is_call_structure(text: str) -> bool:
    """The names of its keyword arguments become source too."""
    if not _imports_nothing(text):
        return False
    keywords = [name for part in _pytree.treespec_loads(text).children()[1:2] for name in part.context or ()]
    return all(isinstance(name, str) and _is_word(name) for name in keywords)


_FREE_TEXT = ("as_string", "as_strings", "metadata", "torch_version")  # only ever printed with `repr`
_RULES: dict[str, tuple[str, Callable[[str], bool]]] = {
    **dict.fromkeys(("target", "as_operator"), ("operator", _is_operator)),
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "fqn"), ("name", _is_attribute_path)),
    "expr_str": ("shape", _is_arithmetic),
    "in_spec": ("input structure", _is_call_structure),
    "out_spec": ("output structure", _imports_nothing),
}

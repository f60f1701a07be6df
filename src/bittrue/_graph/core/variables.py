"""Variables: state that a model file keeps between calls, hidden from its caller.

In the graph each variable is an input `variable/NAME` and an output `variable/NAME/next`, so it is calibrated like any
state that is fed back. A file format that has variables hides both again.
"""

import base64
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import name_of, static_shape
from bittrue._support.arrays import Array

_PREFIX, _SUFFIX = "variable/", "/next"
# Metadata rather than an annotation, because a written ONNX file must keep it for `bittrue run`.
_INITIAL_KEY = "bittrue.initial"

# A key among a runner's feeds: keep the variables from the last call instead of resetting them.
CONTINUES = "variable:continues"


def variable_ports(name: str) -> tuple[str, str]:
    """The names of a variable's graph input and output."""
    return _PREFIX + name, _PREFIX + name + _SUFFIX


def variable_name(port: str) -> str:
    """The variable's own name, from the name of its graph input."""
    return port.removeprefix(_PREFIX)


def variable_state_map(outputs: Iterable[str]) -> dict[str, str]:
    """The input that each variable's output feeds."""
    return {name: name.removesuffix(_SUFFIX) for name in outputs if is_variable_output(name)}


def is_variable(name: str) -> bool:
    return name.startswith(_PREFIX)


def is_variable_output(name: str) -> bool:
    return is_variable(name) and name.endswith(_SUFFIX)


def variable_names(model: ir.Model) -> set[str]:
    """The names of all graph inputs and outputs that stand for variables."""
    return {name for link in variable_state_map(map(name_of, model.graph.outputs)).items() for name in link}


def set_initial_value(port: ir.Value, array: Array) -> None:
    port.metadata_props[_INITIAL_KEY] = base64.b64encode(array.astype("<f4").tobytes()).decode()


def initial_value(port: ir.Value) -> Array | None:
    """The value that a variable's input starts from, or None for zeros."""
    if _INITIAL_KEY not in port.metadata_props:
        return None
    return np.frombuffer(base64.b64decode(port.metadata_props[_INITIAL_KEY]), "<f4").reshape(static_shape(port))

"""Describe the public surface as JSON: `python tests/helpers/surface.py FILE` pins that of the code at hand."""

import contextlib
import dataclasses
import inspect
import io
import json
import sys
import tempfile
from typing import get_args, get_type_hints
from unittest import mock

import numpy as np
import onnx
import typer
from support import normal, small_cnn

import bittrue
import bittrue.torch
from bittrue._cli import main as entry

_PROTOCOL = ("__getitem__", "__len__", "__iter__", "__enter__", "__exit__", "__str__")
_MADE_BY_USERS = ("Pact", "Site")
_LABELLED = "model.onnx --data data.npz"
_COMMANDS = {
    "quantize": f"quantize {_LABELLED} --divisor 2 --skip head --save run.bittrue -o q.onnx",
    "quantize to C": f"quantize {_LABELLED} --effort fast --save c.bittrue -o net.c",
    "tune": f"tune {_LABELLED} --eval data.npz --effort fast --metric agreement --max-drop 50% -o t.onnx",
    "compare": "compare model.onnx q.onnx --data data.npz --divisor 2",
    "stats": f"stats {_LABELLED} --detailed",
    "show": "show run.bittrue",
    "show a program": "show c.bittrue",
    "export": "export run.bittrue -o again.onnx",
    "run": f"run {_LABELLED} -o outputs.npz",
    "targets": "targets",
    "demo": "demo",
    "an error": "show missing.bittrue",
}
# Their keys are names from the model or the runtime.
_BY_NAME = ("outputs", "arrays", "integer", "float", "left_in_float", "left_out")


def _parameters(function):
    found, hints = {}, function.__annotations__
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind is one.VAR_KEYWORD and get_args(hints.get(one.name)):
            found |= {name: ["keyword", "None"] for name in get_type_hints(get_args(hints[one.name])[0])}
        else:
            default = "required" if one.default is one.empty else repr(one.default)
            found[one.name] = ["keyword" if one.kind is one.KEYWORD_ONLY else place, default]
    return found


def functions():
    """Each parameter's place and default, by the dotted name of its function. Other members have none."""
    found = {}
    for module in (bittrue, bittrue.torch):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(thing):
                found[path] = _parameters(thing) if callable(thing) else {}
                continue
            found[path] = _parameters(thing.__init__) if name in _MADE_BY_USERS else {}
            for member, value in vars(thing).items():
                if not member.startswith("_") or member in _PROTOCOL:
                    found[f"{path}.{member}"] = _parameters(value) if inspect.isfunction(value) else {}
            for field in dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ():
                found[f"{path}.{field.name}"] = {}
    return found


def flags():
    """How each flag and argument is given, by command."""
    root, found = typer.main.get_command(entry.app), {}
    for name, command in {"": root, **root.commands}.items():
        found[name], arguments = {}, 0
        for one in command.params:
            need = "required" if one.required else "optional"
            if one.param_type_name == "argument":
                found[name][f"argument {(arguments := arguments + 1)}"] = ["value", need]
            else:
                kind = "switch" if one.is_flag else "values" if one.multiple else "value"
                found[name] |= {flag: [kind, need] for flag in one.opts}
    return found


def _key_types(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _key_types(inner, f"{path}.{'*' if path.rpartition('.')[2] in _BY_NAME else key}")
    for inner in value if isinstance(value, list) else ():
        yield from _key_types(inner, f"{path}[]")
    kind = "number" if type(value) in (int, float) else type(value).__name__
    yield f"{path}: {kind}" if value is not None else path


def json_keys():
    """The exit status of each command, and the keys and types that it prints."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), mock.patch("signal.signal"):
        onnx.save(small_cnn(), "model.onnx")
        np.savez("data.npz", x=normal(48, 3, 8, 8), y=np.arange(48) % 5)
        for title, line in _COMMANDS.items():
            printed = io.StringIO()
            with mock.patch("sys.argv", ["bittrue", *line.split(), "--json"]), contextlib.redirect_stdout(printed):
                try:
                    entry.main()
                except SystemExit as stop:
                    status = stop.code
            keys = set(_key_types(json.loads(printed.getvalue())))
            keys |= {key.partition(":")[0] for key in keys}
            found[title] = {"status": status, "keys": sorted(keys)}
    return found


if __name__ == "__main__":
    surface = {"functions": functions(), "flags": flags(), "json": json_keys(), "targets": bittrue.targets()}
    parts = [
        f' "{part}": {{\n' + ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items()) + "\n }"
        for part, rows in (surface | {"targets": {one["name"]: one for one in surface["targets"]}}).items()
    ]
    with open(sys.argv[1], "w", encoding="utf-8") as file:  # noqa: PTH123
        file.write("{\n" + ",\n".join(parts) + "\n}\n")

"""Export a PyTorch module or a .pt2 file to ONNX, with its layers under their module names."""

import ast
import inspect
import logging
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree

from bittrue._graph.canonical.opsets import CANONICAL_OPSET
from bittrue._graph.core.access import all_nodes, all_values, name_of
from bittrue._graph.core.editing import Names
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._readers.onnx.file import read_onnx
from bittrue._readers.pytorch.pt2_file import load_program
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require

_SCOPES = "pkg.torch.onnx.name_scopes"
_EXPORTING = threading.RLock()  # the exporter, the warning filters and the loggers are one for the whole process


def parameter_names(module: torch.nn.Module) -> tuple[list[str], list[str]]:
    """The names of the required and of the optional parameters of `forward`."""
    kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = [one for one in inspect.signature(module.forward).parameters.values() if one.kind not in kinds]
    return [one.name for one in named if one.default is one.empty], [
        one.name for one in named if one.default is not one.empty
    ]


def device_of(module: torch.nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*module.parameters(), *module.buffers())), torch.device("cpu"))


def read_module(
    module: torch.nn.Module, candidates: Sequence[Mapping[str, Array]]
) -> tuple[SourceModel, dict[str, dict[str, Any]]]:
    """Export a module with the first of the candidate inputs that it accepts.

    Also returns each node's annotations from `torch.fx.traceback.annotate`.
    """
    title = type(module).__name__
    with quietly(), evaluating(module):
        feeds = _first_accepted(module, candidates)
        # The exporter would make an axis of length one static.
        doubled = {name: torch.cat([one, one]) if one.ndim and len(one) == 1 else one for name, one in feeds.items()}
        feeds = doubled if _refusal(module, doubled) is None else feeds
        # Tokens and masks come in any length.
        free = [
            dict.fromkeys(range(min(one.ndim, 1 if one.is_floating_point() else 2)), torch.export.Dim.AUTO)
            for one in feeds.values()
        ]
        arguments, keywords = call_arguments(module, feeds)
        shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor, axes in zip(feeds.values(), free, strict=True):
            shapes[tensor] = axes
        try:
            program = torch.export.export(module, arguments, keywords, dynamic_shapes=shapes)
        except Exception as error:  # tracing runs the user's code, which may raise anything
            raise InputError(
                f"PyTorch cannot export {title}: {one_line(error, 300)}. Change it so that torch.export.export works."
            ) from error
        return _converted(program, title, list(feeds))


def read_pt2(path: Path, *, trust_code: bool) -> SourceModel:
    with quietly():
        program = load_program(path, trust_code=trust_code)
        return replace(_converted(program, path.name, None)[0], files=(path,), size=path.stat().st_size, converted=True)


def _converted(
    program: torch.export.ExportedProgram, title: str, inputs: list[str] | None
) -> tuple[SourceModel, dict[str, dict[str, Any]]]:
    require("onnxscript", "torch", "Reading PyTorch models")
    try:
        # Optimizing would fold batch norms away, and merge equal parameters of different layers.
        exported = torch.onnx.export(
            program,
            optimize=False,
            opset_version=CANONICAL_OPSET,
            verbose=False,
            input_names=inputs,
            output_names=_output_names(program),
        )
    except Exception as error:
        raise InputError(
            f"PyTorch cannot convert {title} to ONNX: {one_line(error.__cause__ or error, 300)}. Replace that operator."
        ) from error
    assert exported is not None
    _name_after_modules(exported.model)
    _name_axes(exported.model)
    annotations = _annotations(exported)
    _forget_origins(exported.model)
    return replace(read_onnx(exported.model), name=title), annotations


def _annotations(exported: torch.onnx.ONNXProgram) -> dict[str, dict[str, Any]]:
    assert exported.exported_program is not None
    traced = {node.name: node.meta.get("custom", {}) for node in exported.exported_program.graph.nodes}
    return {
        name_of(node): traced.get(ast.literal_eval(node.metadata_props.get(_SCOPES, "['']"))[-1], {})
        for node in exported.model.graph
    }


def leaves_with_paths(tree: Any) -> list[tuple[Any, Any]]:
    """Also within the outputs of Transformers 4, which are mappings whose keys PyTorch is not told."""

    def lacks_keys(node: Any) -> bool:
        known = _pytree.SUPPORTED_NODES.get(type(node))
        return isinstance(node, dict) and known is not None and known.flatten_with_keys_fn is None

    found = []
    for path, node in _pytree.tree_flatten_with_path(tree, lacks_keys)[0]:
        inner = leaves_with_paths(dict(node)) if lacks_keys(node) else [((), node)]
        found += [((*path, *rest), leaf) for rest, leaf in inner]
    return found


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    structure = program.call_spec.out_spec
    paths = leaves_with_paths(_pytree.tree_unflatten(range(structure.num_leaves), structure))
    keys = [
        [str(getattr(part, "key", getattr(part, "name", getattr(part, "idx", "")))) for part in path]
        for path, _ in paths
    ]
    return ["_".join(key if key and not key[0].isdecimal() else ["output", *key]) for key in keys]


def _name_after_modules(model: ir.Model) -> None:
    """Name nodes after their modules. In a leaf module the layer, or else the last node, takes the plain name."""
    calls: dict[tuple[str, ...], list[ir.Node]] = defaultdict(list)
    for node in all_nodes(model.graph):
        calls[tuple(ast.literal_eval(node.metadata_props.get(_SCOPES, "['']")))].append(node)
    paths = {scopes: scopes[-2] if len(scopes) > 1 else "" for scopes in calls}
    parents = {parent for scopes in calls for parent in scopes[:-2]}
    node_names, value_names = Names(), Names(map(name_of, all_values(model)))
    operations = defaultdict(set)
    for scopes, path in paths.items():
        operations[path].add(scopes[-1].rstrip("_0123456789"))
    for scopes, nodes in calls.items():
        path, operation = paths[scopes], scopes[-1].strip("_0123456789") or "node"
        has_layer = any(kind_of(node) is Kind.LINEAR for node in nodes)
        alone = path and path not in parents and (len(operations[path]) == 1 or has_layer)
        name = node_names.fresh(path if alone else f"{path}.{operation}".lstrip("."))
        main = next((node for node in nodes if kind_of(node) is Kind.LINEAR), nodes[-1])
        for node in nodes:
            node.name = name if node is main else node_names.fresh(f"{name}:{node.op_type}")
        if not nodes[-1].outputs[0].is_graph_output():
            nodes[-1].outputs[0].name = value_names.fresh(name)


def _name_axes(model: ir.Model) -> None:
    names: dict[str | None, str] = {}
    for value in (*model.graph.inputs, *model.graph.outputs):
        sizes = list(value.shape or ())
        for axis, size in enumerate(sizes):
            if isinstance(size, ir.SymbolicDim) and value.is_graph_input():
                names.setdefault(size.value, f"length_{len(names)}" if axis else "batch")
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else names.get(size.value) for size in sizes])


def _forget_origins(model: ir.Model) -> None:
    """Clear the exporter's metadata, whose stack traces hold the user's local paths."""
    items: list[ir.Graph | ir.Node | ir.Value] = [model.graph, *all_nodes(model.graph), *all_values(model)]
    for item in items:
        item.metadata_props.clear()


def as_tensors(module: torch.nn.Module, feeds: Mapping[str, Array]) -> dict[str, torch.Tensor]:
    """Convert feeds to tensors.

    Pixels and float64 take the module's float type; other integers, such as tokens, stay.
    """
    floats = next((one.dtype for one in module.parameters() if one.is_floating_point()), torch.float32)
    real = {name: array.dtype.kind == "f" or array.dtype == np.uint8 for name, array in feeds.items()}
    return {
        name: torch.tensor(
            array.astype(np.float32) if real[name] else array,
            dtype=floats if real[name] else None,
            device=device_of(module),
        )
        for name, array in feeds.items()
    }


def _first_accepted(module: torch.nn.Module, candidates: Sequence[Mapping[str, Array]]) -> dict[str, torch.Tensor]:
    refusals = []
    for feeds in candidates:
        if (refusal := _refusal(module, tensors := as_tensors(module, feeds))) is None:
            return tensors
        refusals.append(refusal)
    fed = ", ".join(f"{name} of {shape_text(array.shape)}" for name, array in candidates[0].items())
    raise InputError(
        f"{type(module).__name__} fails on the first sample ({fed}): {one_line(refusals[0], 200)}. "
        "Give samples that it accepts, or one call's arguments as example."
    ) from refusals[0]


def _refusal(module: torch.nn.Module, feeds: Mapping[str, torch.Tensor]) -> Exception | None:
    arguments, keywords = call_arguments(module, feeds)
    try:
        with torch.no_grad():
            module(*arguments, **keywords)
    except Exception as error:  # the user's code may raise anything
        return error
    return None


def call_arguments(
    module: torch.nn.Module, feeds: Mapping[str, torch.Tensor]
) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    required, optional = parameter_names(module)
    keywords = {
        name: tensor for name, tensor in feeds.items() if name in optional or (name in required and len(feeds) > 1)
    }
    return tuple(tensor for name, tensor in feeds.items() if name not in keywords), keywords


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporter's warnings about its own deprecations and about unrelated operators."""
    with _EXPORTING, warnings.catch_warnings():
        names = ("torch.onnx", "torch.export", "torch._export.serde.serialize")
        loggers = {logger: logger.level for logger in map(logging.getLogger, names)}
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)

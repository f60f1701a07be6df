"""Upgrade a model to opset 21 or newer, and correct what ONNX's version converter gets wrong."""

import numpy as np
import onnx_ir as ir
from onnx import defs, helper, version_converter

from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, rank_of
from bittrue._graph.core.editing import Editor, remove
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.naming import name_everything
from bittrue._graph.core.serial import NEWEST_QDQ_OPSET, flesh_out, skeleton
from bittrue._graph.core.traits import is_op
from bittrue._support.errors import InputError, one_line

CANONICAL_OPSET = 21
_UNBATCHED_SCAN_OPSET = 9
_ASIDE = "bittrue.aside"  # a temporary domain, which hides operators from the converter


def upgrade_opset(model: ir.Model) -> ir.Model:
    version = model.opset_imports.setdefault("", CANONICAL_OPSET)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", CANONICAL_OPSET)])
    model.ir_version = max(model.ir_version, needed)
    if version > NEWEST_QDQ_OPSET and all(_is_unchanged(node, version) for node in all_nodes(model.graph)):
        model.opset_imports[""] = NEWEST_QDQ_OPSET
    if version >= CANONICAL_OPSET:
        return model
    for node in all_nodes(model.graph):
        if is_op(node, "BatchNormalization") and attribute(node, "spatial", 1) == 0:
            _make_spatial(Editor(model), node)
        elif is_op(node, *_WITHDRAWN):
            add = Inserter(Editor(model), node)
            add.replace_by(_WITHDRAWN[node.op_type](add, node))
            remove(node)
    if version < _UNBATCHED_SCAN_OPSET and any(is_op(node, "Scan") for node in all_nodes(model.graph)):
        _convert(model, _UNBATCHED_SCAN_OPSET, sparing="Scan")
        for node in all_nodes(model.graph):
            if is_op(node, "Scan"):
                _scan_each_sample(node)
        name_everything(model)
    if version < 13:
        _flatten_hardmax(model)
    _convert(model, CANONICAL_OPSET)
    if version < 11:
        _keep_old_resizing(model)
    return model


def _is_unchanged(node: ir.Node, version: int) -> bool:
    """Whether the operator is the same as in `NEWEST_QDQ_OPSET`. Cast and Einsum only gained types since."""
    if node.domain or not defs.has(node.op_type, version) or is_op(node, "Cast", "Einsum"):
        return True
    return bool(defs.get_schema(node.op_type, version).since_version <= NEWEST_QDQ_OPSET)


def _scale_image(add: Inserter, node: ir.Node) -> ir.Value:
    scaled = add("Mul", node.inputs[0], attribute(node, "scale", 1.0))
    return add("Add", scaled, np.reshape(attribute(node, "bias", [0.0]), (-1, 1, 1)))


def _affine(add: Inserter, node: ir.Node) -> ir.Value:
    return add("Add", add("Mul", node.inputs[0], attribute(node, "alpha", 1.0)), attribute(node, "beta", 0.0))


def _crop(add: Inserter, node: ir.Node) -> ir.Value:
    left, top, right, bottom = attribute(node, "border")
    sizes, rest = attribute(node, "scale"), [-cut or 2**31 for cut in (bottom, right)]
    ends = [top + sizes[0], left + sizes[1]] if sizes else rest
    return add("Slice", node.inputs[0], starts=[top, left], ends=ends, axes=[2, 3])


# Experimental operators of the first opsets, which converters from Caffe and Core ML wrote.
_WITHDRAWN = {"ImageScaler": _scale_image, "Affine": _affine, "Crop": _crop}


def _make_spatial(editor: Editor, norm: ir.Node) -> None:
    """Later opsets have no statistics for each position. MXNet asks for those, but stores them for each channel."""
    del norm.attributes["spatial"]
    if all(rank_of(value) == 1 for value in norm.inputs[1:]):
        return
    shape = editor.before(norm, "Shape", norm.inputs[:1], f"{norm.name}_shape")
    norm.replace_input_with(0, editor.before(norm, "Flatten", norm.inputs[:1], f"{norm.name}_rows"))
    flat = editor.constant(f"{norm.name}_flat", np.array([-1]))
    for at in range(1, len(norm.inputs)):
        norm.replace_input_with(at, editor.before(norm, "Reshape", [norm.inputs[at], flat], f"{norm.name}_vector"))
    editor.append_to(norm.outputs[0], "Reshape", shape)
    norm.outputs[0].shape = None


def _scan_each_sample(scan: ir.Node) -> None:
    """Opset 8's Scan has a batch axis, which the converter drops. Here an outer Scan goes along it."""
    lengths, *operands = scan.inputs
    if lengths is not None:
        raise InputError(
            f"{scan.name} is a Scan of opset 8 with sequence lengths, which later opsets cannot express. "
            "Export the model again at a newer opset."
        )

    def one_sample(value: ir.Value | None, twin: ir.Value) -> ir.Value:
        assert value is not None
        twin.name, twin.type = f"{value.name}_of_sample", value.type
        return twin

    attributes = {name: attr.value for name, attr in scan.attributes.items()}
    attributes["scan_input_directions"] = attributes.pop("directions", None)
    body = scan.attributes["body"].as_graph()
    rows = [one_sample(value, ir.Value()) for value in operands]
    inner = ir.node("Scan", rows, attributes, num_outputs=len(scan.outputs))
    results = list(map(one_sample, scan.outputs, inner.outputs))
    for value, of_step in zip((*rows, *results), (*body.inputs, *body.outputs), strict=True):
        value.type = value.type or of_step.type
    scan.attributes.clear()
    scan.attributes.add(ir.AttrGraph("body", ir.Graph(rows, results, nodes=[inner], name="sample")))
    scan.attributes.add(ir.AttrInt64("num_scan_inputs", len(rows)))
    for index, operand in enumerate(operands):
        scan.replace_input_with(index, operand)
    scan.resize_inputs(len(operands))


def _convert(model: ir.Model, newer: int, sparing: str = "") -> None:
    version = model.opset_imports[""]
    # The converter stops at an operator that it does not know, unless that is in another domain.
    for node in all_nodes(model.graph):
        if node.domain == "" and (node.op_type == sparing or not defs.has(node.op_type, version)):
            node.domain = _ASIDE
    model.opset_imports[_ASIDE] = 1
    proto, lifted = skeleton(model)
    try:
        converted = flesh_out(version_converter.convert_version(proto, newer), lifted)
    except Exception as error:  # the converter raises several unrelated types
        raise InputError(
            f"Cannot convert the model from opset {version} to {CANONICAL_OPSET}: {one_line(error)}. "
            f"Export it again at opset {CANONICAL_OPSET}."
        ) from error
    del converted.opset_imports[_ASIDE]
    for node in all_nodes(converted.graph):
        if node.domain == _ASIDE:
            node.domain = ""
    # The converter drops some of the model's descriptive fields, so only its graph is taken.
    converted.graph.metadata_props.update(model.graph.metadata_props)
    converted.graph.meta.update(model.graph.meta)
    model.graph = converted.graph


def _flatten_hardmax(model: ir.Model) -> None:
    """Flatten Hardmax's input. Before opset 13 it spans all axes from `axis` on, which older converters overlook."""
    for node in [node for node in all_nodes(model.graph) if is_op(node, "Hardmax")]:
        editor, source = Editor(model), node.inputs[:1]
        shape = editor.before(node, "Shape", source, f"{node.name}_shape")
        rows = editor.before(node, "Flatten", source, f"{node.name}_rows", axis=attribute(node, "axis", 1))
        node.replace_input_with(0, rows)
        node.attributes.add(ir.AttrInt64("axis", 1))
        editor.append_to(node.outputs[0], "Reshape", shape)
        node.outputs[0].shape = None


def _keep_old_resizing(model: ir.Model) -> None:
    """Opset 11 changed where Resize samples by default, and the converter does not make up for it."""
    for node in all_nodes(model.graph):
        if is_op(node, "Resize"):
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            if attribute(node, "mode", "nearest") == "nearest":
                scales = constant(input_at(node, 2))
                shrinks = scales is not None and (scales < 1).any()
                node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))

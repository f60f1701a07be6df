"""The canonical form that planning starts from."""

import onnx_ir as ir
from onnx_ir.passes import common

from bittrue._graph.canonical.constants import fold_constants, gather_constants
from bittrue._graph.canonical.fused_operators import unfuse_runtime_operators
from bittrue._graph.canonical.loops.recurrent import replace_recurrent_loops
from bittrue._graph.canonical.ml_operators import rewrite_ml_operators
from bittrue._graph.canonical.opsets import upgrade_opset
from bittrue._graph.canonical.precision import narrow_double_layers, widen_half_precision
from bittrue._graph.canonical.rewrites import simplify
from bittrue._graph.core.access import all_nodes
from bittrue._graph.core.editing import prune
from bittrue._graph.core.naming import name_everything
from bittrue._graph.core.shapes import forget_shapes, infer_shapes
from bittrue._graph.patterns.indirect_weights import mark_indirect_weights


def canonicalize(source: ir.Model) -> ir.Model:
    """A copy with the same interface and function: opset 21 or newer, float32, folded and uniquely named."""
    model = source.clone()
    if model.functions:
        common.InlinePass()(model)
    forget_shapes(model)
    _forget_stack_traces(model)
    name_everything(model)
    gather_constants(model)
    model = upgrade_opset(model)
    name_everything(model)  # the converter adds nodes and constants of its own
    gather_constants(model)
    unfuse_runtime_operators(model)
    rewrite_ml_operators(model)
    infer_shapes(model)
    widen_half_precision(model)
    fold_constants(model)
    prune(model.graph)
    infer_shapes(model)
    narrow_double_layers(model)
    prune(model.graph)
    if replace_recurrent_loops(model):
        infer_shapes(model)
    simplify(model)
    prune(model.graph)
    mark_indirect_weights(model)
    common.RemoveUnusedOpsetsPass()(model)
    _restore_interface(source, model)
    return model


def _forget_stack_traces(model: ir.Model) -> None:
    """Remove the stack traces that PyTorch's exporters leave on nodes: they hold the user's local paths."""
    for node in all_nodes(model.graph):
        node.doc_string = None
        for key in [key for key in node.metadata_props if key.endswith("stack_trace")]:
            del node.metadata_props[key]


def _restore_interface(source: ir.Model, model: ir.Model) -> None:
    """Restore the inputs' and outputs' shapes and metadata, since the opset converter changes dynamic dimensions."""
    declared = [*source.graph.inputs, *source.graph.outputs]
    for old, new in zip(declared, [*model.graph.inputs, *model.graph.outputs], strict=True):
        new.doc_string = old.doc_string
        new.type = new.type or old.type  # an old converter drops that of a sequence
        new.metadata_props.update(old.metadata_props)
        if old.shape is not None:
            new.shape = old.shape.copy()

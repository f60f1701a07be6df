"""Rewrite each self-gated activation (SiLU, hard-swish) as one gate and one Mul, which have integer kernels.

Exporters write hard-swish as up to six operators, and a single float one among them costs two conversions.
"""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, sole_reader
from bittrue._graph.core.editing import Editor, absorb, become, prune, remember, set_constant
from bittrue._graph.core.traits import Trait, has, is_op
from bittrue._graph.patterns.activations import SelfGate, as_affine, as_self_gate
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.layers import Layer, as_layer


def with_plain_gates(canonical: ir.Model) -> ir.Model:
    if not any(map(as_self_gate, all_nodes(canonical.graph))):
        return canonical
    model = canonical.clone()
    editor = Editor(model)
    for gated in [gated for gated in map(as_self_gate, all_nodes(model.graph)) if gated is not None]:
        argument = gated.argument
        # A model that was trained with quantizers keeps the ones that it has.
        if argument.dtype != ir.DataType.FLOAT or has(argument.producer(), Trait.DEQUANTIZES):
            continue
        if (ramp := _as_ramp(gated)) is not None:
            _respell_hard_swish(editor, gated, *ramp)
        elif (first := as_affine(gated.entry[0])) and (first.slope == 1).all() and not first.offset.any():
            gated.entry[0].outputs[0].replace_all_uses_with(argument)  # Paddle multiplies by one inside its SiLU
    prune(model.graph)
    return model


def _as_ramp(gated: SelfGate) -> tuple[float, float, float] | None:
    """The gate as gain * clip(slope * x + offset, 0, 1): its slope, offset and gain."""
    if not gated.gate:
        return 1 / 6, 0.5, 1.0
    slope, offset, gain = 1.0, 0.0, 0.0
    for node in gated.gate:
        affine, limits = as_affine(node), clamp_limits(node)
        if affine is not None and affine.slope.size == affine.offset.size == 1:
            if gain:
                gain *= affine.slope.item()
            else:
                slope, offset = slope * affine.slope.item(), offset * affine.slope.item() + affine.offset.item()
        elif is_op(node, "HardSigmoid"):
            alpha = attribute(node, "alpha", 0.2)
            slope, offset, gain = slope * alpha, offset * alpha + attribute(node, "beta", 0.5), 1.0
        elif limits is not None and limits[1].size == 1 and 0 < (cap := limits[1].item()) < np.inf:
            slope, offset, gain = slope / cap, offset / cap, cap
        else:
            return None
    return slope, offset, gain


def _respell_hard_swish(editor: Editor, gated: SelfGate, slope: float, offset: float, gain: float) -> None:
    product, argument = gated.product, gated.argument
    while (follower := sole_reader(product.outputs[0])) and (affine := as_affine(follower)):
        if affine.slope.size > 1 or affine.offset.any():
            break
        gain *= affine.slope.item()
        absorb(product, follower)
    writer = as_layer(argument.producer())
    private = set(argument.consumers()) <= {product, gated.entry[0]} and not argument.is_graph_output()
    if not np.isclose(gain, 1, rtol=1e-6) and writer is not None and writer.bias is not None and private:
        set_constant(writer.weight, writer.weights * np.float32(gain))
        set_constant(writer.bias, np.asarray(constant(writer.bias)) * np.float32(gain))
        slope, gain = slope / gain, 1.0
    gate = editor.node("HardSigmoid", [argument], f"{product.name}_gate", alpha=slope, beta=offset)
    product.prepend(gate)
    gate.outputs[0].type, gate.outputs[0].shape = argument.type, argument.shape
    for former in gated.gate or [product]:
        remember(gate, former)
    if gated.gate:
        product.replace_input_with(1 - product.inputs.index(argument), gate.outputs[0])
    else:
        become(product, "Mul", argument, gate.outputs[0])
    if np.isclose(gain, 1, rtol=1e-6):
        _fold_offset(product.outputs[0])
    else:
        editor.append_to(product.outputs[0], "Mul", editor.constant(f"{product.name}_gain", np.asarray(gain, "f4")))


def _fold_offset(value: ir.Value) -> None:
    """Fold a following scalar Add into the biases of its readers, unless one of them pads with zeros."""
    adder = sole_reader(value)
    affine = as_affine(adder)
    if adder is None or affine is None or affine.offset.size > 1 or not has(adder, Trait.ADDS):
        return
    result = adder.outputs[0]
    layers = [layer for layer in map(as_layer, result.consumers()) if layer is not None and _sees_no_padding(layer)]
    if len(layers) < len(result.uses()) or result.is_graph_output():
        return
    for layer in layers:
        assert layer.bias is not None
        sums = layer.to_matrix(layer.weights).sum(axis=2, dtype=np.float64).ravel()
        set_constant(layer.bias, (constant(layer.bias) + affine.offset.item() * sums).astype(np.float32))
        remember(layer.node, adder)
    result.replace_all_uses_with(value)


def _sees_no_padding(layer: Layer) -> bool:
    explicit = attribute(layer.node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    unpadded = explicit and not any(attribute(layer.node, "pads", ()))
    return layer.bias is not None and not layer.is_transposed and unpadded

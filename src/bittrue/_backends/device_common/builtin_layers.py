"""The layers of a program that are TFLite's own operators: float, hybrid, or passed through from the user's file."""

from bittrue._device.float_ops.branches import all_ops
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.float_ops.passthrough import Passthrough
from bittrue._device.program.program import Program
from bittrue._tflite.layers import TfliteLayer


def builtin_layers(program: Program, *, with_attention: bool = False) -> list[TfliteLayer]:
    """`with_attention` adds the products of two computed tensors, which have no weights."""
    ops = [op for op in all_ops(program) if isinstance(op, Builtin)]
    unpacked = {op.output for op in ops if op.kind == "DEQUANTIZE" and op.inputs and op.inputs[0].codes is not None}
    layers = [layer for op in ops if isinstance(op, Passthrough) for layer in op.layers]
    for op in ops:
        has_weights = any(tensor.codes is not None or tensor in unpacked for tensor in op.inputs)
        if op.macs and (has_weights or with_attention or op.kind != "BATCH_MATMUL"):
            layers.append(TfliteLayer(op.kind, op.macs, not op.is_hybrid))
    return layers

"""Float operators, and the conversions around them, as TFLite operators."""

from dataclasses import replace

from bittrue._device.float_ops.branches import Branches
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.float_ops.passthrough import Passthrough
from bittrue._device.program.input_stages import Normalize
from bittrue._device.program.operation import Op
from bittrue._device.program.unquantized import Dequantize, Quantize
from bittrue._writers.tflite.ops import movement, resampling
from bittrue._writers.tflite.writer import Entry, Writer, variant

_ENUMERATIONS = {"padding": "Padding", "outputType": "TensorType", "outType": "TensorType"}


def _builtin(writer: Writer, op: Builtin) -> None:
    flat = writer.flat
    fields = {
        name: getattr(getattr(flat.schema, _ENUMERATIONS[name]), value) if name in _ENUMERATIONS else value
        for name, value in op.fields.items()
    }
    inputs = [flat.index(tensor, tensor.qparams.format.axis or 0) for tensor in op.inputs]
    flat.add(op.kind, inputs, op.outputs, op.options, (op.version, op.version), **fields)


def _passthrough(writer: Writer, op: Passthrough) -> None:
    writer.flat.inline(op.content, op.inputs, op.outputs)


def _branches(writer: Writer, op: Branches) -> None:
    fields, entries = {}, WRITERS | movement.WRITERS | resampling.WRITERS
    for side, program in zip(("then", "else"), op.programs, strict=True):
        with writer.flat.subgraph(f"{op.name}_{side}") as index:
            for inner in program.ops:
                entries[type(inner)].write(writer, inner)
            writer.flat.finish(program)
        fields[f"{side}SubgraphIndex"] = index
    _builtin(writer, replace(op, fields=fields))


def _quantize(writer: Writer, op: Quantize) -> None:
    writer.flat.add("QUANTIZE", op.inputs, op.output, versions=(1, 2))


def _normalize(writer: Writer, op: Normalize) -> None:
    (value,) = op.inputs
    for kind, numbers in (("Add", op.offsets), ("Mul", op.gains)):
        operand, result = replace(variant(value, f"{kind}_operand", numbers.shape), codes=numbers), variant(value, kind)
        writer.flat.add(kind.upper(), [value, operand], result, kind, versions=(1, 1))
        value = result
    writer.flat.add("QUANTIZE", [value], op.output, versions=(1, 2))


def _dequantize(writer: Writer, op: Dequantize) -> None:
    version = {"uint8": 1, "int8": 2}.get(op.inputs[0].dtype.name, 3)
    writer.flat.add("DEQUANTIZE", op.inputs, op.output, versions=(version, version))


WRITERS: dict[type[Op], Entry] = {
    Builtin: Entry(_builtin),
    Branches: Entry(_branches),
    Passthrough: Entry(_passthrough),
    Quantize: Entry(_quantize),
    Normalize: Entry(_normalize),
    Dequantize: Entry(_dequantize),
}

"""Functions of one value as TFLite operators."""

from dataclasses import replace

from bittrue._device.ops.functions import Abs, FunctionTable, Rsqrt
from bittrue._device.program.operation import Op, Tensor
from bittrue._device.program.unquantized import unquantized
from bittrue._writers.tflite.writer import Entry, Writer, variant

_VERSIONS = {"Elu": (1, 1), "Exp": (2, 2), "Gelu": (2, 3), "Log": (2, 2), "Sqrt": (2, 2)}


def _abs(writer: Writer, op: Abs) -> None:
    writer.flat.add("ABS", op.inputs, op.output, versions=(2, 3))


def _rsqrt(writer: Writer, op: Rsqrt) -> None:
    writer.flat.add("RSQRT", op.inputs, op.output)


def _table(writer: Writer, op: FunctionTable) -> None:
    flat = writer.flat
    if not op.native:
        _gather_from_table(writer, op)
    elif op.function.startswith("Gelu"):
        flat.add("GELU", op.inputs, op.output, "Gelu", _VERSIONS["Gelu"], approximate=op.function != "Gelu")
    else:
        flat.add(op.function.upper(), op.inputs, op.output, versions=_VERSIONS[op.function])


def _gather_from_table(writer: Writer, op: FunctionTable) -> None:
    flat, result = writer.flat, op.output
    codes, places = (
        Tensor(f"{result.name}_{what}", result.shape, unquantized("int32")) for what in ("codes", "places")
    )
    flat.add("CAST", op.inputs, codes, versions=(1, 1))
    flat.add("ADD", [codes, flat.numbers([128])], places, "Add", (1, 1))
    table = replace(variant(result, "table", op.table.shape), codes=op.table)
    flat.add("GATHER", [table, places], result, "Gather", (2, 4))


WRITERS: dict[type[Op], Entry] = {Abs: Entry(_abs), Rsqrt: Entry(_rsqrt), FunctionTable: Entry(_table)}

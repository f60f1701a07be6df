"""Which ONNX operators reach each kind of file. This follows from the entries in the families' files."""

from collections.abc import Iterable

from bittrue._device.ops import LOWERINGS
from bittrue._device.program.support import SPELT_OUT_OPS
from bittrue._writers.c.ops import KERNELS
from bittrue._writers.tflite.ops import WRITERS


def lowered_operators(suffixes: Iterable[str]) -> frozenset[str]:
    """The operators that a back end with these file suffixes lowers. Each of its writers must have their entries."""
    tables = [{".tflite": WRITERS.keys(), ".cc": WRITERS.keys(), ".c": KERNELS.keys()}[suffix] for suffix in suffixes]
    return SPELT_OUT_OPS.union(
        name for name, lowering in LOWERINGS.items() if all(table >= set(lowering.emits) for table in tables)
    )

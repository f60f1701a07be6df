"""Check that a rewritten float graph still computes what the user's model does."""

import onnx_ir as ir

from bittrue._data.samples.samples import Batch
from bittrue._execution.layerwise import open_model
from bittrue._execution.outputs import comparable
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._graph.core.traits import Trait, has
from bittrue._numerics.metrics import Energy

# Folding reorders float arithmetic, and a float16 model gains precision; anything worse is a change.
_LEAST_SQNR_DB = 45.0


def changed_outputs(reference: Runner, rewritten: ir.Model, batch: Batch) -> dict[str, float]:
    """The SQNR of each output that differs. Outputs that the model itself does not repeat are not judged."""
    wanted = comparable(run_batch(reference.run, batch), batch)
    actual = comparable(open_model(rewritten, "none").run(batch.feeds), batch)
    sqnr = {name: Energy.between(wanted[name], actual[name]).sqnr_db for name in wanted}
    changed = {name: decibels for name, decibels in sqnr.items() if decibels < _LEAST_SQNR_DB}
    # The reference runs optimized, and fused integer kernels round differently.
    if changed and any(has(node, Trait.DEQUANTIZES) for node in rewritten.graph):
        actual = comparable(open_model(rewritten, "all").run(batch.feeds), batch)
        changed = {
            name: sqnr[name] for name in changed if Energy.between(wanted[name], actual[name]).sqnr_db < _LEAST_SQNR_DB
        }
    again = comparable(reference.run(batch.feeds), batch) if changed else {}
    return {name: decibels for name, decibels in changed.items() if not Energy.between(wanted[name], again[name]).noise}

"""Block-wise reconstruction (BRECQ, with AdaRound and QDrop). PyTorch is imported only if it runs."""

from bittrue._fitting.context import Context
from bittrue._plan.plan import State
from bittrue._steps.step import Step
from bittrue._support.extras import require_torch


def _check_device(context: Context) -> None:
    require_torch("Block reconstruction, as in the effort max,")
    from bittrue._differentiable.training import find_device

    find_device(context.recipe.steps.reconstruction.device or "cpu")


def _reconstruct(state: State, context: Context) -> State:
    from bittrue._steps.reconstruction.block_training import reconstruct_blocks

    return reconstruct_blocks(state, context)


STEP = Step(
    "reconstruction", "Reconstructing blocks", _reconstruct, ("max",), check=_check_device, keeps_time_budget=True
)

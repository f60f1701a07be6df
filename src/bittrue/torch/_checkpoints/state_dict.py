"""The entries that a prepared module adds to its `state_dict`, and what loading them does."""

from typing import Any

import torch
from torch import Tensor, nn

from bittrue.torch._assembly.assemble import reassemble
from bittrue.torch._assembly.registry import CONTAINER
from bittrue.torch._checkpoints import migration
from bittrue.torch._simulation.rescaling import Rescaling
from bittrue.torch._simulation.simulation import Simulation

_RESCALING, _NORMS_FROZEN = f"{CONTAINER}.rescaling", f"{CONTAINER}.norms_frozen"


def extra_entries(simulation: Simulation) -> dict[str, Tensor]:
    return {
        _RESCALING: torch.frombuffer(bytearray(simulation.rescaling.stored), dtype=torch.uint8),
        _NORMS_FROZEN: torch.tensor(simulation.norms_frozen),
    }


def prepare_loading(module: nn.Module, simulation: Simulation, state_dict: dict[str, Any], prefix: str) -> None:
    """Take the extra entries out of `state_dict` and apply them, before PyTorch copies the rest."""
    entries = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    if _RESCALING not in entries and migration.is_old(entries):
        for key in entries:
            del state_dict[prefix + key]
        entries = migration.migrate(module, simulation, entries)
        state_dict.update({prefix + key: value for key, value in entries.items()})
    if _RESCALING in entries:
        rescaling = Rescaling(state_dict.pop(prefix + _RESCALING).to("cpu", torch.uint8).numpy().tobytes())
        rescaling = migration.upgraded_rescaling(rescaling)
        if rescaling != simulation.rescaling:
            reassemble(module, simulation, entries, rescaling)
        simulation.freeze_norms(bool(state_dict.pop(prefix + _NORMS_FROZEN, False)))
        simulation.norms_are_fresh = False  # which a checkpoint does not tell

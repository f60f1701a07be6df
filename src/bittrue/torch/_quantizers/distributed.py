"""Keep the ranges of all ranks equal, with one collective for each step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import distributed

from bittrue.torch._quantizers.quantizer import Observation, Quantizer


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


@contextmanager
def reducing_ranges(quantizers: Iterable[Quantizer]) -> Iterator[None]:
    """Observations wait until the block ends, which every rank reaches whichever layers it skips."""
    stored, waiting = [one for one in quantizers if one.stores_range], dict[Quantizer, Observation]()
    for quantizer in stored:
        vars(quantizer)["waiting"] = waiting
    try:
        yield
    finally:
        for quantizer in stored:
            vars(quantizer)["waiting"] = None
    if not stored:
        return
    found = [waiting.get(one) or Observation(torch.zeros_like(one.ends), 0, 0) for one in stored]
    counts = [(quantizer.calls, one.calls, one.steps) for quantizer, one in zip(stored, found, strict=True)]
    parts = [
        *(one.ends.flatten().float() for one in found),
        stored[0].ends.new_tensor(counts, dtype=torch.float32).ravel(),
    ]
    distributed.all_reduce(joined := torch.cat(parts).nan_to_num(torch.inf, torch.inf), distributed.ReduceOp.MAX)
    *ranges, totals = torch.split(joined, [len(part) for part in parts])
    for quantizer, ends, (so_far, calls, steps) in zip(
        stored, ranges, totals.long().reshape(-1, 3).tolist(), strict=True
    ):
        vars(quantizer)["calls"] = so_far
        if steps:
            quantizer.observe(ends.reshape(quantizer.ends.shape), calls, steps)

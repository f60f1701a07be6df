"""Train one block to give the float graph's outputs."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue._data.sources.columns import Spool
from bittrue._differentiable.block import SoftBlock
from bittrue._support.errors import InputError, one_line

# The four-bit benchmark (ResNet-8, ResNet-18, MobileNetV2) is measured with this schedule only.
_ROUNDING_RATE, _SCALE_RATE, _BIAS_RATE = 0.2, 0.002, 0.0005  # Adam's learning rates
_WARM_UP, _DECIDED = 0.1, 0.9  # the shares of the steps after which the penalty starts, and rounding is final
# The penalty on undecided weights grows until none is left. With a constant one, a short run ends with a third of them.
_PENALTY_GROWTH = 300
_FIRST_SHARPNESS, _LAST_SHARPNESS = 20, 2  # the penalty's exponent, which is AdaRound's beta


@dataclass(frozen=True)
class Examples:
    """A block's inputs in the quantized and the float graph, and its float outputs. Each has an array per sample."""

    quantized: Mapping[str, Spool]
    exact: Mapping[str, Spool]
    wanted: Mapping[str, Spool]
    rows: Sequence[int]


def find_device(name: str) -> torch.device:
    try:
        return torch.zeros((), device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"PyTorch cannot use the device {name!r}: {one_line(error, 150)}. Choose another, such as cpu."
        ) from error


def train(block: SoftBlock, examples: Examples, steps: int, batch: int, seconds: float, seed: int) -> Iterator[None]:
    """Yields after each step. If `seconds` is too short for all steps, the schedule follows the clock instead."""
    groups = [
        ([layer.logits for layer in block.layers], _ROUNDING_RATE),
        ([part.stretch for part in (*block.layers, *block.steps.values())], _SCALE_RATE),
        ([layer.shift for layer in block.layers], _BIAS_RATE),
    ]
    optimizer = torch.optim.Adam(
        [{"params": parameters, "lr": rate} for parameters, rate in groups], eps=1e-12, fused=True
    )
    device, count = block.layers[0].logits.device, sum(layer.logits.numel() for layer in block.layers)
    started, first = time.perf_counter(), dict[str, float]()
    for step, rows in zip(range(steps), _batches(examples, batch, seed), strict=False):
        done = max(step / steps, (time.perf_counter() - started) / max(seconds, 1e-9))
        if done >= 1:
            return
        for group, (_, rate) in zip(optimizer.param_groups[1:], groups[1:], strict=True):
            group["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        for layer in block.layers if done >= _DECIDED else ():
            layer.decide()
        found = block(
            _stacked(examples.quantized, rows, device), _stacked(examples.exact, rows, device) if block.steps else {}
        )
        wanted = _stacked(examples.wanted, rows, device)
        errors = {
            name: torch.nn.functional.mse_loss(array, wanted[name])
            for name, array in found.items()
            if array.requires_grad
        }
        if not errors:
            return
        # Relative to the first error, the penalty weighs the same in every block.
        loss: Any = sum(error / first.setdefault(name, max(error.item(), 1e-30)) for name, error in errors.items())
        if _WARM_UP < done < _DECIDED:
            sharpness = np.interp(done, (_WARM_UP, _DECIDED), (_FIRST_SHARPNESS, _LAST_SHARPNESS))
            # An integer power is several times faster.
            decided = sum((2 * layer.fractions - 1).square().pow(round(sharpness / 2)).sum() for layer in block.layers)
            loss = loss - _PENALTY_GROWTH ** np.interp(done, (_WARM_UP, _DECIDED), (0, 1)) * decided / count
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def _batches(examples: Examples, size: int, seed: int) -> Iterator[list[int]]:
    """Endless random batches of rows, each with samples of one shape."""
    by_shape, rng = defaultdict(list), np.random.default_rng(seed)
    for row in examples.rows:
        shapes = tuple(spool.shape(row) for spool in (*examples.quantized.values(), *examples.wanted.values()))
        by_shape[shapes].append(row)
    alike = [rows for rows in by_shape.values() for _ in rows]
    while True:
        rows = alike[rng.integers(len(alike))]
        yield rng.choice(rows, min(size, len(rows)), replace=False).tolist()


def _stacked(spools: Mapping[str, Spool], rows: Sequence[int], device: torch.device) -> dict[str, Tensor]:
    tensors = {
        name: torch.from_numpy(np.stack([spool[row] for row in rows])).to(device) for name, spool in spools.items()
    }
    # Convolutions are much faster with channels last in memory.
    return {
        name: one.movedim(2, -1).contiguous().movedim(-1, 2) if one.ndim == 5 else one for name, one in tensors.items()
    }

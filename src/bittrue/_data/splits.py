"""Share samples out between their uses. Verification samples influence no decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bittrue._data.remarks import Remarks
from bittrue._data.samples import Samples
from bittrue._support.errors import InputError

# Verification takes an eighth of the samples, and the guard a seventh of the rest, which is as many. The whole
# benchmark is measured with these shares only. The upper limits bound the time that large sets take.
_VERIFICATION_SHARE, _MOST_FOR_VERIFICATION = 8, 256
_GUARD_SHARE, _MOST_FOR_GUARD = 7, 64
_FEWEST_TO_SPLIT = 2 * _VERIFICATION_SHARE  # so that two are held out
_FEWEST_TO_GUARD = 4 * _GUARD_SHARE
# Neighbouring frames of a stream are alike, so the guard needs more of them and calibration misses them less.
# The benchmark's streams are GTCRN and Silero VAD.
_GUARD_SHARE_OF_FRAMES, _MOST_FRAMES_FOR_GUARD = 4, 256
_SHORTEST_STRETCH = 24  # frames, over which an error in the state can build up


@dataclass(frozen=True)
class Splits:
    calibration: Samples | None  # None when only weights are quantized
    verification: Samples
    held_out: bool  # False if there were too few samples, and the same ones serve both uses
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by sample name
    guard: Samples | None = None
    guard_held_out: bool = False

    @property
    def remarks(self) -> Remarks:
        return (self.calibration or self.verification).remarks.merge(self.verification.remarks)


def split_samples(
    data: Samples | None, evaluation: Samples | None, seed: int, prepare: Callable[[Samples], Samples]
) -> Splits | None:
    """`prepare` sees each source whole, before it is split."""
    left_out: dict[str, str] = {}
    data = data and prepare(_finite_only(data, left_out))
    if evaluation is not None:
        return Splits(data and _shuffled(data, seed), prepare(_finite_only(evaluation, left_out)), True, left_out)
    if data is None:
        return None
    if len(data) < _FEWEST_TO_SPLIT:
        return Splits(data, data, False, left_out)
    drawn = _draw(data, min(len(data) // _VERIFICATION_SHARE, _MOST_FOR_VERIFICATION), seed)
    return Splits(_shuffled(data, seed).without(drawn.rows), drawn, True, left_out)


def draw_guard_samples(splits: Splits, outliers: Sequence[int], seed: int) -> Splits:
    """With too few samples to spare any, the guard judges on the calibration samples."""
    assert splits.calibration is not None
    ordinary = splits.calibration.without(outliers)
    if len(ordinary) < _FEWEST_TO_GUARD:
        return replace(splits, guard=ordinary)
    share, most = (
        (_GUARD_SHARE_OF_FRAMES, _MOST_FRAMES_FOR_GUARD) if ordinary.links else (_GUARD_SHARE, _MOST_FOR_GUARD)
    )
    drawn = _draw(ordinary, min(len(ordinary) // share, most), seed)
    return replace(splits, calibration=splits.calibration.without(drawn.rows), guard=drawn, guard_held_out=True)


def _draw(samples: Samples, count: int, seed: int) -> Samples:
    """Frames are drawn in stretches, over which state is carried, and from all parts of the stream."""
    if not samples.links:
        return samples.select(_shuffled(samples, seed).rows[:count])
    rng, rows, stretches = np.random.default_rng(seed), list[int](), max(1, count // _SHORTEST_STRETCH)
    for part in np.array_split(samples.rows, stretches):
        start = rng.integers(len(part) - count // stretches + 1)
        rows += part[start : start + count // stretches].tolist()
    return samples.select(rows)


def _shuffled(samples: Samples, seed: int) -> Samples:
    """Folders come sorted by class, and some steps look only at the first few samples."""
    if samples.links:
        return samples
    return samples.select(np.random.default_rng(seed).permutation(np.asarray(samples.rows)).tolist())


def _finite_only(samples: Samples, left_out: dict[str, str]) -> Samples:
    bad = samples.non_finite_rows()
    if len(bad) == len(samples):
        raise InputError(
            f"Expected finite numbers, but {samples.name(bad[0])} and every other sample hold NaN or infinity. "
            "Check how they were computed and normalized."
        )
    left_out.update(dict.fromkeys(map(samples.name, bad), "NaN or infinity"))
    return samples.without(bad)

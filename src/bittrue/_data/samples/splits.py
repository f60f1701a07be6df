"""Split samples among calibration, the guard and verification. Nothing is fitted to those for verification."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bittrue._data.samples.samples import Samples
from bittrue._data.sources.remarks import Remarks
from bittrue._data.streams.frames import random_stretches
from bittrue._support.errors import InputError
from bittrue._support.process.threads import parallel_map

# Verification takes an eighth of the samples, and the guard a seventh of the rest, which is as many. The whole
# benchmark is measured with these shares only. The upper limits bound the time that large sets take.
_VERIFICATION_SHARE, _MOST_FOR_VERIFICATION = 8, 256
_GUARD_SHARE, _MOST_FOR_GUARD = 7, 64
_FEWEST_TO_SPLIT = 2 * _VERIFICATION_SHARE  # so that two are held out
_FEWEST_TO_GUARD = 4 * _GUARD_SHARE
# Neighbouring frames of a stream are alike, so the guard needs more of them and calibration misses them less.
# The benchmark's streams are GTCRN and Silero VAD.
_GUARD_SHARE_OF_FRAMES, _MOST_FRAMES_FOR_GUARD = 4, 256


@dataclass(frozen=True)
class Splits:
    calibration: Samples | None  # None when only weights are quantized
    verification: Samples
    held_out: bool  # False if there were too few samples, and the same ones serve both uses
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by sample name
    guard: Samples | None = None
    guard_held_out: bool = False
    shared: int = 0  # verification samples of which --data has a copy, so that they are not held out after all
    # Outliers, whose peaks are far above the rest. They are scored apart: those of the data, and of verification.
    loud: Samples | None = None
    loud_verified: Samples | None = None
    data: Samples | None = None  # all of --data that is usable, if verification has other samples
    affordable: int | None = None  # how many samples one pass may take, if they are so large that it matters

    @property
    def not_verified(self) -> Samples | None:
        """The ordinary samples of --data beside the verification ones, those that were not fitted on first."""
        if self.data is None or self.calibration is None or self.data.is_stream:
            return None
        rest = self.data if self.has_own_evaluation else self.data.without(self.verification.rows)
        rest = rest.without(self.loud.rows if self.loud else ())
        fitted = set(self.calibration.rows)
        return rest.select(sorted(rest.rows, key=fitted.__contains__)) or None

    @property
    def fitting_verification(self) -> Samples:
        """The verification samples at the sizes of those for calibration."""
        return self.verification.at_sizes(self.calibration.sizes) if self.calibration else self.verification

    @property
    def has_own_evaluation(self) -> bool:
        """Whether the verification samples come from another source than those for calibration."""
        return self.calibration is None or self.verification.columns is not self.calibration.columns

    @property
    def remarks(self) -> Remarks:
        return (self.calibration or self.verification).remarks.merge(self.verification.remarks)


def split_samples(
    data: Samples | None, evaluation: Samples | None, seed: int, prepare: Callable[[Samples], Samples]
) -> Splits | None:
    """`prepare` sees each source whole, before it is split."""
    left_out: dict[str, str] = {}
    data, evaluation = (part and _finite_only(part, left_out) for part in (data, evaluation))
    shared = _count_shared(data, evaluation) if data and evaluation else 0
    data = data and prepare(data)
    if evaluation is not None:
        data = data and _shuffled(data, seed)
        return Splits(data, prepare(evaluation), True, left_out, shared=shared, data=data)
    if data is None:
        return None
    if len(data) < _FEWEST_TO_SPLIT:
        return Splits(data, data, False, left_out)
    drawn = _draw(data, min(len(data) // _VERIFICATION_SHARE, _MOST_FOR_VERIFICATION), seed)
    data = _shuffled(data, seed)
    return Splits(data.without(drawn.rows), drawn, True, left_out, data=data)


def with_loud_rows(splits: Splits, calibrating: Sequence[int], verifying: Sequence[int]) -> Splits:
    """Record the outlier rows, and swap those that were held out for ordinary ones, so that ranges cover them.

    Those of --eval stay. The loud ones come last, since some steps look only at the first few samples.
    """
    calibration, verification = splits.calibration, splits.verification
    assert calibration is not None
    ordinary = list(calibration.without(calibrating).rows)
    can_swap = 0 < len(verifying) < len(verification if calibration.is_stream else ordinary)
    if not splits.held_out:
        verifying = calibrating
    elif can_swap and not splits.has_own_evaluation:
        swapped = 0 if calibration.is_stream else len(verifying)  # a stream's stretches stay unbroken
        verification = verification.select([*verification.without(verifying).rows, *ordinary[:swapped]])
        ordinary, calibrating, verifying = ordinary[swapped:], [*calibrating, *verifying], []
    rows = [*ordinary, *calibrating]
    return replace(
        splits,
        calibration=calibration.select(sorted(rows) if calibration.is_stream else rows),
        verification=verification,
        loud=calibration.select(sorted(calibrating)) or None,
        loud_verified=verification.select(verifying) or None,
    )


def draw_guard_samples(splits: Splits, seed: int) -> Splits:
    """Hold some calibration samples out for the guard. With too few to spare, it uses all of them."""
    assert splits.calibration is not None
    ordinary = splits.calibration.without(splits.loud.rows if splits.loud else ())
    if len(ordinary) < _FEWEST_TO_GUARD:
        return replace(splits, guard=ordinary)
    share, most = (
        (_GUARD_SHARE_OF_FRAMES, _MOST_FRAMES_FOR_GUARD) if ordinary.is_stream else (_GUARD_SHARE, _MOST_FOR_GUARD)
    )
    drawn = _draw(ordinary, min(len(ordinary) // share, most), seed)
    return replace(splits, calibration=splits.calibration.without(drawn.rows), guard=drawn, guard_held_out=True)


def _draw(samples: Samples, count: int, seed: int) -> Samples:
    rows = random_stretches(samples.rows, count, seed) if samples.is_stream else _shuffled(samples, seed).rows[:count]
    return samples.select(rows)


def _shuffled(samples: Samples, seed: int) -> Samples:
    """Shuffle all but streams: folders come sorted by class, and some steps use only the first few samples."""
    if samples.is_stream:
        return samples
    return samples.select(np.random.default_rng(seed).permutation(np.asarray(samples.rows)).tolist())


def _count_shared(data: Samples, evaluation: Samples) -> int:
    """Count the evaluation samples that are also in the data. Feeds are compared, so renamed copies count too."""
    known = set(_digests(data)) - {None}
    return sum(digest in known for digest in _digests(evaluation))


def _digests(samples: Samples) -> Iterator[bytes | None]:
    """A hash of each sample's feeds. None for a constant frame of a stream, since recordings may share silence."""

    def digest(row: int) -> bytes | None:
        arrays = next(samples.select([row]).batches()).feeds.values()
        if samples.is_stream and all((array == array.flat[:1]).all() for array in arrays):
            return None
        return hashlib.sha256(b"".join(repr(array.shape).encode() + array.tobytes() for array in arrays)).digest()

    return parallel_map(digest, samples.rows)


def _finite_only(samples: Samples, left_out: dict[str, str]) -> Samples:
    bad = samples.non_finite_rows()
    if len(bad) == len(samples):
        raise InputError(
            f"Expected finite numbers, but {samples.name(bad[0])} and every other sample hold NaN or infinity. "
            "Check how they were computed and normalized."
        )
    left_out.update(dict.fromkeys(map(samples.name, bad), "NaN or infinity"))
    return samples.without(bad)

"""What `convert` measures besides the file: whether training helped, and how far the device is from the module."""

from collections.abc import Iterator

import numpy as np

from bittrue._data.samples.samples import Samples
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._plan.plan import State
from bittrue._support.errors import percent
from bittrue._verification.judging import Judgement, TaskHints, spread
from bittrue._verification.loss import loss_text
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.task_judge import Run
from bittrue._verification.verdict import Finding

_MOST_SAMPLES, _MOST_FOR_CODES = 1000, 64
# Without labels the loss is a distance from float, which training on labels may rightly increase. So it must be clear.
_CLEARLY, _MARGIN = 2.0, 1.0  # a factor, and a multiple of the allowed loss
_MEASURABLY = 0.5  # with labels, in multiples of the allowed loss


class LossMeter:
    """The task's loss against the float model that training began with."""

    def __init__(self, in_float: Runner, hints: TaskHints, samples: Samples) -> None:
        self._hints, self._samples = hints, spread(samples.at_most(_MOST_SAMPLES))
        self._float = in_float

    def measure(self, candidate: Runner) -> Finding | None:
        runs = (
            Run(batch, run_batch(self._float.run, batch), run_batch(candidate.run, batch))
            for batch in self._samples.batches()
        )
        findings = Judgement(self._hints, runs, self._samples).findings(MaxDrop())
        return max(
            (one for one in findings if one.reading), key=lambda one: (_has_labels(one), one.excess), default=None
        )


def _has_labels(finding: Finding) -> bool:
    return finding.loss is not None and finding.loss.source == "labels"


def is_worse(found: Finding | None, other: Finding | None) -> bool:
    if found is None or other is None:
        return False
    return found.excess > (other.excess + _MEASURABLY if _has_labels(found) else _CLEARLY * other.excess + _MARGIN)


def regression_warning(trained: Finding | None, calibrated: Finding | None) -> str | None:
    if trained is None or calibrated is None or not is_worse(trained, calibrated):
        return None
    before, after = (_loss_text(one) for one in (calibrated, trained))
    remedy = "Train again with a lower learning rate that decays to zero, or convert a module that was not trained."
    if _has_labels(trained):
        return f"Training made the model worse: it loses {after} against float, and lost {before} before. {remedy}"
    return (
        f"Training may have made the model worse: by estimate it loses {after} against float, and lost {before} "
        f"before. Give convert samples with labels to know. {remedy}"
    )


def _loss_text(finding: Finding) -> str:
    if (loss := finding.loss) is None:
        return f"{finding.excess:.1f} times what is allowed"
    return loss_text(loss.value, loss.unit)


def code_differences(state: State, module: Runner, device: Runner, samples: Samples) -> Iterator[str]:
    """A sentence for each integer output on which the device's arithmetic and the module's part."""
    pairs = [(module.run(one.feeds), device.run(one.feeds)) for one in samples.at_most(_MOST_FOR_CODES).batches()]
    for name in (name for name in pairs[0][0] if name in state.plan.specs):
        gaps = np.concatenate([np.ravel(ours[name] - theirs[name]) for ours, theirs in pairs])
        if (codes := np.abs(np.rint(gaps / state.plan.specs[name].fitted.scale))).any():
            yield (
                f"{percent(float(np.mean(codes > 0)))} of the codes of output {name!r} differ from the trained "
                f"module's in eval mode, by up to {codes.max():.0f}, since the target's kernels round in their own "
                "way. The summary's figures are the file's."
            )

"""The verdict of a run: the worst finding over its outputs and its samples, and what to try."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bittrue._verification.loss import loss_text
from bittrue._verification.verdict import Cause, Finding, Grade, worst
from bittrue._verification.verification import Verification

_SMALL_CHANNELS_DB = 6.0  # a noise amplitude of half the signal's, where a regression is broken too
_HELPFUL = 0.5  # a remedy that is not good is named if it leaves at most this share of the loss
_ADVICE = {
    Cause.LOUD_AND_QUIET: (
        "the ranges do not serve both the loud samples and the others, so allow int16 or float for activations, inputs "
        "and outputs, or remove the loud samples if they are faults"
    ),
    Cause.LOUDER_THAN_CALIBRATION: "they are louder than any sample of --data, so add some like them there",
}
_NO_OUTPUTS = Finding("unknown", "the model has no output that can be compared. Give tune your own metric")


@dataclass(frozen=True)
class Remedy:
    """Wider formats that were tried on a result."""

    flags: str
    finding: Finding


@dataclass(frozen=True)
class Verdict:
    grade: Grade
    reason: str


def decisive_finding(
    verification: Verification | None, findings: Sequence[Finding], *, calibration_alike: bool = False
) -> Finding:
    if verification is None:
        return Finding("unknown", "the runtime cannot run this model. Test the file on your own runtime", None, True)
    if verification.judgement is None:
        return Finding("unknown", "no samples were run. Give some with --eval", None, True)
    found = worst([*findings, *_other_findings(verification)] or [_NO_OUTPUTS])
    if calibration_alike:
        seen = f", and {found.text.removesuffix(found.threshold)}" if found.grade in ("degraded", "broken") else ""
        cause = f"all calibration samples are alike, so the ranges mean nothing{seen}"
        return Finding("unknown", f"{cause}. Give typical inputs with --data")
    return found


def _other_findings(verification: Verification) -> Iterator[Finding]:
    judgement, comparison = verification.judgement, verification.comparison
    assert judgement is not None
    assert comparison is not None
    for task in (task for task in judgement.tasks if task.checks_weak_channels):
        if (weak := comparison.weak_energy[task.outputs[0]].sqnr_db) < _SMALL_CHANNELS_DB:
            text = f"the small channels of output {task.outputs[0]!r} have only {weak:.1f} dB"
            yield Finding("broken", f"{text}, and need an output of their own")


def labels_confirm_preprocessing(verification: Verification | None) -> bool:
    """Whether the float model's score against labels shows that the preprocessing is right."""
    labelled = verification.judgement.labelled if verification and verification.judgement else None
    return labelled is not None and labelled.confirms_preprocessing()


def verdict_of(finding: Finding, advice: str | None = None, odd_samples: str | None = None) -> Verdict:
    """`odd_samples` says why the preprocessing seems wrong. Agreement on such samples proves nothing."""
    if odd_samples is not None:
        if finding.grade in ("good", "unknown"):
            return Verdict("unknown", odd_samples)
        return Verdict(finding.grade, f"{_sentence(finding.text)} {odd_samples}")
    return Verdict(finding.grade, _sentence(f"{finding.text}; {advice}" if advice else finding.text))


def advice_for(
    finding: Finding, findings: Sequence[Finding], remedies: Sequence[Remedy] | None, *, was_searched: bool
) -> str | None:
    """Flags are named only if they were tried, or follow from the figures. `finding` is the worst of `findings`."""
    if finding.grade not in ("degraded", "broken"):
        return None
    best = min(remedies or (), key=lambda one: (one.finding.grade != "good", one.finding.excess), default=None)
    if best is not None and (best.finding.grade == "good" or best.finding.excess <= _HELPFUL * finding.excess):
        loss = best.finding.loss
        figure = f" and lost {loss_text(loss.value, loss.unit)}" if loss else ""
        return f"try {best.flags}, which was {best.finding.grade}{figure}"
    if finding.cause is not None:
        return _ADVICE[finding.cause]
    parts = ["more precision was tried, and is not enough"] * bool(best or was_searched)
    is_alone = sum(one.grade != "good" for one in findings) == 1
    if remedies is not None and is_alone and finding.grade == "degraded" and (drop := finding.sufficient_drop):
        parts.append(f"to accept this loss, give --max-drop {drop}")
    return "; ".join(parts)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."

"""The verdict of a run: the worst finding over its outputs and its samples, and what to try."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bittrue._fitting.remedies import Remedy
from bittrue._support.errors import counted
from bittrue._verification.scoring import metric_text
from bittrue._verification.verdict import Cause, Finding, Grade, worst
from bittrue._verification.verification import Verification

_SMALL_CHANNELS_DB = 6.0  # a noise amplitude of half the signal's, where a regression is broken too
_ADVICE = {
    Cause.LOUD_AND_QUIET: (
        "the ranges do not serve both the loud samples and the others, so allow int16 or float for activations, inputs "
        "and outputs, or remove the loud samples if they are faults"
    ),
    Cause.LOUDER_THAN_CALIBRATION: "they are louder than any sample of --data, so add some like them there",
}
_NO_OUTPUTS = Finding("unknown", "the model has no output that can be compared. Give tune your own metric")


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


def verdict_of(finding: Finding, remedies: Sequence[Remedy] | None, odd_samples: str | None) -> Verdict:
    """Word the verdict, with advice. `remedies` is None in `compare`, which tries none.

    `odd_samples` says why the preprocessing seems wrong. Agreement on such samples proves nothing.
    """
    if odd_samples is not None:
        if finding.grade in ("good", "unknown"):
            return Verdict("unknown", odd_samples)
        return Verdict(finding.grade, f"{_sentence(finding.text)} {odd_samples}")
    if finding.grade in ("degraded", "broken"):
        finding = replace(finding, text=f"{finding.text}; {_advice(finding, remedies)}")
    return Verdict(finding.grade, _sentence(finding.text))


def _advice(finding: Finding, remedies: Sequence[Remedy] | None) -> str:
    if finding.cause is not None:
        return _ADVICE[finding.cause]
    if remedies is None:
        return "try more precision for the most sensitive layers, which are listed first"
    if not remedies or finding.task is None:
        return "try bittrue compare, to see which layers cause it"
    last, name = remedies[-1], finding.task.metric
    change = f"{metric_text(name, last.before)} to {metric_text(name, last.after)} on {counted(last.samples, 'sample')}"
    if last.helps:
        flags = " ".join(f"--{option} {value}" for option, value in last.formats.items())
        return f"try {flags}, which took it from {change}"
    return f"wider formats are not enough ({change} at best), so try bittrue compare, to see which layers cause it"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."

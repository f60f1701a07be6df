"""The tables and findings of `bittrue compare`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from bittrue._inspection.layer_errors import LayerError
from bittrue._numerics.metrics import Energy
from bittrue._reports.page.render import Page
from bittrue._reports.run import figures, warnings
from bittrue._reports.run.verdict import Verdict, decisive_finding, labels_confirm_preprocessing, verdict_of
from bittrue._reports.summary import OutputQuality, Size, Summary
from bittrue._reports.summary_text import verified_text
from bittrue._reports.tabular.report import Report
from bittrue._reports.tabular.tables import ReportColumn, ReportTable
from bittrue._support.errors import counted, listing
from bittrue._support.files.private_paths import distinct_bare_names, without_folders
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.verification import Verification

_DOMINANT_SHARE = 0.25  # of all layers' noise, from which one layer is named as the cause
_MUCH_CLIPPED = 0.01  # the share of a layer's values from which clipping is reported
_LAYER_COLUMNS = [
    ReportColumn("layer", "Layer"),
    ReportColumn("operator", "Operator"),
    ReportColumn("format", "Weights x input"),
    ReportColumn("own_sqnr_db", "Alone dB", ".1f"),
    ReportColumn("own_share", "Share", ".1%"),
    ReportColumn("sqnr_db", "Cumulative dB", ".1f"),
    ReportColumn("nsr", "Noise", ".3%"),
    ReportColumn("cosine", "Cosine", ".5f"),
    ReportColumn("clipped", "Clipped", ".2%"),
]


def comparison_report(
    title: str,
    errors: Sequence[LayerError],
    verification: Verification,
    size: Size,
    summary: Summary | None,
    *,
    precise_format: str,
    max_drop: MaxDrop,
    own_verdict: bool = False,
    odd_samples: str | None = None,
) -> Report:
    """`summary` adds the stages and trials of a run to the page."""
    comparison = verification.comparison
    assert comparison is not None
    rows = sorted(_rows(errors), key=lambda row: (-(row["own_nsr"] or 0), row["sqnr_db"]))
    assert verification.judgement is not None
    graded = verification.judgement.findings(max_drop)
    qualities = figures.output_qualities(verification, graded)
    outputs = [_output_row(name, quality) for name, quality in qualities.items()]
    worst = dict(comparison.worst_samples())
    named = zip(distinct_bare_names([*worst]), worst.values(), strict=True)
    samples = [{"sample": name, "sqnr_db": decibels} for name, decibels in named]
    sqnr = ReportColumn("sqnr_db", "SQNR dB", ".1f")
    tables = [
        ReportTable("layers", "Layers, most sensitive first", _LAYER_COLUMNS, rows),
        ReportTable(
            "outputs",
            "Outputs",
            [
                ReportColumn("output", "Output"),
                ReportColumn("task", "Task"),
                ReportColumn("summary", "Metric (95% interval)"),
                sqnr,
                ReportColumn("top1_agreement", "Top-1 agreement", ".1%"),
            ],
            outputs,
        ),
        ReportTable("samples", "Samples with the largest error", [ReportColumn("sample", "Sample"), sqnr], samples),
    ]
    findings = list(_findings(rows, errors, verification, precise_format=precise_format))
    accuracy, speed = figures.accuracy_of(qualities), figures.speed_of(verification)
    parts = {"accuracy": accuracy, "size": size, "speed": speed, "kernels": verification.kernels}
    fields = {key: part and dataclasses.asdict(part) for key, part in parts.items()}
    finding = decisive_finding(verification, graded)
    verdict = verdict_of(finding, odd_samples=None if labels_confirm_preprocessing(verification) else odd_samples)
    verdict = Verdict(verdict.grade, without_folders(verdict.reason))
    headline = {"verdict": verdict.grade, "verdict_reason": verdict.reason, "verified_by": verification.verified_by}
    if own_verdict and summary is not None:
        verdict = Verdict(summary.verdict, summary.verdict_reason)
        qualities, accuracy, speed = summary.outputs, summary.accuracy, summary.speed
        tables = [table for table in tables if table.key != "outputs"]
    verified, judgement = verified_text(verification.verified_by, verification.runtime), verification.judgement
    page = Page(
        title, verdict, verified, qualities, accuracy, size, speed, findings, errors, tables, summary, judgement
    )
    return Report(tables, findings, fields, page.html, headline)


def _output_row(name: str, quality: OutputQuality) -> dict[str, Any]:
    return {"output": name, **dataclasses.asdict(quality), "summary": quality.metric and quality.metric.text()}


def _rows(errors: Sequence[LayerError]) -> Iterator[dict[str, Any]]:
    total = sum(error.own or 0 for error in errors)
    for position, error in enumerate(errors):
        yield {
            "layer": error.pair.layer.name,
            "position": position,
            "operator": error.pair.layer.node.op_type,
            "format": error.pair.format,
            "own_sqnr_db": None if error.own is None else Energy(1, error.own).sqnr_db,
            "own_nsr": error.own,
            "own_share": error.own / total if total and error.own is not None else None,
            "sqnr_db": error.energy.sqnr_db,
            "nsr": 10 ** (-error.energy.sqnr_db / 10),
            "cosine": error.cosine,
            "clipped": error.clipped,
            "saturates": error.pair.saturates,
        }


def _findings(
    rows: list[dict[str, Any]], errors: Sequence[LayerError], verification: Verification, *, precise_format: str
) -> Iterator[str]:
    if not rows:
        yield "No layer of the quantized model matches the float model. Check that it was made from this one."
    elif (share := rows[0]["own_share"] or 0) > max(_DOMINANT_SHARE, 2 / len(rows)):
        remedy = (
            "Keep it in float with --skip" if precise_format == "float" else "Give it int16 activations in a recipe"
        )
        yield f"{rows[0]['layer']} alone causes {share:.0%} of the layers' noise. {remedy}, or let bittrue tune decide."
    elif share:
        yield (
            "The noise is spread over many layers, so higher precision for one gains little. "
            "Try --effort max or bittrue tune."
        )
    if clipping := [row["layer"] for row in rows if (row["clipped"] or 0) > _MUCH_CLIPPED]:
        yield (
            f"Over {_MUCH_CLIPPED:.0%} of the values are clipped after {listing(clipping)}. "
            "Calibrate on samples more like these."
        )
    if saturating := [row["layer"] for row in rows if row["saturates"]]:
        yield (
            f"{counted(len(saturating), 'layer')} can saturate on x86 without VNNI, since pairs of their weights "
            f"add up to more than 128: {listing(saturating)}. Bittrue's own files cannot."
        )
    yield from warnings.kernel_loss_warnings(verification)
    kernels = verification.kernels
    if rows and (unseen := kernels.layers - len(rows)) > 0:
        yield (
            f"{counted(unseen, 'layer')} of the file could not be measured. Recurrent layers never are, nor "
            "are those inside a fused attention operator."
        )
    if kernels.integer_layers < kernels.layers:
        counts = listing([f"{count} {name}" for name, count in kernels.float.items()], 5)
        planned = [error.pair.layer.name for error in errors if "float" in error.pair.format]
        yield (
            f"{kernels.layers - kernels.integer_layers} of {kernels.layers} layers fall back to float ({counts})."
            + (f" The file leaves {listing(planned)} in float." if planned else "")
        )

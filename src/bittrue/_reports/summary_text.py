"""The summary as it is printed: one labelled row for each fact."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from bittrue._numerics.metrics import SQNR_LIMIT_DB
from bittrue._reports.text import bytes_text, labelled_lines, options_text, printable, ratio_text, stage_label
from bittrue._support.arrays import shape_text
from bittrue._support.errors import counted, listing, percent
from bittrue._tasks.registry import TASKS
from bittrue._tasks.task import Task
from bittrue._verification.loss import loss_text

if TYPE_CHECKING:
    from bittrue._backends.deployment import VerifiedBy
    from bittrue._reports.summary import OutputQuality, Summary, Tuning
    from bittrue._writers.c.files import Footprint

_MOST_ROWS = 4  # of one kind, so that the summary fits a screen
_NOTABLE_OPTIMISM = 1.1
_MOST_LAYERS = 16  # in the table of instructions


def summary_text(summary: Summary, *, with_warnings: bool) -> str:
    title = f"{summary.model}: {summary.weights} weights, {summary.activations} activations, effort {summary.effort}"
    rows = [
        ("Verdict", f"{summary.verdict}. {summary.verdict_reason}"),
        *(("Verified", verified_text(summary.verified_by, summary.runtime)),) * (summary.verified_by is not None),
        *_quality_rows(summary),
        *search_rows(summary),
        *(("Tuning", line) for line in (_tuning_lines(summary.tuning) if summary.tuning else ())),
        *_cost_rows(summary),
        *(("Budget", line) for line in (summary.budget.lines() if summary.budget else ())),
        *_npu_rows(summary),
        *_float_rows(summary),
        *_stage_rows(summary),
        *_method_rows(summary),
    ]
    if with_warnings:
        rows += [("Warning", warning) for warning in summary.warnings]
    return "\n".join([printable(title), "", *labelled_lines(rows)])


def _quality_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    # Outputs that are decoded together, as boxes and their scores are, share a row.
    groups: list[tuple[list[str], OutputQuality]] = []
    for name, quality in summary.outputs.items():
        shared = quality.task in TASKS and TASKS[quality.task].shares_summary_row
        same = [names for names, one in groups if shared and (one.task, one.metric) == (quality.task, quality.metric)]
        if same:
            same[0].append(name)
        else:
            groups.append(([name], quality))
    if len(groups) > _MOST_ROWS:
        groups.sort(key=lambda group: (group[1].task is None, group[1].sqnr_db))
    shown = _MOST_ROWS - (len(groups) > _MOST_ROWS)
    for names, quality in groups[:shown]:
        yield "Output", f"{listing(names)}: {_quality_text(quality)}"
        if quality.decoding is not None:
            yield "Output", f"read as {quality.decoding.text()}"
    if rest := groups[shown:]:
        yield "Output", f"{len(rest)} more, at {min(one.sqnr_db for _, one in rest):.1f} dB or better"
    score = next((one.score for one in summary.outputs.values() if one.score is not None), None)
    if summary.accuracy is not None:
        yield "Accuracy", f"{summary.accuracy.float_top1:.1%} -> {summary.accuracy.quantized_top1:.1%} top-1"
    elif score is not None:
        yield "Accuracy", f"{score.name} {score.float_value:.3f} -> {score.quantized_value:.3f}, against the labels"


def _quality_text(quality: OutputQuality) -> str:
    sqnr = "exact" if quality.sqnr_db >= SQNR_LIMIT_DB else f"SQNR {quality.sqnr_db:.1f} dB"
    if quality.task is None:
        return sqnr + ("" if quality.top1_agreement is None else f", top-1 agreement {quality.top1_agreement:.1%}")
    if quality.metric is None:
        return f"{quality.task}, not judged"
    figure = f"{quality.task}, {quality.metric.text()}"
    kind, holds_class_scores = TASKS.get(quality.task, Task), quality.top1_agreement is not None
    figure += f"; {sqnr}" if kind.has_meaningful_sqnr(holds_class_scores=holds_class_scores) else ""
    return figure + (f"; loses {loss_text(quality.loss.value, quality.loss.unit)}" if quality.loss else "")


def search_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    for attempt in summary.search:
        loss = f", loses {loss_text(attempt.loss.value, attempt.loss.unit)}" if attempt.loss else ""
        yield "Search", f"{attempt.change}: {attempt.verdict}{loss}{'; kept' * attempt.kept}"


def _tuning_lines(tuning: Tuning) -> Iterator[str]:
    trial = tuning.trials[tuning.chosen - 1]
    interval = "" if trial.interval is None else f" ± {trial.interval:.2g}"
    goals = [tuning.shown(tuning.goal)] if tuning.goal is not None else []
    goals += [bytes_text(tuning.max_bytes)] if tuning.max_bytes else []
    change = f"{tuning.baseline:.4g} -> {trial.score:.4g}, a drop of {trial.drop:.2g}{interval}"
    yield f"{tuning.metric} {tuning.shown(trial.score) if tuning.in_decibels else change}"
    outcome = f"{'met' if tuning.met else 'missed'} by trial {tuning.chosen} of {len(tuning.trials)}"
    yield f"goal of {' and '.join(goals)} {outcome}; {counted(tuning.metric_calls, 'metric call')}"
    yield from (
        f"{verb} {listing(names)}" for verb, names in (("raised", tuning.raised), ("lowered", tuning.lowered)) if names
    )


def _cost_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    size, speed, kernels = summary.size, summary.speed, summary.kernels
    change = ratio_text(size.float_bytes / size.quantized_bytes, "smaller", "larger")
    yield (
        "Size",
        f"{bytes_text(size.float_bytes)} -> {bytes_text(size.quantized_bytes)}, {change}; "
        f"{percent(size.integer_weight_share)} of weights are integers",
    )
    if speed is not None and speed.prefill and speed.decoding:
        for phase, what in ((speed.prefill, "prefill of"), (speed.decoding, "decoding one token after")):
            times = f"{_rounded(phase.float_ms)} ms -> {_rounded(phase.quantized_ms)} ms on one thread"
            yield "Speed", f"{what} {phase.tokens} tokens: {times}, {ratio_text(phase.speedup, 'faster', 'slower')}"
        before, after = (_rounded(1000 / time) for time in (speed.decoding.float_ms, speed.decoding.quantized_ms))
        yield "Speed", f"{before} -> {after} tokens a second"
    elif speed is not None:
        change = ratio_text(speed.speedup, "faster", "slower")
        times = f"{_rounded(speed.float_ms)} ms -> {_rounded(speed.quantized_ms)} ms on one thread"
        yield "Speed", f"{_which_format(summary)}{times}, {change}"
    for where, shares in (("integer", speed.integer_shares), ("float", speed.float_shares)) if speed else ():
        if shares:
            parts = ", ".join([f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005][:4])
            yield "Time", f"{sum(shares.values()):.0%} in {where}{': ' * bool(parts)}{parts}"
    if (cost := summary.footprint) is not None:
        yield from _footprint_rows(cost)
    for port in (port for port in summary.layouts if port.transposed):
        own = shape_text([port.shape[port.axes.index(axis)] for axis in range(len(port.axes))])
        axes = ", ".join(map(str, port.axes))
        yield "Layout", f"{port.name} is {shape_text(port.shape)}: the float model's {own} with its axes as {axes}"
    if kernels is not None:
        conversions = counted(kernels.conversions, "conversion")
        verb = "are planned" if summary.verified_by == "estimate" else "ran" if summary.verified_by else "run"
        yield ("Kernels", f"{kernels.integer_layers} of {kernels.layers} layers {verb} in integer; {conversions}")
        for kind, counts in (("integer", kernels.integer), ("float", kernels.float)):
            if counts:
                yield ("Kernels", f"{kind}: {listing([f'{count} {name}' for name, count in counts.items()], 6)}")


def _rounded(number: float) -> str:
    """To three digits, and without an exponent from a thousand on."""
    return f"{float(f'{number:.3g}'):,g}"


def _footprint_rows(cost: Footprint) -> Iterator[tuple[str, str]]:
    held = "with inputs and outputs" if cost.holds_input else "without the input, which you can feed by rows"
    memory = f"{bytes_text(cost.ram_bytes)} of RAM (the arena, {held})"
    yield "As C", f"{bytes_text(cost.flash_bytes)} of flash for constants, {memory}"
    yield "As C", f"{cost.macs:,} multiply-accumulates"
    if cost.by_rows:
        yield "As C", f"row by row, to fit the RAM: the first {counted(cost.by_rows, 'operation')}"
    if cost.slow_layers:
        yield "As C", f"in general loops, several times slower than the kernels: {listing(cost.slow_layers)}"
    if cost.instructions is None:
        return
    sizes = f"{bytes_text(cost.code_bytes or 0)} of code, {bytes_text(cost.stack_bytes or 0)} of stack"
    yield "As C", f"on {cost.cpu}: {cost.instructions:,} instructions (not cycles), {sizes}"
    if cost.cycles is not None:
        yield "As C", f"an estimated {cost.cycles:,} cycles, by Arm's timings and without wait states"
    costliest = sorted(enumerate(cost.layers), key=lambda entry: -entry[1].instructions)[:_MOST_LAYERS]
    width = max((len(layer.operator) for _, layer in costliest), default=0)
    yield "Layers", f"{'':<{width + 4}} {'instructions':>12} {'code':>8} {'flash':>8} {'RAM':>8}"
    for number, layer in sorted(costliest, key=lambda entry: entry[0]):
        sizes = " ".join(f"{bytes_text(size):>8}" for size in (layer.code_bytes, layer.flash_bytes, layer.ram_bytes))
        yield "Layers", f"{number:>3} {layer.operator:<{width}} {layer.instructions:>12,} {sizes}"
    if len(cost.layers) > _MOST_LAYERS:
        yield "Layers", f"and {len(cost.layers) - _MOST_LAYERS} with fewer instructions (see --json)"


def _npu_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    if (npu := summary.npu) is None:
        return
    left = listing([f"{count} {name}" for name, count in npu.cpu_operators.items()])
    placed = f"leaves {left} to the CPU" if npu.cpu_operators else "places every operator on it"
    yield "NPU", f"{npu.accelerator}: {npu.compiler} {placed}"
    if npu.cycles is not None:
        memory = f"{bytes_text(npu.sram_bytes or 0)} of SRAM and {bytes_text(npu.flash_bytes or 0)} of flash"
        yield "NPU", f"it estimates {npu.cycles:,} cycles, {memory}"


def _float_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    for reason, names in list(summary.left_in_float.items())[:_MOST_ROWS]:
        yield "In float", f"{listing(names, 2)}: {reason}"
    if len(summary.left_in_float) > _MOST_ROWS:
        yield "In float", f"more, for {len(summary.left_in_float) - _MOST_ROWS} other reasons (see --json)"


def _stage_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    width = max((len(stage_label(stage.name)) for stage in summary.stages), default=0)
    for stage in summary.stages:
        change = "out of time" if stage.out_of_time else "nothing to change"
        if stage.error_after is not None:
            change = f"-> {100 * stage.error_after:.3g}%, {'kept' if stage.kept else 'rolled back'}"
            change += "" if stage.judged_by == "noise" else f" by {stage.judged_by}"
        noise = f"noise {100 * stage.error_before:.3g}%{',' if stage.error_after is None else ''}"
        yield "Stages", f"{stage_label(stage.name):<{width}}  {noise} {change}, {stage.seconds:.1f} s"


def _method_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    samples = summary.samples
    if samples.calibration:
        held_out = f"{samples.verification:,} held out" if samples.held_out else "the same ones"
        if samples.shared:
            held_out = f"{samples.verification - samples.shared:,} held out and {samples.shared:,} of those"
        held_out = f"the {samples.verification:,} of the search" if summary.tuning else held_out
        guard = f", {samples.guard:,} to validate the stages" if samples.guard else " and validate the stages"
        uses = f"{samples.calibration:,} to calibrate{guard if summary.stages else ''}, {held_out} to verify"
        yield "Samples", uses + f"; {samples.scored:,} scored" * (samples.scored > samples.verification)
    if samples.optimism >= _NOTABLE_OPTIMISM:
        yield "Samples", f"the loss allows for {samples.optimism:.1f} times less noise on the calibration samples"
    if samples.passed_over:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in samples.passed_over.items())
        yield "Samples", f"passed over {counted(sum(samples.passed_over.values()), 'file')}: {reasons}"
    if summary.preprocessing:
        yield "Samples", f"read with {options_text(summary.preprocessing)}"
    yield from needs_rows(summary)
    yield (
        "Run",
        f"{summary.seconds:.1f} s; target {summary.target}{'' if summary.verified_by else f', on {summary.runtime}'}",
    )


def needs_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    if summary.minimum_runtime:
        providers = " and ".join(summary.integer_providers)
        where = (
            f"; in integer on its provider{'s' * (len(summary.integer_providers) > 1)} {providers}" if providers else ""
        )
        yield "Needs", f"{_which_format(summary)}{summary.minimum_runtime} or newer{where}"
    if summary.contrib_operators:
        yield "Needs", f"its own operators (com.microsoft): {listing(summary.contrib_operators)}"


def verified_text(verified_by: VerifiedBy | None, runtime: str) -> str:
    return {
        "file": f"the written file ran on {runtime}",
        "reference": f"by {runtime}, which has the same bits as the written file",
        "estimate": f"an estimate: the target's runtime did not run, and {runtime} stood in",
        None: "nothing was run",
    }[verified_by]


def _which_format(summary: Summary) -> str:
    """Latency and the oldest runtime are those of the .tflite file, also where the model is written as C."""
    return "" if summary.formats_run is None else "as TFLite: "

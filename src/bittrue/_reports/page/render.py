"""The report as one HTML file that needs no network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

from bittrue._inspection.layer_errors import LayerError
from bittrue._numerics.metrics import Energy
from bittrue._reports.page.charts import Axis, Histograms
from bittrue._reports.page.pictures import worst_pictures
from bittrue._reports.run.verdict import Verdict
from bittrue._reports.summary import Accuracy, OutputQuality, Size, Speed, Summary
from bittrue._reports.tabular.tables import ReportTable
from bittrue._reports.text import bytes_text, printable, ratio_text, stage_label
from bittrue._verification.judging import Judgement
from bittrue._verification.scoring import metric_text

_MOST_HISTOGRAMS, _MOST_METRICS = 12, 3
_CEILING_DB = 80.0  # so that an exact layer does not stretch the chart


@dataclass(frozen=True)
class Page:
    title: str
    verdict: Verdict
    verified: str
    outputs: Mapping[str, OutputQuality]
    accuracy: Accuracy | None
    size: Size
    speed: Speed | None
    findings: Sequence[str]
    errors: Sequence[LayerError]
    tables: Sequence[ReportTable]
    summary: Summary | None
    judgement: Judgement

    def html(self) -> str:
        import jinja2

        text = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
        environment = jinja2.Environment(
            autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
        )
        environment.filters.update(plain=printable, stage_label=stage_label)
        points = [
            (
                error.pair.layer.name,
                min(error.energy.sqnr_db, _CEILING_DB),
                min(Energy(1, error.own or 0).sqnr_db, _CEILING_DB),
            )
            for error in self.errors
        ]
        tuning = self.summary.tuning if self.summary else None
        trials = tuning.trials if tuning else []
        timed = tuning is not None and tuning.objective == "latency" and all(trial.latency_ms for trial in trials)
        costs = [(trial.latency_ms or 0) if timed else trial.bytes / 1000 for trial in trials]
        return environment.from_string(text).render(
            page=self,
            cards=list(self._cards()),
            advice=list(dict.fromkeys([*(self.summary.warnings if self.summary else ()), *self.findings])),
            pictures=list(worst_pictures(self.judgement.worst, bgr=self.judgement.preprocessing.channels == "bgr")),
            points=points,
            decibels=Axis.over([value for _, *values in points for value in values]),
            histograms=[
                Histograms.of(error)
                for error in sorted(self.errors, key=lambda error: -(error.own or 0))[:_MOST_HISTOGRAMS]
            ],
            stages=self.summary.stages if self.summary else [],
            tuning=tuning,
            costs=costs,
            cost_title="latency in ms" if timed else "size in kB",
            cost_axis=Axis.over(costs),
            score_axis=Axis.over(
                [*(trial.score for trial in trials), *([tuning.goal] if tuning and tuning.goal is not None else [])]
            ),
        )

    def _cards(self) -> Iterator[tuple[str, str, str]]:
        """The headline cards, each with a label, a figure and a line of detail."""
        size, speed, accuracy = self.size, self.speed, self.accuracy
        if accuracy is not None:
            before, after = accuracy.float_top1, accuracy.quantized_top1
            yield "Accuracy", f"{after:.1%}", f"{100 * (after - before):+.1f} points against {before:.1%} in float"
        judged = {(one.task, one.metric.text()): (name, one) for name, one in self.outputs.items() if one.metric}
        for name, quality in list(judged.values())[:_MOST_METRICS]:
            assert quality.metric is not None
            metric, score = quality.metric, quality.score
            value, low, high = (metric_text(metric.name, one) for one in (metric.value, metric.low, metric.high))
            yield f"{quality.task}".capitalize(), value, f"{metric.name} of {name} against float; {low} to {high}"
            if score is not None and accuracy is None:
                detail = f"{score.name}, against {score.float_value:.3f} in float"
                yield "With labels", f"{score.quantized_value:.3f}", detail
        if self.outputs and not judged:
            name, worst = min(self.outputs.items(), key=lambda item: item[1].sqnr_db)
            agreement = "" if worst.top1_agreement is None else f"; top-1 agreement {worst.top1_agreement:.1%}"
            yield "Fidelity", f"{worst.sqnr_db:.1f} dB", f"SQNR of {name}{agreement}"
        change = ratio_text(size.float_bytes / size.quantized_bytes, "smaller", "larger")
        yield "Size", change, f"{bytes_text(size.float_bytes)} to {bytes_text(size.quantized_bytes)}"
        if speed is not None:
            times = f"{speed.float_ms:.3g} ms to {speed.quantized_ms:.3g} ms on one thread"
            yield "Speed", ratio_text(speed.speedup, "faster", "slower"), times

"""What the user gets back for a Hugging Face folder."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._hub.generation.comparison import OUTPUT, GeneratedText
from bittrue._hub.output.writing import replacing_folder
from bittrue._numerics.metrics import Energy
from bittrue._pipeline.result import Result
from bittrue._reports.run.verdict import advice_for, verdict_of
from bittrue._reports.summary import OutputQuality, Summary
from bittrue._reports.summary_text import needs_rows, search_rows
from bittrue._reports.text import bytes_text, labelled_lines, printable, ratio_text
from bittrue._support.errors import InputError, listing
from bittrue._support.files.output import StrPath
from bittrue._support.files.private_paths import without_folders
from bittrue._verification.verdict import GRADES, Finding

_MOST_LISTED = 20  # of the files that were left out


class FolderResult(Result):
    """A result for each model of a folder. `summary` and `formats` are those of the model with the worst verdict."""

    def __init__(self, folder: ModelFolder, parts: Mapping[str, Result], lacks: Mapping[str, str]) -> None:
        """`lacks` says why a model had no samples."""
        self._folder, self._parts = folder, dict(parts)
        self._generated: GeneratedText | None = None
        for name, part in parts.items():
            lack = [f"The samples do not feed this model. {lacks[name]}"] if name in lacks else []
            part._summary = replace(part.summary, model=name, warnings=[*lack, *part.summary.warnings])
        worst = max(parts.values(), key=lambda part: _standing(part.summary))
        super().__init__(worst._state, worst._recipe, worst.summary, worst._sources)
        self._process = worst._process

    @property
    def files(self) -> dict[str, Result]:
        """By each model's path inside the folder."""
        return dict(self._parts)

    def _add_generation(self, generated: GeneratedText, finding: Finding, *, may_withhold: bool) -> None:
        """Add the comparison of generated text. If it is conclusive, it overrules the single models' verdicts."""
        self._generated, metric = generated, generated.metric
        sqnr_db = Energy(1, metric.value if metric else 0).sqnr_db
        quality = OutputQuality(
            sqnr_db, None, finding.task.name if finding.task else None, metric, generated.score, generated.loss
        )
        summary = replace(self._summary, outputs=self._summary.outputs | {OUTPUT: quality})
        if finding.grade != "unknown":
            verdict = verdict_of(finding, advice_for(finding, [finding], (), was_searched=False))
            summary = replace(summary, verdict=verdict.grade, verdict_reason=verdict.reason)
        self._summary = replace(summary, withheld=may_withhold and summary.verdict == "broken")

    def _figures(self) -> dict[str, Any]:
        return {
            "verdict": self.summary.verdict,
            "verdict_reason": self.summary.verdict_reason,
            "total_size": dict(zip(("float_bytes", "quantized_bytes"), self._total_bytes(), strict=True)),
            "generation": self._generated and asdict(self._generated),
            "files": {name: part.summary.to_dict() for name, part in self._parts.items()},
        }

    def _total_bytes(self) -> tuple[int, int]:
        sizes = [part.summary.size for part in self._parts.values()]
        return sum(size.float_bytes for size in sizes), sum(size.quantized_bytes for size in sizes)

    def _text(self) -> str:
        left = [("Left out", listing(self._folder.left_out, _MOST_LISTED))] if self._folder.left_out else []
        if len(self._parts) == 1:
            return "\n\n".join([self.summary.text(with_warnings=False), *labelled_lines(left)])
        summary, (before, after) = self.summary, self._total_bytes()
        rows = [("Verdict", f"{summary.verdict}. {summary.verdict_reason}")]
        if self._generated is not None:
            rows += [
                ("Generated", self._generated.text()),
                *search_rows(summary),
                ("Speed", self._generated.speed.text()),
            ]
        change = ratio_text(before / after, "smaller", "larger")
        rows.append(("Size", f"{bytes_text(before)} -> {bytes_text(after)}, {change}"))
        rows += [("Models", _model_text(part.summary, is_judged=not self._generated)) for part in self._parts.values()]
        rows += dict.fromkeys(row for part in self._parts.values() for row in needs_rows(part.summary))
        title = f"{without_folders(self._folder.name)}: {len(self._parts)} models, effort {summary.effort}"
        return "\n".join([printable(title), "", *labelled_lines(rows + left)])

    def export(self, path: StrPath, *, force: bool = False) -> None:
        """Write a folder with the layout of the float one, whole or not at all. `NAME.onnx` gets the model alone.

        An existing folder must be empty or an unedited result, unless `force` is set.
        """
        if Path(path).suffix.lower() == ".onnx":
            require_one_model(self._folder, Path(path))
            return super().export(path, force=force)
        self._refuse_broken(Path(path), force=force)
        with replacing_folder(Path(path), self._folder, self._figures(), self._inputs, force=force) as draft:
            for name, part in self._parts.items():
                part._backend.export(part._state, draft / name)
        return None

    def save(self, path: StrPath) -> None:
        require_one_model(self._folder, Path(path))
        super().save(path)


def require_one_model(folder: ModelFolder, path: Path) -> None:
    if len(folder.models) > 1:
        raise InputError(
            f"Cannot write {path}: it holds one model, and {folder.name} has {listing(folder.models, 4)}. "
            "Write a folder, or name one of those files as the model."
        )


def _model_text(summary: Summary, *, is_judged: bool) -> str:
    parts = [summary.verdict] * is_judged + [bytes_text(summary.size.quantized_bytes)]
    if (kernels := summary.kernels) is not None:
        parts.append(f"{kernels.integer_layers} of {kernels.layers} layers in integer")
    if (speed := summary.speed) is not None:
        parts.append(ratio_text((speed.decoding or speed).speedup, "faster", "slower"))
    return f"{summary.model}: {', '.join(parts)}"


def _standing(summary: Summary) -> tuple[int, float]:
    return GRADES.index(summary.verdict), -min((output.sqnr_db for output in summary.outputs.values()), default=0)

"""Apply --start-at and --stop-at to a model of any format."""

from collections.abc import Sequence
from dataclasses import replace

from bittrue._graph.core.cuts import cut_model
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite.file import read_tflite

CutOption = str | Sequence[str] | None


def names_of(option: CutOption) -> list[str]:
    return [option] if isinstance(option, str) else list(option or ())


def cut_source(source: SourceModel, start_at: CutOption, stop_at: CutOption) -> SourceModel:
    starts, stops = names_of(start_at), names_of(stop_at)
    if not starts and not stops:
        return source
    if source.tflite:
        return read_tflite(source.tflite, starts, stops)
    return replace(source, model=cut_model(source.model, starts, stops), converted=True)

"""Samples as plain arrays, for workers that share no files with us."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.samples.samples import Samples
from bittrue._data.sources.columns import Column
from bittrue._support.arrays import Array


@dataclass(frozen=True)
class PackedSamples:
    """Rows keep their numbers, since those seed the random draws from each sample."""

    inputs: Sequence[ModelInput]
    arrays: Mapping[str, Mapping[int, Array]]
    lengths: Mapping[str, int | None]
    starts: Mapping[str, frozenset[int]]
    names: Mapping[int, str]
    labels: Array | None
    preprocessing: Preprocessing
    state_map: Mapping[str, str]

    @classmethod
    def of(cls, samples: Samples) -> Self:
        columns = samples.columns
        return cls(
            samples.inputs,
            {name: {row: column.read(row) for row in samples.rows} for name, column in columns.items()},
            {name: column.length for name, column in columns.items()},
            {name: column.starts for name, column in columns.items()},
            {row: samples.name(row) for row in samples.rows},
            samples.labels,
            replace(samples.preprocessing, preprocess=None),  # it has run, and may not travel
            samples.state_map,
        )

    def unpack(self) -> Samples:
        first = next(iter(self.names))

        def column(name: str) -> Column:
            rows = self.arrays[name]
            return Column(
                self.lengths[name],
                lambda row: rows.get(row, rows[first]),
                lambda row: self.names.get(row, ""),
                starts=self.starts[name],
            )

        return Samples(
            self.inputs, {name: column(name) for name in self.arrays}, self.labels, self.preprocessing, self.state_map
        ).select(list(self.names))

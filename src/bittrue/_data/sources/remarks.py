"""Skipped files and other notes on how the data was read, for the summary."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from bittrue._support.errors import counted, listing

# As in most folders, so no cause for a warning.
HIDDEN, DOCUMENT, ANNOTATIONS = "hidden", "a README or licence", "annotations of the pictures"


@dataclass(frozen=True)
class Remarks:
    passed_over: Mapping[str, str] = field(default_factory=dict)  # the reason, by file
    notes: tuple[str, ...] = ()

    def merge(self, other: Self) -> Self:
        return type(self)({**self.passed_over, **other.passed_over}, tuple(dict.fromkeys(self.notes + other.notes)))

    def counts(self) -> dict[str, int]:
        return {reason: len(files) for reason, files in self._by_reason().items()}

    def warnings(self) -> Iterator[str]:
        for reason, files in self._by_reason().items():
            if reason not in (HIDDEN, DOCUMENT, ANNOTATIONS):
                yield f"Passed over {counted(len(files), 'file')} ({reason}): {listing(files)}."
        yield from self.notes

    def _by_reason(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file, reason in self.passed_over.items():
            files[reason].append(file)
        return files

"""A result's use of flash and RAM, against the budgets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from bittrue._backends.deployment import MemoryUse
from bittrue._reports.text import bytes_text
from bittrue._support.errors import counted, listing


@dataclass(frozen=True)
class Budget:
    max_flash: int | None
    max_ram: int | None
    flash_bytes: int
    ram_bytes: int
    met: bool
    narrowed_weights: dict[str, str]  # the new format, by layer
    narrowed_activations: list[str]  # the operators that went down to int8

    def with_use(self, use: MemoryUse) -> Self:
        changed = replace(self, flash_bytes=use.flash_bytes, ram_bytes=use.ram_bytes)
        return replace(changed, met=all(used <= most for _, used, most in changed._limits()))

    def lines(self) -> Iterator[str]:
        for what, used, most in self._limits():
            yield f"{what} {bytes_text(used)} of {bytes_text(most)}, {'met' if used <= most else 'missed'}"
        for form in dict.fromkeys(self.narrowed_weights.values()):
            names = [name for name, one in self.narrowed_weights.items() if one == form]
            yield f"{form} weights in {counted(len(names), 'layer')}: {listing(names, 2)}"
        if names := self.narrowed_activations:
            yield f"int8 activations in {counted(len(names), 'operator')}: {listing(names, 2)}"

    def warnings(self) -> Iterator[str]:
        remedies = {"flash": "a model with fewer weights", "RAM": "a smaller input, or fewer channels in early layers"}
        for what, used, most in self._limits():
            if used > most:
                yield (
                    f"The model needs {used:,} bytes of {what} even at the narrowest widths, and the budget is "
                    f"{most:,}. It takes {remedies[what]}."
                )

    def _limits(self) -> Iterator[tuple[str, int, int]]:
        for what, used, most in (("flash", self.flash_bytes, self.max_flash), ("RAM", self.ram_bytes, self.max_ram)):
            if most is not None:
                yield what, used, most

"""One row of the table of options."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bittrue._support.errors import InputError, suggest


@dataclass(frozen=True)
class Option:
    """A flag `--name-with-dashes`, and the keyword `name_with_dashes` of the public function of each command."""

    name: str
    metavar: str | None  # None for a switch
    help: str
    commands: tuple[str, ...]
    kind: Any = str  # of its value on the command line; a list if it can be repeated
    flags: tuple[str, ...] = ()  # where they do not follow from the name
    required: bool = False
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    above: float | None = None  # a minimum that is itself too little
    is_keyword: bool = True  # False if only the command line has it

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def check(self, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"There is no {self.name} {value!r}. {suggest(str(value), self.choices)}")
        if self.minimum is not None and not (isinstance(value, Integral) and int(value) >= self.minimum):
            raise InputError(f"{self.flag} cannot be {value!r}. Give a whole number from {self.minimum} up.")
        if self.above is not None and not (isinstance(value, Real) and float(value) > self.above):
            raise InputError(f"{self.flag} cannot be {value!r}. Give a number above {self.above:g}.")

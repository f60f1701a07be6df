"""`--max-drop`: the loss up to which a result is good."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from bittrue._numerics.metrics import noise_ratio
from bittrue._support.errors import InputError
from bittrue._tasks.common.loss_scorer import LossUnit

DEFAULT_LOSS: dict[LossUnit, float] = {"share": 0.01, "db": 0.1}
_LEAST_SQNR_DB = 6.0  # nobody wants an SQNR under this, or would give up more of a PSNR
_NUMBER = r"([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)\s*(%|db|)"


@dataclass(frozen=True)
class MaxDrop:
    """A `level` is a least SQNR, and its number the noise-to-signal ratio. `db` is a loss of PSNR."""

    number: float = DEFAULT_LOSS["share"]
    form: Literal["relative", "absolute", "db", "level"] = "relative"

    @classmethod
    def parse(cls, given: str | float | None) -> Self:
        if given is None:
            return cls()
        if (found := re.fullmatch(_NUMBER, str(given).lower().strip())) is None:
            raise InputError(
                f"The drop cannot be {given!r}. Give a relative one such as 1%, an absolute one such as 0.01, or for "
                "pictures one such as 0.1dB."
            )
        number = float(found[1])
        if found[2] == "db":
            return cls(number, "db") if number < _LEAST_SQNR_DB else cls(noise_ratio(number), "level")
        return cls(number / 100) if found[2] else cls(number, "absolute")

    def allowed(self, unit: LossUnit, float_score: float | None = None) -> float:
        """Between units, the defaults count as equal. Without labels, the float score is taken to be one."""
        if self.form == "absolute":
            return self.number / (float_score or 1) if unit == "share" else self.number
        return self.number / DEFAULT_LOSS["db" if self.form == "db" else "share"] * DEFAULT_LOSS[unit]

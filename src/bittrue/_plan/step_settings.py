"""The `[steps]` table of a recipe. It is declared below the steps, since planning and fitting read it too."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, PositiveInt, model_validator

from bittrue._plan.settings_table import SettingsTable

_Positive = Annotated[float, Field(gt=0)]
_Fraction = Annotated[float, Field(ge=0, le=1)]


class StepSettings(SettingsTable):
    """In TOML, `step = false` is short for a table with `enabled = false`."""

    enabled: bool | None = None  # None leaves it to the effort

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: object) -> object:
        if isinstance(value, bool):
            return {"enabled": value}
        return {"enabled": True, **value} if isinstance(value, Mapping) else value


class Outliers(StepSettings):
    ratio: Annotated[float, Field(gt=1)] = 4.0  # of an outlier's peak to the others', which costs those two bits


class Equalization(StepSettings):
    iterations: PositiveInt = 4


class Ssd(StepSettings):
    iterations: PositiveInt = 3
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.8
    channel_ratio: _Fraction = 0.5
    samples: PositiveInt = 16


class Dynamic(StepSettings):
    sqnr: _Positive = 36.0  # heuristic


class PerToken(StepSettings):
    sqnr: _Positive = 28.0  # tried on MiniLM, for its speed, and on Whisper-tiny


class Smoothing(StepSettings):
    strengths: Annotated[tuple[_Fraction, ...], Field(min_length=1)] = (0.2, 0.35, 0.5, 0.65, 0.8)


class MixedPrecision(StepSettings):
    sqnr: Annotated[float, Field(gt=0, le=100)] = 25.0  # heuristic


class Clipping(StepSettings):
    sqnr: _Positive | None = None  # None leaves it to the target


class CompensatedRounding(StepSettings):
    damping: _Positive = 0.01  # as in GPTQ
    patches: PositiveInt = 4000


class MixedWidths(StepSettings):
    share: Annotated[float, Field(gt=0, le=1)] | None = None  # of the 4-bit weights; None leaves it to the model


class BiasCorrection(StepSettings):
    measured: bool | None = None  # None leaves it to the effort


class Reconstruction(StepSettings):
    steps: PositiveInt = 1500
    batch: PositiveInt | None = None  # None fits it to the size of a sample
    block_layers: PositiveInt = 3
    drop: Annotated[float, Field(ge=0, lt=1)] = 0.5  # as in QDrop
    time_budget: _Positive | None = None
    device: str | None = None


class Steps(SettingsTable):
    outliers: Outliers = Outliers.model_construct()
    wide_ranges: StepSettings = StepSettings.model_construct()
    equalization: Equalization = Equalization.model_construct()
    ssd: Ssd = Ssd.model_construct()
    dynamic: Dynamic = Dynamic.model_construct()
    smoothing: Smoothing = Smoothing.model_construct()
    per_token: PerToken = PerToken.model_construct()
    care: MixedPrecision = MixedPrecision.model_construct()
    clipping: Clipping = Clipping.model_construct()
    type_mix: StepSettings = StepSettings.model_construct()
    rounding: CompensatedRounding = CompensatedRounding.model_construct()
    mixed_widths: MixedWidths = MixedWidths.model_construct()
    bias_correction: BiasCorrection = BiasCorrection.model_construct()
    reconstruction: Reconstruction = Reconstruction.model_construct()

"""Recipes: the user's quantization settings, independent of the target. Read from TOML or a mapping."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic import model_validator as validates

from bittrue._numerics.block_types import BLOCK_TYPES, MIXES
from bittrue._numerics.ranges import RangeName
from bittrue._numerics.rounding import Rounding
from bittrue._plan.settings_table import SettingsTable, explain_error
from bittrue._plan.step_settings import Steps
from bittrue._support import limits
from bittrue._support.errors import InputError, listing, one_line
from bittrue._support.files.output import StrPath
from bittrue._support.files.reading import read_text
from bittrue._support.sizes import parse_bytes

RECIPE_VERSION = 1
RecipeSource = StrPath | Mapping[str, Any]


def _format_name(name: str) -> str:
    name = name.strip().lower()
    width = re.fullmatch(r"int([0-9]{1,2})", name)
    if name not in ("float", "dynamic", *BLOCK_TYPES, *MIXES) and not (width and 2 <= int(width[1]) <= 32):
        raise ValueError(
            f"{name!r} is not a format. Use int8, another intN from int2 to int32, float or dynamic; or for GGUF q4_0, "
            "iq4_nl, q4_k_m, q5_k_m, q6_k or q8_0"
        )
    return name


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


_Patterns = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class _FormatSettings(SettingsTable):
    format: Annotated[str, AfterValidator(_format_name)] = "int8"
    power_of_two: bool = False
    rounding: Rounding = Rounding.HALF_EVEN
    min_qsnr: float | None = None

    @property
    def wanted_qsnr(self) -> float | None:
        """`min_qsnr`, unless a format is stated."""
        return None if "format" in self.model_fields_set else self.min_qsnr

    @property
    def description(self) -> str:
        return self.format if self.wanted_qsnr is None else f"{self.wanted_qsnr:g} dB"

    @property
    def bits(self) -> int | None:
        """None for float and for dynamic quantization."""
        if self.is_block_type:
            return BLOCK_TYPES[MIXES.get(self.format, self.format)].bits
        return int(self.format.removeprefix("int")) if self.format.startswith("int") else None

    @property
    def is_block_type(self) -> bool:
        return self.format in BLOCK_TYPES or self.format in MIXES


class Weights(_FormatSettings):
    granularity: Literal["channel", "tensor"] = "channel"
    block: Literal[0, 16, 32, 64, 128, 256] | None = None  # of matrices beside float activations; 0 for none
    symmetric: bool = True
    narrow: bool = True
    range: Literal["auto", "minmax", "mse"] = "auto"

    @validates(mode="after")
    def _is_static(self) -> Self:
        if self.format == "dynamic":
            raise ValueError("only activations can be dynamic")
        return self


class Activations(_FormatSettings):
    symmetric: bool = False
    narrow: bool = False
    granularity: Literal["row", "tensor"] = "row"  # of dynamic matrix products
    range: RangeName = "mse"
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.99


def is_default_int8(weights: Weights, activations: Activations) -> bool:
    """Whether the settings leave the choice of static or dynamic ranges open."""
    return not activations.model_fields_set and weights.bits == 8 and weights.symmetric and not weights.block


class Rule(SettingsTable):
    name: _Patterns = ()
    op: _Patterns = ()
    skip: bool | None = None
    weights: Weights = Weights()
    activations: Activations = Activations()

    @validates(mode="after")
    def _selects_something(self) -> Self:
        if not self.name and not self.op:
            raise ValueError("a rule needs `name` or `op` to say which operators it is for")
        return self


class GuardSettings(SettingsTable):
    tolerance: Annotated[float, Field(gt=0)] = 1.0
    watch: _Patterns = ()


_PortType = Literal["int8", "uint8", "int16", "float32"]
_Bytes = Annotated[int, BeforeValidator(parse_bytes)]


class DeviceSettings(SettingsTable):
    """For the targets that write TFLite or C. None leaves it to the target."""

    integer_only: bool | None = None
    input_type: _PortType | None = None
    output_type: _PortType | None = None
    cpu: str | None = None  # the emulated core on which the C is verified
    library: bool | None = None
    class_names: tuple[str, ...] = ()
    accelerator: str | None = None
    max_flash: _Bytes | None = None
    max_ram: _Bytes | None = None
    budget_for: Literal["c", "tflite"] = "c"  # the form of the model that the two budgets are for
    file_format: Literal["c", "tflite", "cc"] | None = None  # that will be written; it overrules `budget_for`


class Recipe(SettingsTable):
    version: int = RECIPE_VERSION
    weights: Weights = Weights()
    activations: Activations = Activations()
    rule: tuple[Rule, ...] = ()
    steps: Steps = Steps()
    guard: GuardSettings = GuardSettings()
    device: DeviceSettings = DeviceSettings()

    @property
    def stated_activations(self) -> list[Activations]:
        """The general settings, and those under each rule."""
        return [self.activations, *(self.activations.overlaid(rule.activations) for rule in self.rule)]

    @property
    def widest_activations(self) -> int:
        """In bits; zero if all are float."""
        return max(one.bits or 0 for one in self.stated_activations)

    @property
    def states_formats(self) -> bool:
        """Whether the user said anything of how weights or activations are quantized."""
        tables = [
            self.weights,
            self.activations,
            *(one for rule in self.rule for one in (rule.weights, rule.activations)),
        ]
        return any(table.model_fields_set for table in tables)

    @property
    def allows_dynamic_start(self) -> bool:
        return self.steps.dynamic.enabled is not False and is_default_int8(self.weights, self.activations)

    def to_dict(self) -> dict[str, Any]:
        return {**self.model_dump(mode="json", exclude_unset=True), "version": RECIPE_VERSION}

    def with_options(
        self, weights: str | None, activations: str | None, skip: str | Sequence[str], min_qsnr: float | None
    ) -> "Recipe":
        """Options override the recipe's model-wide formats, and their skips come after its rules."""
        tables, patterns = self.to_dict(), [skip] if isinstance(skip, str) else skip
        for key, name in (("weights", weights), ("activations", activations)):
            if name is not None:
                tables[key] = {**tables.get(key, {}), "format": name}
            if min_qsnr is not None:
                tables[key] = {**tables.get(key, {}), "min_qsnr": min_qsnr}
        tables["rule"] = [*tables.get("rule", []), *({"name": pattern, "skip": True} for pattern in patterns)]
        return _validated(tables, "the options")

    def with_device(self, **options: Any) -> "Recipe":
        given = {key: value for key, value in options.items() if value is not None}
        tables = self.to_dict()
        return _validated(tables | {"device": {**tables.get("device", {}), **given}}, "the options") if given else self


def with_training_options(recipe: Recipe, time_budget: float | None, device: str | None) -> Recipe:
    """Set these options of block reconstruction, without enabling it."""
    given = {key: value for key, value in (("time_budget", time_budget), ("device", device)) if value is not None}
    tables = recipe.to_dict()
    steps = tables.get("steps", {})
    settings = {"enabled": None, **steps.get("reconstruction", {}), **given}
    return _validated(tables | {"steps": {**steps, "reconstruction": settings}}, "the options") if given else recipe


def read_recipe(source: RecipeSource | None) -> Recipe:
    if source is None or isinstance(source, Mapping):
        return _validated(source or {}, "the recipe")
    path = Path(source)
    try:
        tables = _in_lower_case(tomllib.loads(read_text(path, "a recipe", limits.RECIPE_BYTES)), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"The recipe {path} is not valid TOML: {one_line(error)}. Correct that line.") from error
    return _validated(tables, f"the recipe {path}")


def _in_lower_case(value: Any, path: Path, key: str = "") -> Any:
    """Lower the case of keys and values, except for names from the model."""
    if isinstance(value, dict):
        lowered = {name.lower(): _in_lower_case(entry, path, name.lower()) for name, entry in value.items()}
        if len(lowered) < len(value):
            raise InputError(
                f"In the recipe {path}, two of the keys {listing(list(value), 8)} differ only in case. Keep one."
            )
        return lowered
    if isinstance(value, list):
        return [_in_lower_case(entry, path, key) for entry in value]
    return value.lower() if isinstance(value, str) and key not in ("name", "op", "watch") else value


def _validated(tables: Mapping[str, Any], where: str) -> Recipe:
    version = tables.get("version", RECIPE_VERSION)
    if version != RECIPE_VERSION:
        raise InputError(
            f"In {where}, version is {version!r}, and this release reads version {RECIPE_VERSION}. "
            "Correct it, or upgrade Bittrue."
        )
    try:
        return Recipe.model_validate(tables)
    except ValidationError as error:
        raise InputError(f"In {where}, {explain_error(Recipe, error)}") from error

"""The base class of a recipe's tables, and the messages for their validation errors."""

from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from bittrue._support.errors import suggest


class SettingsTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    def overlaid(self, other: Self) -> Self:
        """These settings, with those that `other` states on top."""
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})


def explain_error(root: type[BaseModel], error: ValidationError) -> str:
    problem = error.errors()[0]
    location = problem["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if problem["type"] == "extra_forbidden":
        table: Any = root
        for part in location[:-1]:
            table = get_args(table)[0] if isinstance(part, int) else table.model_fields[part].annotation
        return f"{key} is not a known key. {suggest(str(location[-1]), table.model_fields)}"
    if problem["type"] == "value_error":
        return f"{key} is wrong: {problem['ctx']['error']}."
    if location == ("rule",):
        return "rule must be a list of tables. Start each with [[rule]]."
    wanted = "Input should be a table" if problem["type"] == "model_type" else problem["msg"]
    return f"{key} is {problem['input']!r}. {wanted.replace('Input', 'It')}."

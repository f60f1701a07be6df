"""Typed facts attached to a model, node or value.

They live in `onnx_ir`'s `meta`, so they survive `clone` and `extract` but never reach a protobuf or a written model.
A stored format keeps them as JSON, through `dump_annotations` and `restore_annotations`.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import onnx_ir as ir
from pydantic import ConfigDict, TypeAdapter, ValidationError

from bittrue._graph.core.access import all_nodes, all_values, name_of
from bittrue._support.errors import InputError, one_line

T = TypeVar("T")
Annotatable = ir.Model | ir.Node | ir.Value

_JSON = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")


@dataclass(frozen=True)
class Annotation(Generic[T]):
    """A typed key, such as `FLOAT_REASON = Annotation("float_reason", str)`.

    The type can be anything that pydantic turns into JSON, including nested dataclasses. Clones share a value, so
    replace it rather than change it. The name and the fields are stored in run files: to change them, add a migration.
    """

    name: str
    kind: type[T]

    def get(self, item: Annotatable) -> T | None:
        meta = _meta(item)
        if (entry := meta.get(self.name)) is None:
            return None
        if isinstance(entry, _Restored):
            entry = meta[self.name] = _Typed(self, self._parse(entry.stored))
        value: T = entry.value
        return value

    def set(self, item: Annotatable, value: T) -> None:
        _meta(item)[self.name] = _Typed(self, value)

    def _parse(self, stored: Any) -> T:
        try:
            return self._adapter.validate_json(json.dumps([stored]))[0]
        except ValidationError as error:
            raise InputError(
                f"The stored annotation {self.name!r} is damaged ({one_line(error, 200)}). Quantize the model again."
            ) from error

    @cached_property
    def _adapter(self) -> TypeAdapter[list[T]]:
        # In a list, because pydantic takes no configuration for a bare dataclass.
        return TypeAdapter(list[self.kind], config=_JSON)  # type: ignore[name-defined]


@dataclass(frozen=True)
class _Typed:
    key: Annotation[Any]
    value: Any

    @property
    def stored(self) -> Any:
        return json.loads(self.key._adapter.dump_json([self.value]))[0]


@dataclass(frozen=True)
class _Restored:
    """JSON that is parsed on first use, since the module that declares its key may not be imported yet."""

    stored: Any


def dump_annotations(model: ir.Model) -> dict[str, Any]:
    """As JSON: `{"model" | "nodes" | "values": {item's name: {annotation's name: value}}}`. Names must be unique."""
    dumped: dict[str, Any] = {}
    for group, name, item in annotatable_items(model):
        for key, entry in _meta(item).items():
            if isinstance(entry, _Typed | _Restored):
                dumped.setdefault(group, {}).setdefault(name, {})[key] = entry.stored
    return dumped


def restore_annotations(model: ir.Model, dumped: Mapping[str, Any]) -> None:
    for group, name, item in annotatable_items(model):
        for key, stored in dumped.get(group, {}).get(name, {}).items():
            _meta(item)[key] = _Restored(stored)


def annotatable_items(model: ir.Model) -> Iterator[tuple[str, str, Annotatable]]:
    """The model, its nodes and its values, each with its group and name in the stored form."""
    yield "model", "", model
    yield from (("nodes", name_of(node), node) for node in all_nodes(model.graph))
    yield from (("values", name_of(value), value) for value in all_values(model))


def _meta(item: Annotatable) -> Any:
    """`Model.clone` keeps only the graph's `meta`, not the model's."""
    return item.graph.meta if isinstance(item, ir.Model) else item.meta

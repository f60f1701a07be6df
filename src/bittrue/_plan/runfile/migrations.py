"""All that is known of run files of versions 1 and 2. They are upgraded in memory, one version at a time."""

import json
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from bittrue._graph.core.annotations import annotatable_items

_DYNAMIC_REASON = "no one range suits all of its inputs"

# The annotation that replaces each key of `metadata_props`, and how its text becomes that annotation's JSON.
_ANNOTATIONS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "bittrue.device": ("device", json.loads),
    "bittrue.edge": ("edge", bool),
    "bittrue.fixed_switches": ("fixed_switches", json.loads),
    "bittrue.float": ("float_reason", str),
    "bittrue.former_names": ("former_names", json.loads),
    "bittrue.former_type": ("former_type", str),
    "bittrue.fused_lstm": ("fused_lstm", json.loads),
    "bittrue.integer": ("stays_integer", bool),
    "bittrue.wide": ("wide", str),
}


def migrate(index: dict[str, Any], model: ir.Model) -> None:
    """Upgrade the content of run.json and the graph, in place."""
    if index["version"] < 2:
        _to_version_2(index)
    if index["version"] < 3:
        _to_version_3(index, model)


def _to_version_2(index: dict[str, Any]) -> None:
    """Version 1 stored only each fallback's reason, and recognized a dynamic one by its wording."""
    index["plan"]["fallbacks"] = {
        name: {"reason": reason, "dynamic": reason == _DYNAMIC_REASON}
        for name, reason in index["plan"].pop("unfit").items()
    }


def _to_version_3(index: dict[str, Any], model: ir.Model) -> None:
    """Version 2 knew the float model only by its size. Its `examples` were real samples, which are ignored."""
    index["annotations"] = annotations_from_metadata(model)
    if "summary" in index:  # the run files in a tuning history have none
        index["float_files"] = [{"bytes": index["summary"]["size"]["float_bytes"], "sha256": None}]


def annotations_from_metadata(model: ir.Model) -> dict[str, Any]:
    """Remove the `bittrue.*` keys that older releases put in a graph, and return them for `restore_annotations`."""
    found: dict[str, Any] = {}
    for group, name, item in annotatable_items(model):
        for key in [key for key in item.metadata_props if key in _ANNOTATIONS]:
            annotation, parse = _ANNOTATIONS[key]
            found.setdefault(group, {}).setdefault(name, {})[annotation] = parse(item.metadata_props.pop(key))
    return found

"""All that is known of run files of versions 1 and 2. They are upgraded in memory, one version at a time."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

from bittrue._graph.core.annotations import annotatable_items
from bittrue._tflite.extras import RUNTIME_METADATA, extras_from_onnx_metadata

_DYNAMIC_REASON = "no one range suits all of its inputs"
_NO_VERDICT = "This run was saved before Bittrue gave verdicts. Run bittrue compare on it."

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
    plan = index["plan"]
    plan["fallbacks"] = {
        name: {"reason": reason, "dynamic": reason == _DYNAMIC_REASON} for name, reason in plan.pop("unfit").items()
    }


def _to_version_3(index: dict[str, Any], model: ir.Model) -> None:
    """Version 2 knew the float model only by its size. Its `examples` were real samples, which are ignored."""
    index["annotations"] = annotations_from_metadata(model)
    extras_from_onnx_metadata(model)
    _complete_plan(index["plan"])
    if "summary" in index:  # the run files in a tuning history have none
        index["float_files"] = [{"bytes": index["summary"]["size"]["float_bytes"], "sha256": None}]
        _complete_summary(index["summary"])


def _complete_plan(plan: dict[str, Any]) -> None:
    """Versions 1 and 2 gained fields over time, so a file of either may lack any of these."""
    specs = [*plan["specs"].values(), *(spec for *_, spec in plan["overrides"])]
    _add_missing(plan["nodes"].values(), by_row=False, padding=0)
    _add_missing(plan["fallbacks"].values(), wide=False)
    _add_missing((spec["format"] for spec in specs), pairs_by_position=False)
    _add_missing((spec["method"] for spec in specs), min_qsnr=None)


def _complete_summary(summary: dict[str, Any]) -> None:
    _add_missing([summary], verdict="unknown", verdict_reason=_NO_VERDICT, verified_by=None, formats_run=None)
    _add_missing([summary], footprint=None, tuning=None, budget=None, minimum_runtime=None, npu=None)
    _add_missing([summary], search=[], withheld=False, integer_providers=[], contrib_operators=[])
    _add_missing([summary["samples"]], passed_over={}, shared=0, loud=[], scored=0, optimism=1.0)
    _add_missing(summary["outputs"].values(), task=None, metric=None, score=None, loss=None, decoding=None)
    _add_missing([summary["speed"]], prefill=None, decoding=None)
    _add_missing(summary["stages"], out_of_time=False, judged_by="noise", samples=0)
    _add_missing([summary["footprint"]], cpu=None, instructions=None, code_bytes=None, stack_bytes=None, layers=[])
    _add_missing(summary["tuning"]["trials"] if summary["tuning"] else (), sqnr_db=None)


def _add_missing(records: Iterable[dict[str, Any] | None], **defaults: Any) -> None:
    for record in filter(None, records):
        record.update(defaults | record)


def annotations_from_metadata(model: ir.Model) -> dict[str, Any]:
    """Remove the `bittrue.*` keys that older releases put in a graph, and return them for `restore_annotations`."""
    found: dict[str, Any] = {}
    for group, name, item in annotatable_items(model):
        for key in [key for key in item.metadata_props if key in _ANNOTATIONS]:
            annotation, parse = _ANNOTATIONS[key]
            found.setdefault(group, {}).setdefault(name, {})[annotation] = parse(item.metadata_props.pop(key))
    if (device := found.get("model", {}).get("", {}).get("device")) is not None:
        _upgrade_device_options(device, model)
    return found


def _upgrade_device_options(device: dict[str, Any], model: ir.Model) -> None:
    """The target now implies `for_apps`, and the recipe has `file_format`. Two other options had keys of their own."""
    model.metadata_props.pop(RUNTIME_METADATA, None)  # the back end now adds it when it writes
    device.pop("for_apps", None)
    device.pop("file_format", None)
    device["accelerator"] = model.metadata_props.pop("bittrue.accelerator", None)
    phrase = model.metadata_props.pop("bittrue.fixed_shapes", "")
    device["fixed_inputs"] = [value.name for value in model.graph.inputs if f"{value.name!r} is now" in phrase]

"""The format chosen for every tensor, as `bittrue show` gives it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bittrue._backends.device_common.layer_formats import COLUMNS
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.patterns.layers import weight_values
from bittrue._plan.plan import Role, Spec, State
from bittrue._reports.text import table
from bittrue._support.arrays import span_text


def tensor_formats(state: State) -> list[dict[str, Any]]:
    """In execution order: the quantized tensors, and the weights and activations that stay float."""
    plan = state.plan
    rows: dict[tuple[str, str | None], dict[str, Any]] = {}
    fused = {name for placement in plan.nodes.values() for name in placement.fused}
    for node in all_nodes(state.model.graph):
        weights = weight_values(node)
        for value in (*node.inputs, *node.outputs):
            if value is None or not value.name:
                continue
            name, producer = name_of(value), value.producer()
            owner = node.name if value.is_initializer() else producer.name if producer else None
            is_float = value.dtype is not None and value.dtype.is_floating_point()
            vanishes = any(reader.name in fused for reader in value.consumers())
            if name in plan.specs:
                rows.setdefault((name, None), _row(name, owner, plan.specs[name]))
            elif is_float and not vanishes and (value in weights or not value.is_initializer()):
                role = Role.WEIGHT if value in weights else Role.ACTIVATION
                rows.setdefault((name, None), {**_row(name, owner, None), "role": role.value})
            if (spec := plan.overrides.get((name, name_of(node)))) is not None:
                rows[name, name_of(node)] = {**_row(name, owner, spec), "reader": name_of(node)}
    return list(rows.values())


def _row(name: str, owner: str | None, spec: Spec | None) -> dict[str, Any]:
    return {
        "name": name,
        "operator": owner,
        "reader": None,
        "role": spec and spec.role.value,
        "format": spec.format.name if spec else "float",
        "axis": spec and spec.format.axis,
        "scale": spec and spec.fitted.scale.tolist(),
        "zero_point": spec and spec.fitted.zero_point.tolist(),
        "origin": spec and spec.origin.value,
        "pair_bounded": spec is not None and spec.format.pair_limit is not None,
    }


def formats_table(rows: Sequence[Mapping[str, Any]]) -> str:
    return table(("Tensor", "Role", "Format", "Scale", "Zero point", "Notes"), map(tuple, map(_cells, rows)))


def _cells(row: Mapping[str, Any]) -> Iterator[str]:
    yield from (row["name"], row["role"], row["format"], span_text(row["scale"]), span_text(row["zero_point"]))
    notes = [
        row["reader"] and f"as {row['reader']} reads it",
        row["axis"] is not None and f"{np.size(row['scale'])} scales on axis {row['axis']}",
        row["pair_bounded"] and "pair-bounded",
        row["origin"] in ("shared", "fixed") and f"{row['origin']} scale",
    ]
    yield ", ".join(note for note in notes if note)


def layers_table(rows: Sequence[Mapping[str, Any]]) -> str:
    return table([column.capitalize() for column in COLUMNS], ([row[key] or "" for key in COLUMNS] for row in rows))

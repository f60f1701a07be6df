"""Group a transformer's layers for a sensitivity analysis, since measuring each would take too many runs."""

import re
from collections import defaultdict
from collections.abc import Sequence

from bittrue._graph.patterns.layers import Layer
from bittrue._graph.patterns.tied_weights import layers_by_storage

_DEPTHS = 3  # groups per role, since a transformer's first and last blocks are often the most sensitive

LayerGroup = list[list[Layer]]  # the layers of one role and depth, each with those that share its weights


def by_role_and_depth(layers: Sequence[Layer]) -> list[LayerGroup]:
    """A role is a layer's name without its digits."""
    roles = defaultdict(list)
    for tied in layers_by_storage(layers):
        roles[re.sub(r"\d+", "", tied[0].name), tied[0].weights.shape].append(tied)
    parts = (
        role[len(role) * at // _DEPTHS : len(role) * (at + 1) // _DEPTHS]
        for role in roles.values()
        for at in range(_DEPTHS)
    )
    return [part for part in parts if part]

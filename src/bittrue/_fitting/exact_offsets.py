"""Make the addition of a scalar constant exact, with a scale that divides it. Only the zero point then moves."""

from dataclasses import replace

import numpy as np

from bittrue._graph.core.access import all_nodes, name_of, sole_reader
from bittrue._graph.patterns.activations import as_affine
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Mode, Origin, Plan, Spec, State

# The constant must span this many steps, so that the scale grows by half at most. Without the rule, the PP-OCRv4
# recognizer loses 2 dB at the effort fast.
_FEWEST_STEPS = 2


def with_exact_offsets(state: State) -> Plan:
    """Requantizing between two nearly equal scales would round all values the same way, which is a bias."""
    plan, changed = state.plan, dict[str, Spec]()
    shared = {spec.sources[0] for spec in plan.specs.values() if spec.origin is Origin.SHARED}
    for node in all_nodes(state.model.graph):
        affine = as_affine(node) if plan.mode(name_of(node)) is Mode.INTEGER else None
        if affine is None or affine.offset.size > 1 or sole_reader(affine.source) is None:
            continue
        names = name_of(affine.source), name_of(node.outputs[0])
        specs = [plan.specs[name] for name in names if name in plan.specs and name not in shared | changed.keys()]
        specs = [spec for spec in specs if spec.origin is Origin.OBSERVED and spec.method.name == "mse"]
        if len(specs) < 2 or (form := specs[0].format) != specs[1].format or form.symmetric or form.power_of_two:
            continue
        offset, (low, high) = affine.offset.item(), map(float, specs[0].fitted.bounds())
        low, high = min(low, -offset), max(high, -offset)  # both ranges must hold zero
        steps = int(abs(offset) * (form.highest - form.lowest - 1) / (high - low))
        if steps < _FEWEST_STEPS:
            continue
        scale = np.asarray(abs(offset) / steps, np.float32)
        zero_point = form.lowest + int(np.ceil(-low / float(scale) - 1e-3))
        for name, spec, shift in zip(names, specs, (0, steps if offset > 0 else -steps), strict=True):
            changed[name] = replace(spec, qparams=QParams(form, scale, np.asarray(zero_point - shift, form.dtype)))
    return plan.with_specs(changed)

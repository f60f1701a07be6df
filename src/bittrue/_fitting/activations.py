"""Calibrate activations: place the quantizers, collect statistics, and choose each range."""

from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from bittrue._fitting.calibration.collector import Request, collect_statistics
from bittrue._fitting.calibration.saturation import Saturation
from bittrue._fitting.calibration.shards import collect_in_shards
from bittrue._fitting.context import Context
from bittrue._fitting.exact_offsets import with_exact_offsets
from bittrue._fitting.min_qsnr import fit_narrowest
from bittrue._graph.core.access import all_nodes, constant, name_of, subgraphs, values_by_name
from bittrue._graph.core.traits import Kind, Trait, data_inputs, has, kind_of, traits_of
from bittrue._graph.patterns.activations import feeds_exponential
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.effects import effects
from bittrue._graph.patterns.layers import weight_values
from bittrue._graph.patterns.reconstruction_error import error_tensors
from bittrue._numerics.formats import EMPTY_RANGE_SCALE, fit_qparams
from bittrue._numerics.ranges import choose_qparams, constant_qparams, expected_qsnr
from bittrue._numerics.statistics import TensorStatistics
from bittrue._plan.device.mixed_outputs import joined_parts, wide_output_fallbacks
from bittrue._plan.placement import written_values
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, Role, Spec, State
from bittrue._plan.specs import make_plan

# No real activation is this large; masks that stand in for minus infinity are.
_MASK_MAGNITUDE = 1e30
# An operand whose scale is this many times its sum's leaves the sum only two of its eight bits.
_COARSEST_OPERAND = 64
# Clipping the input of an Exp, or of the two layers before it, gives a large error in the largest results. Widening
# the range by this share costs 20 log10(1.5) = 3.5 dB. On a small regression head, 0.25 failed with one seed in five.
_EXPONENT_HEADROOM, _EXPONENT_LAYERS = 0.5, 2
# Calibration sees only normal samples, and an anomaly's score must be able to exceed theirs. For 8 bits, and for more.
_ANOMALY_HEADROOM = 2.0, 8.0
_UNIT = np.zeros(()), np.ones(())
_NEVER_SEEN = Fallback("no calibration sample reached it")
_MASKED = Fallback("it handles infinite or masked values")


def calibrate(state: State, context: Context) -> State:
    """Repeat until no further tensor needs a float fallback.

    Statistics that the state already has are reused, so a second call runs the model only for new tensors.
    """
    model, statistics, fallbacks = state.model, state.statistics, dict(state.plan.fallbacks)
    asked, target = set(statistics.tensors), context.constraints.target
    while True:
        plan = make_plan(model, context.constraints, fallbacks)
        layers = State(model, plan).quantized_layers()
        # A layer in a branch may read an outer tensor, so only its output shows whether it ever ran.
        nested = _branch_nodes(model, plan) if context.calibration is not None else {}
        wanted = [*(source for spec in _observed(plan) for source in spec.sources), *nested.values()]
        wanted += joined_parts(model, plan) if target.quantizes_every_tensor else []
        if context.thorough:
            wanted += [name_of(layer.input) for layer in layers]
            wanted += [effect.tensor for effect in effects(layers).values()]
        tensors = [name for name in dict.fromkeys(wanted) if name not in asked]
        biased = [layer.name for layer in layers if layer.bias is not None and layer.name not in statistics.patches]
        if context.calibration is not None and (tensors or (biased and not asked)):
            collect = collect_statistics if context.executor is None else partial(collect_in_shards, context.executor)
            request = Request(tensors, biased, moments=context.thorough, rescalable=context.thorough)
            statistics = statistics.merge(collect(model, request, context.calibration, context.progress))
        asked.update(tensors)
        state = State(model, plan, statistics)
        if not (discovered := _uncalibrated_fallbacks(state, nested)):
            state = replace(state, plan=_with_qparams(state))
            state = replace(state, plan=with_exact_offsets(state))
            state = replace(state, plan=target.legalize_scales(state))
            discovered = wide_output_fallbacks(state, target) if target.quantizes_every_tensor else _masked_sums(state)
            if not discovered:
                return state
        fallbacks.update(discovered)


def _observed(plan: Plan) -> list[Spec]:
    specs = [*plan.specs.values(), *plan.overrides.values()]
    return [spec for spec in specs if spec.role is Role.ACTIVATION and spec.origin is Origin.OBSERVED]


def _branch_nodes(model: ir.Model, plan: Plan) -> dict[ir.Node, str]:
    """The quantized operators inside branches, each with an output that calibration can see."""
    branched, hidden = set[ir.Node](), set[ir.Node]()
    for owner in all_nodes(model.graph):
        inside = [node for body in subgraphs(owner) for node in all_nodes(body)]
        branched.update(inside if has(owner, Trait.BRANCHES) else ())
        hidden.update(inside if kind_of(owner) is Kind.CONTROL and not has(owner, Trait.PASSES_SEQUENCES) else ())
    return {
        node: next(name_of(value) for value in node.outputs if value.name)
        for node in all_nodes(model.graph)
        if node in branched and node not in hidden
        if plan.stores_integers(name_of(node)) and weight_values(node)
    }


def _uncalibrated_fallbacks(state: State, nested: dict[ir.Node, str]) -> dict[str, Fallback]:
    """Float fallbacks for the tensors that calibration never saw, or that hold infinities or masks."""
    tensors = state.statistics.tensors
    idle = [node for node, output in nested.items() if output not in tensors]
    fallbacks = {name_of(weight): _NEVER_SEEN for node in idle for weight in weight_values(node)}
    for spec in _observed(state.plan):
        seen = {name: tensors[name] for name in spec.sources if name in tensors}
        if not seen:
            fallbacks.update(dict.fromkeys(spec.sources, _NEVER_SEEN))
        for name, values in seen.items():
            if not values.finite or max(map(abs, values.extremes)) > _MASK_MAGNITUDE:
                fallbacks[name] = _MASKED
    return fallbacks


def _masked_sums(state: State) -> dict[str, Fallback]:
    """Float fallbacks for sums with an operand, such as a mask, whose range dwarfs that of the result."""
    plan, fallbacks = state.plan, {}
    for node in all_nodes(state.model.graph):
        if has(node, Trait.ADDS) and plan.mode(name_of(node)) is Mode.INTEGER:
            (result,) = map(name_of, written_values(node, plan.nodes[name_of(node)]))
            coarsest = max(float(plan.specs[name_of(value)].fitted.scale) for value in data_inputs(node))
            qparams = plan.specs[result].fitted
            if (
                qparams.format.bits <= 8
                and qparams.scale != EMPTY_RANGE_SCALE
                and coarsest > _COARSEST_OPERAND * float(qparams.scale)
            ):
                operand = max(map(name_of, data_inputs(node)), key=lambda name: float(plan.specs[name].fitted.scale))
                fallbacks[operand if plan.specs[operand].role is Role.CONSTANT else result] = _MASKED
    return fallbacks


def _with_qparams(state: State) -> Plan:
    plan, values, tensors = state.plan, values_by_name(state.model), state.statistics.tensors
    limits: dict[str, tuple[float, float]] = defaultdict(lambda: (-np.inf, np.inf))
    for name, spec in plan.specs.items():
        producer = values[name].producer()
        if producer is not None and (clamped := _UNIT if traits_of(producer).gate else clamp_limits(producer)):
            owner = spec.sources[0] if spec.origin is Origin.SHARED else name
            limits[owner] = (
                max(limits[owner][0], float(clamped[0].max())),
                min(limits[owner][1], float(clamped[1].min())),
            )

    saturation, errors = Saturation(state), {name_of(value) for tail in error_tensors(state.model) for value in tail}

    def fitted(name: str, spec: Spec) -> Spec:
        if spec.origin is not Origin.OBSERVED or spec.role is Role.WEIGHT:
            return spec
        if (array := constant(values[name])) is not None:
            qparams = fit_narrowest(name, spec, partial(constant_qparams, array), lambda qparams: qparams.qsnr(array))
        else:
            parts = [saturation.statistics(source) for source in spec.sources if source in tensors]
            seen = reduce(TensorStatistics.merge, parts)
            costs = saturation.clipping_costs(name) if spec.sources == (name,) else (1, 1)
            fit = partial(choose_qparams, seen, method=spec.method, limits=limits[name], clipping_costs=costs)
            qparams = fit_narrowest(name, spec, fit, partial(expected_qsnr, seen.histogram))
            sources = (values[source] for source in spec.sources)
            if spec.method.name == "mse" and any(feeds_exponential(one, _EXPONENT_LAYERS) for one in sources):
                (bottom, top), (low, high) = map(float, qparams.bounds()), seen.extremes
                reach = min(high + _EXPONENT_HEADROOM * (high - max(low, bottom)), max(limits[name][1], high))
                qparams = fit_qparams(qparams.format, bottom, reach) if reach > top else qparams
            if name in errors and spec.method.name == "mse":
                headroom = _ANOMALY_HEADROOM[qparams.format.bits > 8]
                qparams = fit_qparams(qparams.format, *(headroom * end for end in seen.extremes))
        return replace(spec, format=qparams.format, qparams=qparams)

    specs = {name: fitted(name, spec) for name, spec in plan.specs.items()}
    for name, spec in specs.items():
        if spec.origin is Origin.SHARED:
            specs[name] = replace(spec, format=specs[spec.sources[0]].format, qparams=specs[spec.sources[0]].qparams)
    return replace(plan, specs=specs, overrides={key: fitted(key[0], spec) for key, spec in plan.overrides.items()})

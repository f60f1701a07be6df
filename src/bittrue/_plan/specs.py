"""Give a spec to every tensor that a placement quantizes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import filterfalse

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, constant, holds_indices, name_of
from bittrue._graph.core.serial import is_huge
from bittrue._graph.core.traits import Trait, data_inputs, has
from bittrue._graph.core.variables import is_variable
from bittrue._graph.patterns.layers import as_layer, vocabularies, weight_inputs
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._numerics.formats import Format, QParams, fit_qparams
from bittrue._numerics.ranges import RangeMethod
from bittrue._plan.device.full_integer import place_full_integer, widened
from bittrue._plan.device.tied_weights import tied_weights
from bittrue._plan.device.wide_values import is_wide
from bittrue._plan.placement import place_nodes, preset_qparams, written_values
from bittrue._plan.plan import Fallback, Mode, Origin, Placement, Plan, Role, Spec
from bittrue._plan.recipe import Recipe
from bittrue._plan.rules import NodeSettings, resolve_rules
from bittrue._plan.sharing import sharing_groups
from bittrue._plan.target import Target
from bittrue._plan.weight_formats import ModelFacts, weight_format
from bittrue._support.errors import InputError

# Wider weights use min-max ranges. Tried on ResNet-8 and MobileNetV1-0.25 at the effort fast: the
# search changes nothing at 7 and 8 bits, and the SQNR by -0.6 to +0.9 dB at 5 and 6.
_SEARCHED_WEIGHT_BITS = 6


@dataclass(frozen=True)
class PlanConstraints:
    """What a plan must satisfy."""

    recipe: Recipe
    target: Target
    quantizers: Mapping[str, PresetQuantizer] = field(default_factory=dict)  # that the model came with, by tensor
    state_map: Mapping[str, str] = field(default_factory=dict)  # the input that each state output feeds

    @property
    def is_stream(self) -> bool:
        """Whether the model carries state from call to call, so that samples are frames in time order."""
        return bool(self.state_map)


def make_plan(model: ir.Model, constraints: PlanConstraints, fallbacks: Mapping[str, Fallback]) -> Plan:
    """Place the nodes and choose all formats. Only preset and fixed quantization parameters are filled in."""
    by_node, target = resolve_rules(model, constraints.recipe), constraints.target
    by_node, wide_joins = widened(model, by_node, fallbacks)
    if target.quantizes_every_tensor:
        placements = place_full_integer(model, by_node, target, fallbacks, constraints.quantizers)
    else:
        placements = place_nodes(model, by_node, target, fallbacks)
    placed = [(node, placements[name_of(node)]) for node in all_nodes(model.graph) if node.name in placements]
    integer = {node: placement for node, placement in placed if placement.mode is Mode.INTEGER}
    specs, overrides = _ActivationPlanner(integer, by_node, constraints).plan(model.graph, wide_joins)
    facts = ModelFacts(model, vocabularies(model), is_huge(model), constraints.recipe.weights)
    tied = tied_weights(model) if target.stores_tied_weights_once else set()
    for node, placement in placed:
        if placement.mode in (Mode.INTEGER, Mode.DYNAMIC, Mode.WEIGHTS):
            specs.update(_parameter_specs(node, placement, by_node[name_of(node)], constraints, facts, tied))
    return Plan(placements, specs, overrides, fallbacks=fallbacks)


def _parameter_specs(
    node: ir.Node,
    placement: Placement,
    settings: NodeSettings,
    constraints: PlanConstraints,
    facts: ModelFacts,
    tied: set[str],
) -> dict[str, Spec]:
    specs = {}
    layer = as_layer(node) if placement.mode is Mode.INTEGER else None
    for index, axis in weight_inputs(node).items():
        weight = node.inputs[index]
        assert weight is not None
        name, form = name_of(weight), weight_format(node, axis, placement, settings.weights, constraints.target, facts)
        coarse = form.bits <= _SEARCHED_WEIGHT_BITS or form.power_of_two
        searched = {"auto": coarse, "mse": True}.get(settings.weights.range)
        method = RangeMethod("mse" if searched else "minmax", min_qsnr=settings.weights.wanted_qsnr)
        specs[name] = Spec(Role.WEIGHT, form, Origin.OBSERVED, (name,), method)
        if (qparams := preset_in_format(constraints.quantizers.get(name), form)) is not None:
            specs[name] = Spec(Role.WEIGHT, qparams.format, Origin.GIVEN, qparams=qparams)
        elif name in tied and method.min_qsnr is None and (array := constant(weight)) is not None:
            # No step may fit it to one of its uses.
            qparams = fit_qparams(form, form.reduce(np.minimum, array), form.reduce(np.maximum, array))
            specs[name] = Spec(Role.WEIGHT, form, Origin.GIVEN, qparams=qparams)
    if layer is not None and layer.bias is not None and layer.bias in node.inputs:
        per_channel = specs[name_of(layer.weight)].format.axis is not None
        if (bias := constraints.target.bias_format(per_channel=per_channel)) is not None:
            sources = (name_of(layer.input), name_of(layer.weight))
            specs[name_of(layer.bias)] = Spec(Role.BIAS, bias, Origin.DERIVED, sources)
    return specs


def preset_in_format(quantizer: PresetQuantizer | None, form: Format) -> QParams | None:
    """A quantizer that the model came with, as parameters of this format, if the format can hold it."""
    if quantizer is None or 8 * quantizer.zero_point.itemsize != form.bits or quantizer.axis not in (None, form.axis):
        return None
    zero_point = (
        quantizer.zero_point.astype(np.int64) - np.iinfo(quantizer.zero_point.dtype).min - (1 << (form.bits - 1))
    )
    if (form.symmetric and zero_point.any()) or (form.power_of_two and (np.frexp(quantizer.scale)[0] != 0.5).any()):
        return None
    return QParams(
        replace(form, axis=quantizer.axis, narrow=False),
        quantizer.scale,
        np.asarray(zero_point + form.middle, form.dtype),
    )


class _ActivationPlanner:
    def __init__(
        self, integer: Mapping[ir.Node, Placement], by_node: Mapping[str, NodeSettings], constraints: PlanConstraints
    ) -> None:
        self._integer, self._settings, self._constraints, self._target = (
            integer,
            by_node,
            constraints,
            constraints.target,
        )
        self._users: dict[ir.Value, list[str]] = defaultdict(list)
        self._writers: dict[ir.Value, ir.Node] = {}
        for node, placement in integer.items():
            for value in filterfalse(holds_indices, data_inputs(node)):
                self._users[value].append(name_of(node))
            for value in written_values(node, placement):
                self._users[value] += [name_of(node), *placement.fused]
                self._writers[value] = node

    def plan(self, graph: ir.Graph, wide_joins: set[ir.Node]) -> tuple[dict[str, Spec], dict[tuple[str, str], Spec]]:
        """Return the specs and the per-reader overrides. Inputs of `wide_joins` keep their own formats and scales."""
        sharing = {node: placement for node, placement in self._integer.items() if node not in wide_joins}
        specs: dict[str, Spec] = {}
        overrides: dict[tuple[str, str], Spec] = {}
        settled = {value: spec for value in self._users if (spec := self._settled(value)) is not None}
        # State can then be fed back as it is.
        ports = {value.name: value for value in (*graph.inputs, *graph.outputs) if value in self._users}
        strict = self._target.shares_qparams_strictly
        states = self._constraints.state_map.items() if strict else ()
        ties = [(ports[output], ports[name]) for output, name in states if output in ports and name in ports]
        for group, sinks in sharing_groups(sharing, list(self._users), settled, ties, strict=strict):
            owner = next((value for value in group if value in settled), group[0])
            spec = settled.get(owner) or self._widened(self._observed(self._decider(group), sinks), group)
            readers = [reader for value in group for reader in value.consumers()]
            if spec.origin is Origin.OBSERVED:
                spec = replace(spec, format=reduce(self._target.input_format, readers, spec.format))
            for value in group:
                shared = Spec(spec.role, spec.format, Origin.SHARED, (name_of(owner),))
                specs[name_of(value)] = spec if value is owner else shared
                # A tensor widened for one reader must not push the other layers off their kernels.
                for reader in filter(as_layer, value.consumers()):
                    wanted = self._settings[name_of(reader)].activations.bits or 0
                    if (
                        reader in self._integer
                        and wanted <= self._target.kernel_bits < spec.format.bits
                        and self._target.requantizes_per_reader
                    ):
                        overrides[name_of(value), name_of(reader)] = self._observed(name_of(reader), sinks)
        self._match_widths(specs, overrides)
        return specs, overrides

    def _match_widths(self, specs: dict[str, Spec], overrides: dict[tuple[str, str], Spec]) -> None:
        for result, node in self._writers.items():
            form = specs[name_of(result)].format
            if form.bits > 8 and self._target.is_byte_only(node):
                raise InputError(
                    f"{self._target.name} has no 16-bit kernel for {node.op_type} (at {node.name}). "
                    "Give that operator int8 activations with a rule in a recipe."
                )
            inputs = data_inputs(node) if self._target.reads_type_of_output(node) else []
            for value in (value for value in inputs if specs[name_of(value)].format.dtype != form.dtype):
                spec = replace(self._observed(name_of(node), [value]), format=replace(form, symmetric=form.bits > 8))
                if spec.role is Role.CONSTANT:
                    specs[name_of(value)] = spec
                else:
                    overrides[name_of(value), name_of(node)] = spec

    def _widened(self, spec: Spec, group: list[ir.Value]) -> Spec:
        """Widen a group marked as wide to 16 bits. Inputs and outputs keep their width, unless they carry state."""
        if spec.format.bits >= 16 or self._target.widest_bits < 16 or not any(map(is_wide, group)):
            return spec
        ports = {name_of(value) for value in group if value.is_graph_input() or value.is_graph_output()}
        ports -= {*self._constraints.state_map, *self._constraints.state_map.values()}
        writers = [self._writers[value] for value in group if value in self._writers]
        if not all(map(is_variable, ports)) or any(map(self._target.is_byte_only, writers)):
            return spec
        return replace(spec, format=replace(spec.format, bits=16, symmetric=True))

    def _decider(self, values: list[ir.Value]) -> str:
        users = [user for value in values for user in self._users[value] if self._settings[user].activations.bits]
        return max(users, key=lambda user: self._settings[user].precedence)

    def _observed(self, node: str, sinks: list[ir.Value]) -> Spec:
        settings = self._settings[node].activations
        form, method = (
            self._target.activation_format(settings, node),
            RangeMethod(settings.range, settings.percentile, settings.wanted_qsnr),
        )
        return Spec(_role(sinks[0]), form, Origin.OBSERVED, tuple(map(name_of, sinks)), method)

    def _settled(self, value: ir.Value) -> Spec | None:
        if not self._target.reuses_preset_quantizers:
            qparams = preset_qparams(value)
            return None if qparams is None else Spec(_role(value), qparams.format, Origin.FIXED, qparams=qparams)
        form, writer = (
            self._widened(self._observed(self._decider([value]), [value]), [value]).format,
            self._writers.get(value),
        )
        dictated = writer and self._target.output_qparams(writer, form)
        qparams = dictated or preset_in_format(self._constraints.quantizers.get(name_of(value)), form)
        # The samples need not hold every token, so a lookup's range is that of its whole table.
        table = constant(writer.inputs[0]) if writer is not None and has(writer, Trait.LOOKS_UP) else None
        if qparams is None and table is not None:
            qparams = fit_qparams(form, table.min(), table.max())
        return None if qparams is None else Spec(_role(value), qparams.format, Origin.GIVEN, qparams=qparams)


def _role(value: ir.Value) -> Role:
    return Role.ACTIVATION if constant(value) is None else Role.CONSTANT

"""Fit a device's flash and RAM budgets by lowering the bit width of as few layers and activations as possible."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from bittrue._backends.deployment import MemoryUse
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.access import name_of, static_shape
from bittrue._graph.core.traits import data_inputs
from bittrue._graph.patterns.layers import all_layers
from bittrue._plan.plan import State
from bittrue._plan.recipe import Activations, Recipe, Rule, Weights

_WEIGHT_WIDTHS = (8, 4)  # the widths between these save no flash


def narrowing_rules(state: State, context: Context, spare_flash: int = 0) -> list[Rule]:
    """The fewest rules that meet the recipe's budgets, or come nearest. `state` must be fitted to that recipe."""
    budget, rules = context.recipe.device, list[Rule]()

    def use(more: Sequence[Rule]) -> MemoryUse:
        return context.backend.output_spec(context.recipe).budget_format.memory_use(
            _refitted(state, context, [*rules, *more])
        )

    if budget.max_ram is not None and use(()).ram_bytes > budget.max_ram:
        choices = _activation_rules(state)
        goal = max(budget.max_ram, use(choices).ram_bytes)
        rules += choices[: bisect_left(range(len(choices)), True, key=lambda n: use(choices[:n]).ram_bytes <= goal)]
    if budget.max_flash is not None and use(()).flash_bytes > budget.max_flash - spare_flash:
        choices = _weight_rules(state, context)
        goal = max(budget.max_flash - spare_flash, use(choices).flash_bytes)
        rules += choices[: bisect_left(range(len(choices)), True, key=lambda n: use(choices[:n]).flash_bytes <= goal)]
    return rules


def with_rules(recipe: Recipe, rules: Sequence[Rule]) -> Recipe:
    return recipe.model_copy(update={"rule": (*recipe.rule, *rules)})


def _refitted(state: State, context: Context, rules: Sequence[Rule]) -> State:
    if not rules:
        return state
    constraints = replace(context.constraints, recipe=with_rules(context.recipe, rules))
    return fit_plan(state, replace(context, constraints=constraints))


def _activation_rules(state: State) -> list[Rule]:
    """An int8 rule for each operator with wider activations, those with the largest tensors first."""
    specs, sizes = state.plan.specs, {}
    for node in (node for node in state.model.graph if node.name in state.plan.nodes):
        values = [value for value in (*data_inputs(node), *node.outputs) if value.name and not value.is_initializer()]
        if any(value.name in specs and specs[name_of(value)].format.bits > 8 for value in values):
            sizes[name_of(node)] = sum(math.prod(static_shape(value)) for value in values)
    ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)
    return [Rule(name=(name,), activations=Activations(format="int8")) for name in ranked]


def _weight_rules(state: State, context: Context) -> list[Rule]:
    """An int8 and then an int4 rule for each wider layer, in order of the noise added per weight."""
    rules, specs = list[Rule](), state.plan.specs
    for bits in _WEIGHT_WIDTHS:
        layers = [
            one
            for one in all_layers(state.model)
            if (spec := specs.get(name_of(one.weight))) and spec.format.bits > bits
        ]
        narrower = {layer.name: Rule(name=(layer.name,), weights=Weights(format=f"int{bits}")) for layer in layers}
        noise = dict.fromkeys(narrower, 1.0)
        if layers and context.calibration is not None:
            scan = context.scan(_refitted(state, context, list(narrower.values())))
            noise |= {
                one.name: float(scan.noise([(name_of(one.weight),)]).sum()) for one in layers if scan.meter.has_signal
            }
        rules += [narrower[one.name] for one in sorted(layers, key=lambda one: noise[one.name] / one.weights.size)]
    return rules

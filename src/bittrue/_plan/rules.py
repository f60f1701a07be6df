"""Apply a recipe's rules to the nodes of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.editing import aliases, op_types
from bittrue._graph.patterns.clamps import clamps_after
from bittrue._plan.recipe import Activations, Recipe, Rule, Weights
from bittrue._support.errors import InputError, suggest


@dataclass(frozen=True)
class NodeSettings:
    """What the recipe asks of one node. Later rules win over earlier ones."""

    weights: Weights
    activations: Activations
    skip: bool = False
    precedence: int = 0  # of the last rule that set its activations; 0 if none did


def resolve_rules(model: ir.Model, recipe: Recipe) -> dict[str, NodeSettings]:
    nodes = all_nodes(model.graph)
    by_node = dict.fromkeys(map(name_of, nodes), NodeSettings(recipe.weights, recipe.activations))
    for number, rule in enumerate(recipe.rule, start=1):
        for node in _selected(rule, nodes):
            old = by_node[name_of(node)]
            by_node[name_of(node)] = NodeSettings(
                old.weights.overlaid(rule.weights),
                old.activations.overlaid(rule.activations),
                old.skip if rule.skip is None else rule.skip,
                number if rule.activations.model_fields_set else old.precedence,
            )
    return by_node


def named_nodes(model: ir.Model, patterns: str | Sequence[str]) -> list[ir.Node]:
    return _selected(Rule(name=(patterns,) if isinstance(patterns, str) else tuple(patterns)), all_nodes(model.graph))


def chosen_tensors(model: ir.Model, patterns: str | Sequence[str]) -> list[str]:
    """Like `named_tensors`, but patterns also match inputs and secondary outputs by their own names."""
    others = [*model.graph.inputs, *(value for node in all_nodes(model.graph) for value in node.outputs[1:])]
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        direct = [name_of(value) for value in others if value.name and _matches(value.name, pattern)]
        found += direct if pattern in direct else [*direct, *named_tensors(model, [pattern])]
    return list(dict.fromkeys(found))


def named_tensors(model: ir.Model, patterns: Sequence[str]) -> list[str]:
    """The outputs of the operators that match, each after the clamps that fuse into it."""
    nodes = named_nodes(model, patterns) if patterns else []
    ends = [[node, *clamps_after(node.outputs[0])][-1] for node in nodes]
    return list(dict.fromkeys(name_of(node.outputs[0]) for node in ends if node.outputs[0].name))


def _selected(rule: Rule, nodes: list[ir.Node]) -> list[ir.Node]:
    selected = set(nodes)
    for patterns, names_of, what in ((rule.name, aliases, "name"), (rule.op, op_types, "operator type")):
        found: set[ir.Node] = set()
        for pattern in patterns:
            matches = [node for node in nodes if any(_matches(name, pattern) for name in names_of(node))]
            if not matches:
                raise InputError(f"No {what} in the model matches {pattern!r}. {_hint(pattern, nodes, what)}")
            found.update(matches)
        selected &= found if patterns else selected
    if not selected:
        raise InputError(
            f"No operator has both a name in {list(rule.name)} and a type in {list(rule.op)}. "
            "Drop one of the two from that rule."
        )
    return [node for node in nodes if node in selected]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)  # names can hold brackets


def _hint(pattern: str, nodes: list[ir.Node], what: str) -> str:
    names = [name for node in nodes for name in (aliases if what == "name" else op_types)(node)]
    core = pattern.strip("*")
    if core and any(_matches(name, f"*{core}*") for name in names):
        return f"A pattern must match the whole {what}. Did you mean '*{core}*'?"
    return suggest(core, names)

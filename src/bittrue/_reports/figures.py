"""The figures of a summary, from a state and its verification."""

from collections import defaultdict

from bittrue._evaluation.verification import Comparison, Verification
from bittrue._execution.session import unknown_nodes
from bittrue._graph.access import all_nodes, constant, name_of
from bittrue._graph.layers import weight_values
from bittrue._plan.plan import Mode, State
from bittrue._reports.summary import Accuracy, OutputQuality, Speed


def output_qualities(comparison: Comparison) -> dict[str, OutputQuality]:
    return {
        name: OutputQuality(
            energy.sqnr_db,
            comparison.agreements[name] / comparison.decisions[name] if comparison.decisions[name] else None,
        )
        for name, energy in comparison.energy.items()
    }


def accuracy_of(comparison: Comparison) -> Accuracy | None:
    if not comparison.labelled:
        return None
    after = comparison.float_correct + comparison.gained - comparison.lost
    return Accuracy(comparison.float_correct / comparison.labelled, after / comparison.labelled)


def speed_of(verification: Verification) -> Speed | None:
    if verification.seconds is None:
        return None
    before, after = verification.seconds
    return Speed(1000 * before, 1000 * after, before / after)


def integer_weight_share(state: State) -> float:
    total = integer = 0
    for node in all_nodes(state.model.graph):
        for weight in weight_values(node):
            if (array := constant(weight)) is not None:
                total += array.size
                integer += array.size * (weight.name in state.plan.specs)
    return integer / total if total else 0.0


def left_in_float(state: State) -> dict[str, list[str]]:
    names = defaultdict(list)
    for node in unknown_nodes(state.model):
        names[f"{node.op_type} is an unknown operator"].append(name_of(node))
    for name, placement in state.plan.nodes.items():
        if placement.reason:
            stored = " (weights stored as integers)" if placement.mode is Mode.WEIGHTS else ""
            names[placement.reason + stored].append(name)
    return dict(names)

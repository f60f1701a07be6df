"""The figures of a summary, from a state and its verification."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bittrue._execution.session import unknown_nodes
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.patterns.layers import has_other_weights
from bittrue._numerics.metrics import Energy
from bittrue._plan.plan import Mode, State
from bittrue._reports.summary import Accuracy, OutputQuality, Speed
from bittrue._verification.judging import Judgement
from bittrue._verification.verdict import Finding
from bittrue._verification.verification import Verification


def output_qualities(verification: Verification | None, findings: Sequence[Finding]) -> dict[str, OutputQuality]:
    if verification is None or verification.comparison is None or verification.judgement is None:
        return {}
    comparison, judgement, qualities = verification.comparison, verification.judgement, {}
    for name in judgement.first[0].wanted:
        decisions = comparison.decisions[name]
        energy = comparison.energy.get(name)
        qualities[name] = OutputQuality(
            energy.sqnr_db if energy else _names_sqnr(judgement, name),
            comparison.agreements[name] / decisions if decisions else None,
        )
    for judge in judgement.judges:
        task, score = judge.task, judge.labelled.score() if judge.labelled else None
        metric = judge.held_out.metric() if task.is_decoded else None
        for scorer in (judge.estimator, judge.labelled):
            metric = metric and replace(metric, beside=metric.beside | (scorer.further_figures() if scorer else {}))
        loss = next((one.loss for one in findings if one.task is task and one.loss), None)
        for name in task.outputs:
            qualities[name] = replace(
                qualities[name], task=task.name, metric=metric, score=score, loss=loss, decoding=task.decoding
            )
    return qualities


def _names_sqnr(judgement: Judgement, name: str) -> float:
    """The SQNR of a string output, where each wrong name counts as its whole signal lost."""
    metrics = [judge.held_out.metric() for judge in judgement.judges if name in judge.task.outputs]
    return Energy(1, 1 - metrics[0].value if metrics and metrics[0] else 0).sqnr_db


def accuracy_of(qualities: Mapping[str, OutputQuality]) -> Accuracy | None:
    scores = [one.score for one in qualities.values() if one.score is not None and one.score.name == "accuracy"]
    return Accuracy(scores[0].float_value, scores[0].quantized_value) if scores else None


def speed_of(verification: Verification) -> Speed | None:
    if verification.seconds is None:
        return None
    before, after = verification.seconds
    total, shares = sum(call.seconds for call in verification.profile), (dict[str, float](), dict[str, float]())
    for call in (call for call in verification.profile if call.seconds):
        shares[call.in_float][call.operator] = shares[call.in_float].get(call.operator, 0) + call.seconds / total
    integer, floating = (dict(sorted(some.items(), key=lambda item: -item[1])) for some in shares)
    prefill, decoding = verification.phases or (None, None)
    return Speed(1000 * before, 1000 * after, before / after, prefill, decoding, integer, floating)


def left_in_float(state: State) -> dict[str, list[str]]:
    names = defaultdict(list)
    for node in unknown_nodes(state.model):
        names[f"{node.op_type} is an unknown operator"].append(name_of(node))
    named = {*state.plan.nodes, *(name for some in names.values() for name in some)}
    for node in all_nodes(state.model.graph):
        if node.name not in named and has_other_weights(node):
            names[f"Bittrue does not know the weights of {node.op_type} in this form"].append(name_of(node))
    for name, placement in state.plan.nodes.items():
        if placement.reason:
            stored = " (weights stored as integers)" if placement.mode is Mode.WEIGHTS else ""
            names[placement.reason + stored].append(name)
    return dict(names)

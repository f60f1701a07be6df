"""Quantize within a device's flash and RAM."""

from dataclasses import replace

from bittrue._backends.deployment import MemoryUse
from bittrue._execution.session import Runner
from bittrue._fitting.budgets import narrowing_rules, with_rules
from bittrue._fitting.context import Context
from bittrue._graph.patterns.watched_tensors import before_softmax, smooth_outputs
from bittrue._pipeline.run import Job, run_steps
from bittrue._plan.plan import State
from bittrue._plan.recipe import Rule
from bittrue._reports.budget import Budget
from bittrue._reports.run.outcome import Outcome

_ATTEMPTS = 3  # a step can add a few constants, which the first choice knew nothing of


def run_within_budget(job: Job) -> tuple[Job, Outcome, Runner | None, Budget | None]:
    """Choose widths at the effort fast, then run the job with them. The returned job has them as recipe rules."""
    wanted = job.output.device
    if not job.output.has_budget:
        return job, *run_steps(job), None
    draft, _ = run_steps(replace(job, effort="fast", own_steps=()))
    calibration = draft.splits.calibration if draft.splits else None
    outputs = smooth_outputs(draft.state.model, calibration.state_outputs if calibration else ())
    watched = tuple(before_softmax(draft.state.model, outputs))
    context = Context(draft.constraints, calibration, job.progress, job.seed, watched=watched, outputs=watched)
    spare, tried = _code_bytes(job, draft.state), list[list[Rule]]()
    for _attempt in range(_ATTEMPTS):
        with job.progress.stage("Fitting the budget"):
            rules = narrowing_rules(draft.state, context, spare)
        if rules in tried:
            break
        tried.append(rules)
        narrowed = replace(job, recipe=with_rules(job.recipe, rules))
        outcome, reference = run_steps(narrowed)
        use = memory_with_code(job, outcome.state)
        if wanted.max_flash is None or use.flash_bytes <= wanted.max_flash:
            break
        spare += use.flash_bytes - wanted.max_flash
    weights = {rule.name[0]: rule.weights.format for rule in rules if rule.weights.model_fields_set}
    activations = [rule.name[0] for rule in rules if rule.activations.model_fields_set]
    budget = Budget(wanted.max_flash, wanted.max_ram, 0, 0, False, weights, activations).with_use(use)
    return narrowed, outcome, reference, budget


def memory_with_code(job: Job, state: State) -> MemoryUse:
    """With --cpu, the flash includes the code."""
    use = job.output.budget_format.memory_use(state)
    return replace(use, flash_bytes=use.flash_bytes + _code_bytes(job, state))


def _code_bytes(job: Job, state: State) -> int:
    device = job.output.device
    return 0 if device.max_flash is None else job.output.budget_format.code_bytes(state, device.cpu)

"""Run the written file on the real runtime, beside the user's float model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np

from bittrue._backends.cost_model import KernelCall
from bittrue._backends.deployment import Deployment, Kernels, PhaseSpeed, VerifiedBy
from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.layerwise import LayerwiseSession
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._execution.streams import Stream
from bittrue._execution.timing import median_seconds
from bittrue._graph.patterns.watched_tensors import smooth_outputs
from bittrue._numerics.channel_groups import spread_mask, weak_channels
from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Array, Tensors
from bittrue._support.process.progress import Progress
from bittrue._tasks.common.top1 import top1_agreement
from bittrue._tasks.registry import task_outputs
from bittrue._verification.decoding_speed import time_phases
from bittrue._verification.judging import Judgement, TaskHints, spread
from bittrue._verification.task_judge import Run

_UNFUSED_SAMPLES = 3  # that also run without kernel fusion, to reveal saturation
_MASK_SAMPLES = 8  # from which the weak channels are found
_WORST_SAMPLES = 5
_TIMING_SECONDS = 0.2
_SHORTEST_PROFILED = 1e-3  # seconds; under that, the profiler's own cost hides the kernels'


@dataclass
class Comparison:
    """SQNR and top-1 agreement of the raw outputs, summed over samples, by output name."""

    energy: dict[str, Energy] = field(default_factory=lambda: defaultdict(Energy))
    masks: Mapping[str, Array | None] = field(default_factory=dict)  # of channels far weaker than the others
    weak_energy: dict[str, Energy] = field(default_factory=lambda: defaultdict(Energy))
    by_sample: dict[str, float] = field(default_factory=dict)  # the SQNR of the worst output, for the worst samples
    decisions: Counter[str] = field(default_factory=Counter)
    agreements: Counter[str] = field(default_factory=Counter)

    def worst_samples(self) -> list[tuple[str, float]]:
        return sorted(self.by_sample.items(), key=lambda item: item[1])[:_WORST_SAMPLES]

    def add(self, batch: Batch, reference: Tensors, actual: Tensors) -> None:
        if len(self.by_sample) > 2 * _WORST_SAMPLES:
            self.by_sample = dict(self.worst_samples())
        for name, wanted in reference.items():
            self.energy[name] += (energy := Energy.between(wanted, actual[name]))
            self.by_sample[batch.name] = min(self.by_sample.get(batch.name, np.inf), energy.sqnr_db)
            if self.masks.get(name) is not None and wanted.shape == actual[name].shape:
                weak = spread_mask(self.masks[name], wanted)
                self.weak_energy[name] += Energy.between(wanted[weak], actual[name][weak])
            if (agreeing := top1_agreement(wanted, actual[name])) is not None:
                self.decisions[name] += len(agreeing)
                self.agreements[name] += int(agreeing.sum())


@dataclass(frozen=True)
class Verification:
    runtime: str
    kernels: Kernels
    verified_by: VerifiedBy
    comparison: Comparison | None = None
    seconds: tuple[float, float] | None = None  # float, quantized
    fused_and_unfused: dict[str, tuple[float, float]] = field(default_factory=dict)  # SQNR on a few samples
    judgement: Judgement | None = None
    phases: tuple[PhaseSpeed, PhaseSpeed] | None = None  # a decoder's prefill and decoding
    profile: Sequence[KernelCall] = ()


def verify(
    deployed: Deployment,
    reference: Runner,
    baseline: Runner,
    samples: Samples | None,
    hints: TaskHints,
    progress: Progress,
    *,
    keep_worst: bool = False,
) -> Verification:
    """Compare the deployed model with `reference`, and time it against `baseline`.

    `keep_worst` keeps the worst samples' outputs for the report's pictures.
    """
    if samples is None:
        return Verification(deployed.runtime, deployed.kernels, deployed.verified_by)
    samples = spread(samples)
    fused = Stream(deployed.runner.run, samples, replays=True)
    unfused = deployed.unfused and Stream(deployed.unfused.run, samples)
    checked_rows = set(samples.rows[:_UNFUSED_SAMPLES])

    def run(batch: Batch) -> tuple[Batch, list[Tensors]]:
        outputs = [run_batch(reference.run, batch), run_batch(fused.runner(batch), batch)]
        if unfused and batch.rows[0] in checked_rows:
            outputs.append(unfused.runner(batch)(batch.feeds))
        return batch, [task_outputs(found, batch) for found in outputs]

    results = samples.map(run, progress, "Verifying")
    first = list(islice(results, _MASK_SAMPLES))
    masks = {name: weak_channels([outputs[0][name] for _, outputs in first]) for name in _numbers(first[0][1][0])}
    whole, fused_part, unfused_part = Comparison(masks=masks), Comparison(), Comparison()

    def compared() -> Iterator[Run]:
        for batch, (wanted, actual, *unfused_outputs) in chain(first, results):
            whole.add(batch, _numbers(wanted), actual)
            if unfused_outputs:
                fused_part.add(batch, _numbers(wanted), actual)
                unfused_part.add(batch, _numbers(wanted), unfused_outputs[0])
            yield Run(batch, wanted, actual)

    judgement = Judgement(hints, compared(), samples, keep_worst=keep_worst)
    verification = Verification(deployed.runtime, deployed.kernels, deployed.verified_by, whole, judgement=judgement)
    if deployed.timed is None:
        return verification

    # The SQNR of a list whose rows can be reordered means nothing.
    listed = {name for task in judgement.tasks if task.shapes_may_differ for name in task.outputs}
    pairs = {
        name: (energy.sqnr_db, unfused_part.energy[name].sqnr_db)
        for name, energy in fused_part.energy.items()
        if name not in listed or name in smooth_outputs(hints.model)
    }
    feeds = next(samples.batches()).feeds
    if deployed.timed_float is not None:
        before, after = median_seconds([deployed.timed_float(feeds), deployed.timed(feeds)], _TIMING_SECONDS)
    elif isinstance(baseline, LayerwiseSession):
        before, (after,) = baseline.seconds(feeds), median_seconds([deployed.timed(feeds)], _TIMING_SECONDS)
    else:
        before, after = median_seconds([lambda: baseline.run(feeds), deployed.timed(feeds)], _TIMING_SECONDS)
        verification = replace(verification, phases=time_phases(deployed, baseline, samples))
    profile = deployed.profile(feeds) if deployed.profile and after > _SHORTEST_PROFILED else ()
    return replace(verification, seconds=(before, after), fused_and_unfused=pairs, profile=profile)


def _numbers(outputs: Tensors) -> Tensors:
    return {name: array for name, array in outputs.items() if array.dtype.kind in "iufb"}

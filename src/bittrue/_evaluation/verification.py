"""Run the written file on the real runtime, beside the user's float model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from bittrue._backends.deployment import Deployment, Kernels, VerifiedBy
from bittrue._data.samples import Batch, Samples
from bittrue._execution.layerwise import LayerwiseSession
from bittrue._execution.outputs import comparable
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._execution.streams import Stream
from bittrue._execution.timing import median_seconds
from bittrue._numerics.channel_groups import spread_mask, weak_channels
from bittrue._numerics.metrics import Energy, top_classes
from bittrue._support.arrays import Array, Tensors
from bittrue._support.progress import Progress

_UNFUSED_SAMPLES = 3
_MASK_SAMPLES = 8
WORST_SAMPLES = 5
_TIMING_SECONDS = 0.2


@dataclass
class Comparison:
    """Running totals over samples, by output name."""

    energy: dict[str, Energy] = field(default_factory=lambda: defaultdict(Energy))
    masks: Mapping[str, Array | None] = field(default_factory=dict)  # of channels far weaker than the others
    weak_energy: dict[str, Energy] = field(default_factory=lambda: defaultdict(Energy))
    by_sample: dict[str, float] = field(default_factory=dict)  # the SQNR of the worst output, for the worst samples
    decisions: Counter[str] = field(default_factory=Counter)
    agreements: Counter[str] = field(default_factory=Counter)
    labelled: int = 0
    float_correct: int = 0
    gained: int = 0  # right only after quantization
    lost: int = 0
    classes: int = 0

    def worst_samples(self) -> list[tuple[str, float]]:
        return sorted(self.by_sample.items(), key=lambda item: item[1])[:WORST_SAMPLES]

    def add(self, batch: Batch, reference: Tensors, actual: Tensors) -> None:
        labels = batch.labels
        if len(self.by_sample) > 2 * WORST_SAMPLES:
            self.by_sample = dict(self.worst_samples())
        for name, wanted in reference.items():
            self.energy[name] += (energy := Energy.between(wanted, actual[name]))
            self.by_sample[batch.name] = min(self.by_sample.get(batch.name, np.inf), energy.sqnr_db)
            if self.masks.get(name) is not None and wanted.shape == actual[name].shape:
                weak = spread_mask(self.masks[name], wanted)
                self.weak_energy[name] += Energy.between(wanted[weak], actual[name][weak])
            expected = top_classes(wanted) if wanted.shape == actual[name].shape else None
            chosen = top_classes(actual[name])
            if expected is None or chosen is None:
                continue
            self.decisions[name] += len(expected)
            self.agreements[name] += int(np.sum(expected == chosen))
            if labels is not None and len(labels) == len(expected):
                before, after = expected == labels, chosen == labels
                self.labelled += len(labels)
                self.float_correct += int(before.sum())
                self.gained += int(np.sum(after & ~before))
                self.lost += int(np.sum(before & ~after))
                self.classes = wanted.size // len(labels)
                labels = None  # they belong to the first output that gives one class for each sample


@dataclass(frozen=True)
class Verification:
    runtime: str
    kernels: Kernels
    verified_by: VerifiedBy
    comparison: Comparison | None = None
    seconds: tuple[float, float] | None = None  # float, quantized
    fused_and_unfused: dict[str, tuple[float, float]] = field(default_factory=dict)  # SQNR on a few samples


def verify(
    deployed: Deployment, reference: Runner, baseline: Runner, samples: Samples | None, progress: Progress
) -> Verification:
    if samples is None:
        return Verification(deployed.runtime, deployed.kernels, deployed.verified_by)
    fused, unfused = (
        Stream(deployed.runner.run, samples, replays=True),
        deployed.unfused and Stream(deployed.unfused.run, samples),
    )
    checked_rows = set(samples.rows[:_UNFUSED_SAMPLES])

    def run(batch: Batch) -> tuple[Batch, list[Tensors]]:
        outputs = [run_batch(reference.run, batch), run_batch(fused.runner(batch), batch)]
        if unfused and batch.rows[0] in checked_rows:
            outputs.append(unfused.runner(batch)(batch.feeds))
        return batch, [comparable(found, batch) for found in outputs]

    results = samples.map(run, progress, "Verifying")
    first = list(islice(results, _MASK_SAMPLES))
    masks = {name: weak_channels([outputs[0][name] for _, outputs in first]) for name in first[0][1][0]}
    whole, fused_part, unfused_part = Comparison(masks=masks), Comparison(), Comparison()
    for batch, (wanted, actual, *literal) in chain(first, results):
        whole.add(batch, wanted, actual)
        if literal:
            fused_part.add(batch, wanted, actual)
            unfused_part.add(batch, wanted, literal[0])
    pairs = {name: (energy.sqnr_db, unfused_part.energy[name].sqnr_db) for name, energy in fused_part.energy.items()}
    if deployed.timed is None:
        return Verification(deployed.runtime, deployed.kernels, deployed.verified_by, whole)

    feeds = next(samples.batches()).feeds
    if isinstance(baseline, LayerwiseSession):
        before, (after,) = baseline.seconds(feeds), median_seconds([deployed.timed(feeds)], _TIMING_SECONDS)
    else:
        before, after = median_seconds([lambda: baseline.run(feeds), deployed.timed(feeds)], _TIMING_SECONDS)
    return Verification(deployed.runtime, deployed.kernels, deployed.verified_by, whole, (before, after), pairs)

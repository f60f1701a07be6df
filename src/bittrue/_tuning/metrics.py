"""Score a model, with a built-in metric or the user's own."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bittrue._data.labels import are_classes
from bittrue._data.samples import Batch, Samples, open_samples
from bittrue._data.sources import SourceReader
from bittrue._execution.outputs import collect_outputs, comparable
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._execution.streams import Stream
from bittrue._numerics.metrics import Energy, top_classes
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError, suggest
from bittrue._support.progress import Progress

MetricFunction = Callable[[Callable[[Any], Any]], ArrayLike]
_BUILT_IN = ("top1", "top5", "agreement", "sqnr")


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool = True
    function: MetricFunction | None = None

    @classmethod
    def parse(cls, given: str | MetricFunction | None, samples: Samples | None, *, higher_is_better: bool) -> Self:
        if callable(given):
            return cls(getattr(given, "__name__", type(given).__name__), higher_is_better, given)
        if samples is None:
            raise InputError("The built-in metrics need samples to judge on. Give some with --eval.")
        name = (given or ("top1" if are_classes(samples.labels) else "sqnr")).lower().replace("-", "")
        if name not in _BUILT_IN and not re.fullmatch("top[1-9][0-9]*", name):
            raise InputError(f"There is no metric {given!r}. {suggest(name, _BUILT_IN)}")
        if name.startswith("top") and not are_classes(samples.labels):
            raise InputError(
                f"The metric {name} needs labels, and --eval has none. Add them, or choose agreement or sqnr."
            )
        return cls(name)

    @property
    def identity(self) -> str:
        """It changes when the function's own code does."""
        code = getattr(self.function, "__code__", None)
        constants = [one for one in code.co_consts if not hasattr(one, "co_code")] if code else []
        digest = hashlib.sha256(code.co_code + repr(constants).encode()).hexdigest()[:16] if code else ""
        return f"{self.name} {self.higher_is_better} {digest}"

    def scores(self, model: Runner, reference: Runner, samples: Samples) -> Array:
        """One number, or one for each sample."""
        if self.function is not None:
            return _checked(self.function(_plain_runner(model, samples)), self.name)
        stream, needs_reference = Stream(model.run, samples), not self.name.startswith("top") and model is not reference

        def both(batch: Batch) -> tuple[Batch, Tensors, Tensors]:
            actual = comparable(run_batch(stream.runner(batch), batch), batch)
            return batch, comparable(reference.run(batch.feeds), batch) if needs_reference else actual, actual

        results = samples.map(both, Progress(), "")
        if self.name != "sqnr":
            return np.concatenate([self._hits(*result) for result in results])
        energies: dict[str, Energy] = {}
        for _, wanted, actual in results:
            for name in wanted.keys() - samples.links.keys():
                energies[name] = energies.get(name, Energy()) + Energy.between(wanted[name], actual[name])
        return np.asarray(1 - 10 ** (-min(energy.sqnr_db for energy in energies.values()) / 10))

    def _hits(self, batch: Batch, wanted: Tensors, actual: Tensors) -> Array:
        for name, scores in actual.items():
            expected, chosen = top_classes(wanted[name]), top_classes(scores)
            if expected is None or chosen is None or len(expected) != len(chosen):
                continue
            if self.name == "agreement":
                agreeing = expected == chosen
                return np.asarray(
                    agreeing.reshape(len(batch.rows) if len(agreeing) % len(batch.rows) == 0 else 1, -1).mean(axis=1)
                )
            if batch.labels is not None and len(chosen) == len(batch.labels):
                best = np.argsort(-scores.reshape(len(chosen), -1), axis=1, kind="stable")[:, : int(self.name[3:])]
                return np.asarray((best == batch.labels[:, None]).any(axis=1), float)
        raise InputError(
            f"The metric {self.name} needs an output of class scores, and the model has none. Choose sqnr."
        )


def _plain_runner(model: Runner, like: Samples) -> Callable[[Any], Any]:
    def run(data: Any) -> Any:
        samples = open_samples(data, SourceReader(like.inputs, links=like.links), "the metric's data")
        outputs = collect_outputs(model.run, samples, Progress())
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    return run


def _checked(result: Any, name: str) -> Array:
    try:
        scores = np.asarray(result, float)
    except (TypeError, ValueError):
        scores = np.zeros(0)
    if not scores.size or result is None:
        raise InputError(
            f"The metric {name} returned {type(result).__name__}. Return a number, or a score for each sample."
        )
    return scores.reshape(-1) if scores.size > 1 else scores.reshape(())

"""Whether a plan would run slower than float, by its target's cost model."""

from contextlib import suppress
from functools import cached_property

from bittrue._backends.backend import Backend
from bittrue._data.samples.samples import Samples
from bittrue._graph.core.serial import constant_bytes
from bittrue._graph.patterns.layers import all_layers
from bittrue._pipeline.run import starting_point
from bittrue._plan.plan import Mode, State
from bittrue._plan.recipe import read_recipe
from bittrue._plan.specs import make_plan
from bittrue._readers.source import SourceModel
from bittrue._support.errors import InputError

_SHORTEST_SECONDS = 1e-3  # under that, the costs of calls and caches outweigh what the model knows
_LEAST_SPEEDUP = 1.05  # by the estimate, which is off by about that much
_MOST_BYTES = 128 << 20  # a larger model's time goes into its weights, where integers always win
_FLOAT = {"weights": {"format": "float"}, "activations": {"format": "float"}}


def float_state(source: SourceModel, backend: Backend, samples: Samples) -> State:
    """The user's model as the target runs it without quantization."""
    model, constraints = starting_point(source, read_recipe(_FLOAT), backend, samples)
    return State(model, make_plan(model, constraints, {}))


class SpeedEstimate:
    def __init__(self, source: SourceModel, backend: Backend, samples: Samples) -> None:
        self._source, self._backend, self._samples = source, backend, samples
        self._feeds = next(samples.batches()).feeds

    def speedup(self, state: State) -> float | None:
        """None where there is no estimate."""
        model = state.model
        computes = any(state.plan.mode(layer.name) in (Mode.INTEGER, Mode.DYNAMIC) for layer in all_layers(model))
        if not computes or self._source.rounds or constant_bytes(model) > _MOST_BYTES:
            return None
        seconds = self._backend.estimated_seconds(state, self._feeds)
        if seconds is None or seconds < _SHORTEST_SECONDS / _LEAST_SPEEDUP or self._float_seconds < _SHORTEST_SECONDS:
            return None
        return self._float_seconds / seconds

    def shortfall(self, state: State) -> float | None:
        """The estimated speedup, if it is not worth the error of integer activations."""
        speedup = self.speedup(state)
        return speedup if speedup is not None and speedup < _LEAST_SPEEDUP else None

    @cached_property
    def _float_seconds(self) -> float:
        with suppress(InputError):  # the target lacks a float kernel
            state = float_state(self._source, self._backend, self._samples)
            return self._backend.estimated_seconds(state, self._feeds) or 0.0
        return 0.0

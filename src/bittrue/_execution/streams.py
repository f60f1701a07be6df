"""Run a streaming model, whose state outputs are fed back with the next frame."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Batch, Samples
from bittrue._data.sources.columns import Column, Spool
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._graph.core.variables import CONTINUES, variable_state_map
from bittrue._support.arrays import Array, Tensors, shape_text
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress

_Run = Callable[[Mapping[str, Array]], dict[str, Any]]


class Stream:
    """Feeds a model its own state from frame to frame, so that errors accumulate as they will in use.

    Where a clip starts or frames are missing, the batch's recorded state is used. For a stateless model this does
    nothing. A TFLite file's variables cannot be set from outside, so with `replays` the frames before a batch are run
    first.
    """

    def __init__(self, run: _Run, samples: Samples, *, replays: bool = False) -> None:
        self._run, self._samples = run, samples
        self._has_variables = bool(variable_state_map(samples.state_map))
        self._replays = replays and self._has_variables
        self._state: Tensors = {}
        self._next_row: int | None = None

    def runner(self, batch: Batch) -> _Run:
        """The function that runs this batch. Call it once, with the batch's feeds."""
        if not self._samples.is_stream:
            return self._run
        for earlier in self._skipped(batch.rows[0]).batches() if self._replays else ():
            run_batch(self._step(earlier), earlier)
        return self._step(batch)

    def _skipped(self, row: int) -> Samples:
        """The frames since the last one that ran, or since the state last started afresh."""
        samples, first = self._samples, row
        while first != self._next_row and not samples.starts_clip(first) and first - 1 in samples.recorded:
            first -= 1
        return samples.select(range(first, row))

    def _step(self, batch: Batch) -> _Run:
        row, state = batch.rows[0], {}
        if row == self._next_row and not self._samples.starts_clip(row):
            state = self._state | ({CONTINUES: np.asarray(True)} if self._has_variables else {})

        def run(feeds: Mapping[str, Array]) -> dict[str, Any]:
            outputs = self._run({**feeds, **state})
            self._state = {
                name: outputs[output] for output, name in self._samples.state_map.items() if output in outputs
            }
            self._next_row = batch.rows[-1] + 1
            self._check_state()
            return outputs

        return run

    def _check_state(self) -> None:
        outputs = {name: output for output, name in self._samples.state_map.items()}
        for model_input in self._samples.inputs:
            state = self._state.get(model_input.name)
            if state is not None and not (model_input.accepts(state.shape) and model_input.dtype == state.dtype):
                raise InputError(
                    f"The output {outputs[model_input.name]!r} ({shape_text(state.shape)}, {state.dtype}) "
                    f"does not fit the model's {model_input} of {model_input.dtype}. Check the pairs of --state."
                )


def with_float_state(samples: Samples, reference: Runner | None, progress: Progress) -> Samples:
    """Record the state that the float model has at each frame. Frames can then be used in any order."""
    if not samples.is_stream:
        return samples
    if reference is None:
        raise InputError("State cannot be fed back through an operator that ONNX Runtime lacks. Drop --state.")
    spools = {name: Spool() for name in samples.state_map.values()}
    places: dict[int, int] = {}

    def record(feeds: Mapping[str, Array]) -> dict[str, Any]:
        for name, spool in spools.items():
            spool.append(feeds[name])
        return reference.run(feeds)

    stream = Stream(record, samples)
    for batch in progress.track(samples.batches(), "Carrying state", len(samples)):
        places[batch.rows[0]] = len(places)
        run_batch(stream.runner(batch), batch)

    def column(spool: Spool) -> Column:
        return Column(len(spool), lambda row: np.asarray(spool[places[row]]), samples.name)

    carried = samples.with_columns({name: column(spool) for name, spool in spools.items()})
    carried.recorded = set(places)
    return carried

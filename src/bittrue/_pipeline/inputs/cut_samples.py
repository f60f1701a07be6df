"""Samples for a model whose front is cut off, from samples for the whole model."""

from collections.abc import Iterator, Sequence

from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.samples.samples import Samples, open_samples
from bittrue._data.sources.reader import SourceReader
from bittrue._execution.running import open_user_model, run_batch
from bittrue._readers.cutting import cut_source
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Tensors


def samples_at_cut(whole: SourceModel, cut: SourceModel, starts: Sequence[str], samples: Samples) -> Samples:
    """The part that is cut off runs in float, and the samples keep their labels."""
    inputs, front = model_inputs(cut.model), cut_source(whole, None, starts)
    runner = open_user_model(front.loadable, front.name, "float")

    def computed() -> Iterator[Tensors]:
        for batch in samples.batches():
            known = batch.feeds | run_batch(runner.run, batch)
            yield {one.name: batch.trim(known[one.name]) for one in inputs}

    result = open_samples(computed(), SourceReader(inputs, Preprocessing()), "the data", store=True)
    result.labels = samples.labels
    return result

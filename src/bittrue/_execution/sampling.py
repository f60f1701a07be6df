"""Let a language model continue some texts, with tokens drawn from its own probabilities."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from bittrue._execution.layerwise import open_model
from bittrue._graph.core.access import name_of
from bittrue._support.arrays import Array
from bittrue._support.process.deadline import check_time
from bittrue._support.process.threads import parallel_map

_MOST_AT_ONCE, _MOST_CACHE_BYTES = 64, 192 << 20  # of one batch of texts


def sample_texts(model: ir.Model, prompts: Sequence[Sequence[int]], length: int, seed: int) -> Iterator[Array]:
    """`length` tokens for each prompt, its own first. `model` takes tokens and `past.*`, and gives logits last."""
    tokens, *pasts = model.graph.inputs
    shapes = {name_of(past): [size if isinstance(size, int) else 0 for size in past.shape or ()] for past in pasts}
    per_text = sum(4 * length * heads * size for _, heads, _, size in shapes.values())
    batches = -(-len(prompts) // max(1, min(_MOST_AT_ONCE, _MOST_CACHE_BYTES // per_text)))
    batches += batches % 2 if len(prompts) > batches else 0  # so that two cores finish together
    session, logits = open_model(model), name_of(model.graph.outputs[-1])

    def continued(batch: int) -> Array:
        own, rng = prompts[batch::batches], np.random.default_rng([seed, batch])
        texts = np.array([[*prompt[:length], *[-1] * (length - len(prompt))] for prompt in own], np.int64)
        feeds = {name: np.zeros((len(own), *shape[1:]), np.float32) for name, shape in shapes.items()}
        for at in range(1, length):
            check_time()
            found = session.run(feeds | {name_of(tokens): texts[:, at - 1 : at]})
            feeds = {name: found[name.replace("past", "present", 1)] for name in shapes}
            scores = found[logits][:, -1]
            sums = np.exp(scores - scores.max(axis=1, keepdims=True)).cumsum(axis=1)
            drawn = (sums < rng.random((len(own), 1), np.float32) * sums[:, -1:]).sum(axis=1)
            texts[:, at] = np.where(texts[:, at] < 0, drawn, texts[:, at])
        return texts

    for texts in parallel_map(continued, range(batches)):
        yield from texts

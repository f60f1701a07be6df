"""Time a decoder's prefill, which is compute-bound, and its decoding, which is memory-bound."""

from functools import partial

import numpy as np

from bittrue._backends.deployment import Deployment, PhaseSpeed
from bittrue._data.samples.samples import Samples
from bittrue._data.streams.decoder_feeds import filled_caches, token_feeds, token_input
from bittrue._execution.session import Runner, RuntimeRefusalError
from bittrue._execution.timing import median_seconds

_PROMPT_TOKENS = 128
_TIMING_SECONDS = 0.2


def time_phases(deployed: Deployment, baseline: Runner, samples: Samples) -> tuple[PhaseSpeed, PhaseSpeed] | None:
    """None unless the model takes a prompt with an empty cache, and then single tokens."""
    inputs, feeds = samples.inputs, next(samples.batches()).feeds
    caches, tokens, timed = [one for one in inputs if one.is_cache], token_input(inputs), deployed.timed
    if not caches or timed is None or tokens is None or len(tokens.sizes) != 2 or tokens.sizes[1] is not None:
        return None
    if any(feeds[one.name].size for one in caches):
        return None
    own = feeds[tokens.name]
    # An encoder's decoder starts from a few tokens, and a small model may not have the positions for more.
    reads_encoder = any("encoder" in one.name for one in inputs)
    for count in [own.shape[1] - 1] if reads_encoder else [_PROMPT_TOKENS, own.shape[1] - 1]:
        text = own[:, np.arange(count + 1) % own.shape[1]]
        prefill = feeds | token_feeds(inputs, text[:, :count], 0)
        try:
            step = feeds | token_feeds(inputs, text[:, count:], count) | filled_caches(inputs, baseline.run(prefill))
            baseline.run(step)
        except RuntimeRefusalError:
            continue
        speeds = []
        for call in (prefill, step):
            before, after = median_seconds([partial(baseline.run, call), timed(call)], _TIMING_SECONDS)
            speeds.append(PhaseSpeed(count, 1000 * before, 1000 * after, before / after))
        return speeds[0], speeds[1]
    return None

"""The inputs of a decoder's calls, by the names that Hugging Face's and ONNX Runtime's exporters give them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from bittrue._data.samples.inputs import ModelInput
from bittrue._support.arrays import Array, Tensors

CACHE_SWITCH = "use_cache_branch"  # of a merged decoder, which holds the graphs with and without a cache
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_TOKEN_INPUTS = ("input_ids", "decoder_input_ids")
_CACHE_PREFIX = re.compile(r"^(past_key_values|present_key_values|past|present)", re.IGNORECASE)


def token_input(inputs: Sequence[ModelInput]) -> ModelInput | None:
    return next((one for one in inputs if one.name in _TOKEN_INPUTS), None)


def token_feeds(inputs: Sequence[ModelInput], tokens: Array, earlier: int) -> Tensors:
    """The tokens, mask and positions for `tokens`, [batch, token], which follow `earlier` cached ones."""
    batch, count = tokens.shape
    positions, feeds = np.arange(earlier, earlier + count), {}
    for one in inputs:
        if one.name in _TOKEN_INPUTS:
            values = tokens
        elif one.name == CACHE_SWITCH:
            values = np.full([1] * len(one.sizes), earlier > 0)
        elif one.is_mask and "encoder" not in one.name:
            values = np.ones((batch, earlier + count))
        elif "position" in one.name:
            values = positions if len(one.sizes) == 1 else np.tile(positions, (batch, 1))
        else:
            continue
        feeds[one.name] = values.astype(one.dtype)
    return feeds


def filled_caches(inputs: Sequence[ModelInput], outputs: Mapping[str, Array]) -> Tensors:
    """The next call's cache inputs, from this call's outputs. An empty output leaves its cache unchanged."""
    given = {_CACHE_PREFIX.sub("", name): array for name, array in outputs.items() if _CACHE_PREFIX.match(name)}
    found = {one.name: given.get(_CACHE_PREFIX.sub("", one.name)) for one in inputs if _CACHE_PREFIX.match(one.name)}
    return {name: array for name, array in found.items() if array is not None and array.size}

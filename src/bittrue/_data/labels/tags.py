"""Tags of words, as for named entities, placed on a text's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from bittrue._data.decoders.tokenizer import encode
from bittrue._data.labels.classes import UNLABELLED, label_indices
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError


@dataclass(frozen=True)
class TagLabel:
    tags: Array  # a class on each word's first token, and UNLABELLED on all others


def tag_label(
    words: Sequence[str], tags: Sequence[Any], tokenizer: Any, longest: int, classes: dict[str, int] | None, where: str
) -> TagLabel:
    if len(words) != len(tags):
        raise InputError(f"A text of {where} has {len(words)} words but {len(tags)} tags. Give a tag for each word.")
    texts = [" ".join(words[:count]) for count in range(len(words) + 1)]
    *starts, whole = (list(one.ids) for one in encode(tokenizer, texts, longest))
    placed = np.full(len(whole) + 1, UNLABELLED)  # the last takes the words that were cut off
    # A word begins where the tokens of the text before it part from those of the whole text.
    firsts = [next((at for at, pair in enumerate(zip_longest(one, whole)) if pair[0] != pair[1]), -1) for one in starts]
    placed[firsts] = label_indices([*map(str, tags)], classes, where)
    return TagLabel(placed[:-1])

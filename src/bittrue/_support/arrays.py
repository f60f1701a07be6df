"""Names for array types, and for shapes and values in messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]


def shape_text(shape: Sequence[object]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def span_text(values: Any) -> str:
    if values is None:
        return ""
    low, high = np.min(values), np.max(values)
    text = str if isinstance(low, np.integer) else "{:.3g}".format
    return text(low) if low == high else f"{text(low)} to {text(high)}"

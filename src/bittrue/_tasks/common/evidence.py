"""What a task is recognised from: the graph, and the float model's outputs on a few samples."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from bittrue._data.labels.classes import name_classes
from bittrue._data.samples.samples import Batch
from bittrue._graph.core.access import all_nodes, constant, input_at, name_of
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._support.arrays import Array, Tensors
from bittrue._tasks.common.choices import TaskChoices

_PICTURE_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_SMALLEST_PICTURE = 8  # pixels a side; smaller inputs are taken for feature arrays
_SUM_TOLERANCE = 0.02  # of probabilities, which may have come as float16 or as bytes
_UNIT_TOLERANCE = 1e-3  # about one step of float16 at 1


@dataclass(frozen=True)
class ImageInput:
    """The name, size and layout of the model's image input."""

    name: str
    height: int
    width: int
    channels: int
    channels_last: bool


def find_image_input(feeds: Tensors) -> ImageInput | None:
    for name, array in feeds.items():
        if array.ndim != 4 or array.dtype.kind not in "fiu":
            continue
        last = array.shape[1] not in _PICTURE_CHANNELS
        channels, height, width = np.moveaxis(array, -1, 1).shape[1:] if last else array.shape[1:]
        if channels in _PICTURE_CHANNELS and min(height, width) >= _SMALLEST_PICTURE:
            return ImageInput(name, height, width, channels, last)
    return None


@dataclass(frozen=True)
class Evidence:
    model: ir.Model
    batches: Sequence[Batch]
    outputs: Sequence[Tensors]  # of the float model, for each batch
    names: tuple[str, ...]  # the outputs that still need a task
    choices: TaskChoices = field(default_factory=TaskChoices)

    def first(self, name: str) -> Array:
        return self.outputs[0][name]

    def arrays(self, name: str) -> list[Array]:
        return [outputs[name] for outputs in self.outputs]

    def rows(self, name: str) -> Array:
        """All batches as one matrix, whose columns are the last axis. Batches where that differs are left out."""
        arrays = [np.atleast_1d(array) for array in self.arrays(name)]
        width = arrays[0].shape[-1]
        return np.concatenate([array.reshape(-1, width or 1) for array in arrays if array.shape[-1] == width])

    def span(self, name: str) -> tuple[float, float]:
        """The least and the greatest value of the output."""
        arrays = [array for array in self.arrays(name) if array.size]
        return min((float(one.min()) for one in arrays), default=0), max(
            (float(one.max()) for one in arrays), default=0
        )

    def is_float(self, name: str) -> bool:
        return self.first(name).dtype.kind == "f"

    def is_number(self, name: str) -> bool:
        return self.first(name).dtype.kind in "fiub"

    def is_whole(self, name: str) -> bool:
        """Whether the output holds only whole numbers, in whatever type, and not only zeros if it is float."""
        if not self.is_float(name):
            return self.is_number(name)
        arrays = self.arrays(name)
        return any(array.any() for array in arrays) and all((array == np.rint(array)).all() for array in arrays)

    def is_unit(self, name: str) -> bool:
        """Whether all values of the output lie between 0 and 1."""
        low, high = self.span(name)
        return bool(in_unit_range(np.array(low), np.array(high)))

    def is_distribution(self, name: str, axis: int = -1) -> bool:
        """Whether the output holds probabilities or log-probabilities along this axis."""
        array = self.first(name)
        if not array.size or array.shape[axis] < 2:
            return False
        return sums_to_one(np.exp(array) if array.max() <= 0 else array, axis)

    @property
    def image_input(self) -> ImageInput | None:
        return find_image_input(self.batches[0].feeds)

    @property
    def reads_tokens(self) -> bool:
        return any(array.dtype.kind == "i" and array.itemsize > 2 and array.ndim == 2 for array in self.feeds)

    @property
    def feeds(self) -> list[Array]:
        return list(self.batches[0].feeds.values())

    @property
    def has_class_labels(self) -> bool:
        return name_classes(self.batches[0].labels)

    def producers(self, name: str) -> list[ir.Node]:
        """The nodes that compute an output's values, before these are moved, joined or converted."""
        waiting = [value for value in self.model.graph.outputs if name_of(value) == name]
        found, seen = [], set[ir.Node]()
        while waiting:
            node = waiting.pop().producer()
            if node is None or node in seen:
                continue
            seen.add(node)
            if kind_of(node) is Kind.JOIN:
                waiting += filter(None, node.inputs)
            elif kind_of(node) in (Kind.MOVE, Kind.CONVERSION) or has(node, Trait.CASTS):
                waiting += filter(None, node.inputs[:1])
            else:
                found.append(node)
        return found

    def last_layer(self, name: str) -> ir.Node | None:
        """The linear layer that computes an output, with no more than a bias, a factor or pooling after it."""
        node = next(iter(self.producers(name)), None)
        while node is not None and kind_of(node) is not Kind.LINEAR:
            if not (has(node, Trait.ADDS | Trait.MULTIPLIES | Trait.POOLS) or kind_of(node) in _PASSING):
                return None
            operands = node.inputs if has(node, Trait.ADDS | Trait.MULTIPLIES) else node.inputs[:1]
            sources = [value.producer() for value in operands if value is not None and not _is_stored(value)]
            node = sources[0] if sources else None
        return node

    def embedding_tables(self) -> list[tuple[int, int]]:
        """The number of rows and the width of each embedding table."""
        looked_up = [input_at(node, 0) for node in all_nodes(self.model.graph) if has(node, Trait.LOOKS_UP)]
        stored = [ir.convenience.get_const_tensor(_stored_source(value)) for value in looked_up if value is not None]
        shapes = [tensor.shape.numpy() for tensor in stored if tensor is not None]
        return [(shape[0], shape[1]) for shape in shapes if len(shape) == 2]


_PASSING = (Kind.MOVE, Kind.CONVERSION)


def _stored_source(value: ir.Value) -> ir.Value:
    """The value before a Cast or DequantizeLinear of stored weights."""
    node = value.producer()
    source = input_at(node, 0) if node is not None and has(node, Trait.DEQUANTIZES | Trait.CASTS) else None
    return source or value


def _is_stored(value: ir.Value) -> bool:
    node = value.producer()
    if constant(_stored_source(value)) is not None:
        return True
    return node is not None and (not node.inputs or all(constant(one) is not None for one in node.inputs if one))


def is_named(name: str, words: str) -> bool:
    """Whether a word of the name starts with one of these, which are separated by `|`."""
    return re.search(f"(?<![a-z])({words})", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()) is not None


def in_unit_range(low: Array, high: Array) -> Array:
    return np.asarray((low >= -_UNIT_TOLERANCE) & (high <= 1 + _UNIT_TOLERANCE))


def sums_to_one(array: Array, axis: int = -1) -> bool:
    return bool(array.size and array.min() >= 0 and np.abs(array.sum(axis=axis) - 1).max() < _SUM_TOLERANCE)

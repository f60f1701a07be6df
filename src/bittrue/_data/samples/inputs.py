"""What a model's inputs expect, and how an array is made to fit one."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import name_of
from bittrue._graph.core.variables import initial_value
from bittrue._graph.patterns.caches import head_sizes, is_cache
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError

_COLOUR_COUNTS = (1, 3, 4)
_NOT_A_BATCH = re.compile(r"seq|time|len|node|edge|frame|token|point|^t$", re.IGNORECASE)


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int | str | None, ...] | None  # None if even the rank is unknown
    qparams: QParams | None = None  # of an integer input that stands for real values
    is_cache: bool = False  # a decoder's keys or values of earlier tokens
    initial: Array | None = field(default=None, compare=False)  # of a variable that does not start from zeros

    def __str__(self) -> str:
        shape = "any shape" if self.shape is None else shape_text(self.shape)
        return f"input {self.name!r} ({shape})"

    @property
    def is_mask(self) -> bool:
        return "mask" in self.name.lower() and len(self.sizes) == 2

    @property
    def takes_text(self) -> bool:
        return self.dtype.kind == "U"

    @property
    def real_dtype(self) -> np.dtype[np.generic]:
        """The type of the samples' values: float32 for a quantized input."""
        return self.dtype if self.qparams is None else np.dtype(np.float32)

    @property
    def sizes(self) -> tuple[int | None, ...]:
        return tuple(size if isinstance(size, int) else None for size in self.shape or ())

    @property
    def fixed_batch(self) -> int | None:
        return self.sizes[0] if self.sizes else None

    @property
    def has_dynamic_batch(self) -> bool:
        """Whether rows along axis 0 are independent samples, as far as the names of the axes tell."""
        if not self.shape:
            return self.shape is None
        names = [size.lower() if isinstance(size, str) else "" for size in self.shape]
        elsewhere = _NOT_A_BATCH.search(names[0]) or any("batch" in name for name in names[1:])
        return self.fixed_batch is None and ("batch" in names[0] or not elsewhere)

    @property
    def colour_axis(self) -> int | None:
        """The channel axis, counted from the end, if the input is shaped like an image."""
        if len(self.sizes) not in (3, 4):
            return None
        first, last = self.sizes[-3], self.sizes[-1]
        if first in _COLOUR_COUNTS and not (first == 1 and len(self.sizes) == 3 and last == 3):
            return -3
        return -1 if last in _COLOUR_COUNTS else -3

    def takes_type(self, dtype: np.dtype[np.generic]) -> bool:
        return dtype.kind in ("USO" if self.takes_text else "iufb")

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape can be fed. One row also passes for a fixed batch, which `Samples` fills."""
        if self.shape is None:
            return True
        if len(shape) != len(self.sizes):
            return False
        wanted = (1, *self.sizes[1:]) if len(shape) > 1 and shape[0] == 1 else self.sizes
        return all(size is None or size == actual for size, actual in zip(wanted, shape, strict=True))

    def arrange(self, sample: Array) -> Array | None:
        """The sample with the input's axes, or None. Only axes of length one and the channels' place change."""
        if self.shape is None:
            return sample[None]
        rank = len(self.sizes)
        while sample.ndim > rank and sample.shape[0] == 1:
            sample = sample[0]
        forms = [sample[None], sample]
        if rank >= 3:
            forms += [sample[None, None], sample[None, ..., None]]
        if rank == 4 and sample.ndim in (3, 4):
            batch = sample if sample.ndim == 4 else sample[None]
            forms.append(np.moveaxis(batch, -1, 1) if self.colour_axis == -3 else np.moveaxis(batch, 1, -1))
        return next((form for form in forms if self.accepts(form.shape)), None)

    def require(self, sample: Array, sample_name: str) -> Array:
        arranged = self.arrange(sample)
        if arranged is None:
            raise InputError(
                f"Expected samples that fit the model's {self}, but {sample_name} is {shape_text(sample.shape)}. "
                "Reshape or resize it first; only image files are resized for you."
            )
        return arranged

    def convert(self, values: Array, sample_name: str) -> Array:
        """Cast or quantize to the input's type. Values that an integer type cannot hold are refused."""
        if self.takes_text:
            return values.astype(str)
        if self.qparams is not None and values.dtype != self.dtype:
            if not np.isfinite(values).all():
                raise InputError(
                    f"{sample_name} holds NaN or infinity, which the model's {self} cannot take. Remove it."
                )
            return self.qparams.quantize(values)
        with np.errstate(over="ignore", invalid="ignore"):
            converted = values.astype(self.dtype, order="C", copy=False)
        if self.dtype.kind in "iub" and not np.array_equal(converted, values) and np.isfinite(values).all():
            raise InputError(
                f"Expected {self.dtype} values for the model's {self}, but {sample_name} has others, from "
                f"{values.min():g} to {values.max():g}. Give whole numbers in that type's range, without normalization."
            )
        return converted


def with_caches(
    inputs: Sequence[ModelInput], all_inputs: Sequence[ModelInput], keys: Container[str]
) -> list[ModelInput]:
    """`inputs`, and the decoder caches that the samples give by name. Other caches stay empty."""
    return [*inputs, *(one for one in all_inputs if one.is_cache and one.name in keys and one not in inputs)]


def model_inputs(model: ir.Model) -> list[ModelInput]:
    inputs = []
    for value in model.graph.inputs:
        kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        if not isinstance(kind, ir.TensorType):
            raise InputError(
                f"The model's input {value.name!r} is {kind or 'a map'}, and Bittrue feeds only tensors. "
                "Export the part of the model after that input's decoding."
            )
        shape = None
        if value.shape is not None:
            # Some exporters write -1 or 0 for a dynamic axis.
            shape = tuple((size if size > 0 else None) if isinstance(size, int) else size.value for size in value.shape)
        if (cache := is_cache(value, model.graph)) and shape:
            heads = head_sizes(value)
            shape = tuple(size if isinstance(size, int) else heads.get(axis, size) for axis, size in enumerate(shape))
        dtype = np.dtype(str) if kind.dtype == ir.DataType.STRING else kind.dtype.numpy()
        inputs.append(ModelInput(name_of(value), dtype, shape, is_cache=cache, initial=initial_value(value)))
    return inputs

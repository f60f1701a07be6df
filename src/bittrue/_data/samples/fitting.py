"""Fit decoded samples to a model's inputs: their axes, normalization and type, and a fixed batch size."""

from collections.abc import Mapping, Sequence

import numpy as np

from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError


class Fitter:
    def __init__(self, preprocessing: Preprocessing, varying: Sequence[ModelInput]) -> None:
        """`varying` are the inputs that differ from sample to sample. Only they can be normalized."""
        self._preprocessing = preprocessing
        self._normalized = _inputs_to_normalize(varying) if preprocessing.normalizes else []

    def fit(self, sample: Array, model_input: ModelInput, sample_name: str) -> Array:
        values = model_input.require(sample, sample_name)
        if model_input in self._normalized:
            values = self._preprocessing.normalize(values, model_input)
        return model_input.convert(values, sample_name)


def batches_to_fill(inputs: Sequence[ModelInput], single: Tensors) -> dict[str, int]:
    """By input, the fixed batch sizes that one sample does not fill."""
    return {one.name: one.fixed_batch for one in inputs if one.fixed_batch and one.fixed_batch > len(single[one.name])}


def fill_batch(
    singles: Sequence[Tensors], inputs: Sequence[ModelInput], sizes: Mapping[str, int], name: str
) -> Tensors:
    """The feeds of one run. If there are too few samples for the fixed batch `sizes`, they repeat."""
    if not sizes:
        return singles[0]
    repeated = [singles[index % len(singles)] for index in range(max(sizes.values()))]
    stacked = [one for one in inputs if one.name in sizes or one.has_dynamic_batch]
    return singles[0] | {one.name: _stack(repeated, one, name) for one in stacked}


def _inputs_to_normalize(inputs: Sequence[ModelInput]) -> Sequence[ModelInput]:
    """The image inputs if there are any, else all float inputs but scalars, else the first numeric one."""
    floats = [one for one in inputs if one.real_dtype.kind == "f" and one.shape != ()]
    images = [one for one in floats if len(one.sizes) == 4]
    return images or floats or [one for one in inputs if not one.takes_text][:1]


def _stack(singles: Sequence[Tensors], model_input: ModelInput, name: str) -> Array:
    parts = [single[model_input.name] for single in singles]
    if len({part.shape for part in parts}) > 1:
        raise InputError(
            f"The model's {model_input} takes several samples at once, but {name} and those after it differ in "
            "shape. Pad them to one shape, or export the model with a dynamic batch."
        )
    return np.concatenate(parts)

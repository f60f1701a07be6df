"""Which output of a streaming model feeds which input, and the state that a clip starts from."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.columns import Column, constant_column
from bittrue._graph.core.variables import variable_state_map
from bittrue._support.errors import InputError, suggest

StateOption = Mapping[str, str] | Sequence[str] | str | None


def read_state_map(option: StateOption, inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """The input that each state output feeds, from a dict or `OUTPUT=INPUT` texts, and from the model's variables."""
    if isinstance(option, Mapping):
        pairs = list(option.items())
    else:
        pairs = [_pair(text) for text in ([option] if isinstance(option, str) else option or ())]
    for output, name in pairs:
        if output in inputs and name in outputs and output not in outputs:
            raise InputError(f"State is given as OUTPUT=INPUT. Did you mean {name}={output}?")
        if output not in outputs:
            raise InputError(f"The model has no output {output!r} to feed back. {suggest(output, outputs)}")
        if name not in inputs:
            raise InputError(f"The model has no input {name!r} to take the state. {suggest(name, inputs)}")
    pairs += variable_state_map(outputs).items()
    state_map = dict(pairs)
    if len(set(state_map.values())) < len(pairs):
        raise InputError("An output or input appears twice in --state. Name each once.")
    if state_map and len(state_map) == len(inputs):
        raise InputError("Every input is given as state, so none is left for the frames. Drop one from --state.")
    return state_map


def _pair(text: str) -> tuple[str, str]:
    output, separator, name = text.partition("=")
    if not separator:
        raise InputError(f"Expected OUTPUT=INPUT as state, but got {text!r}.")
    return output, name


def empty_cache(model_input: ModelInput) -> Column:
    shape = [size or int(axis == 0) for axis, size in enumerate(model_input.sizes)]
    return constant_column(np.zeros(shape, model_input.dtype), f"the empty cache {model_input.name}")


def zero_state(model_input: ModelInput) -> Column:
    shape = [size or 1 for size in model_input.sizes]
    state = np.zeros(shape, model_input.real_dtype) if model_input.initial is None else model_input.initial
    return constant_column(state, f"the first state of {model_input.name}")

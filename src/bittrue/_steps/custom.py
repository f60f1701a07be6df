"""User-defined steps, and the `Draft` through which they read and change a state."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bittrue._fitting.biases import with_correction
from bittrue._fitting.plan_edits import with_qparams, with_weights
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import fit_qparams
from bittrue._plan.plan import Origin, Role, State
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError, suggest


class Draft:
    """The quantized model as a custom step sees it. Changes are kept only if the guard measures a lower error.

    Values are those of the model as it now stands, so after equalization they differ from the file's.
    """

    __module__ = "bittrue"

    def __init__(self, state: State, measure: Callable[[State], float]) -> None:
        self._state, self._measure = state, measure
        self._layers = {layer.name: layer for layer in state.quantized_layers()}

    @property
    def layers(self) -> list[str]:
        """The quantized convolutions and matrix products, in execution order."""
        return list(self._layers)

    @property
    def tensors(self) -> list[str]:
        """The activations whose range can be set."""
        specs = self._state.plan.specs
        return [name for name, spec in specs.items() if spec.role is Role.ACTIVATION and spec.origin is Origin.OBSERVED]

    def weights(self, layer: str, *, quantized: bool = False) -> Array:
        """A copy of a layer's float weights, or of the real values that its integers stand for."""
        found = self._layer(layer)
        spec = self._state.plan.specs[name_of(found.weight)]
        return spec.fitted.dequantize(spec.codes) if quantized and spec.codes is not None else found.weights.copy()

    def set_weights(self, layer: str, values: ArrayLike) -> None:
        """Quantize these in place of the layer's float weights, within the target's constraints."""
        found = self._layer(layer)
        self._state = with_weights(self._state, found, _checked(values, found.weights.shape, f"the weights of {layer}"))

    def bias(self, layer: str) -> Array | None:
        """A copy of a layer's bias with the corrections so far, or None if it has none."""
        value = self._layer(layer).bias
        if value is None or (array := constant(value)) is None:
            return None
        return np.asarray(array + self._state.plan.corrections.get(name_of(value), np.float32(0)))

    def set_bias(self, layer: str, values: ArrayLike) -> None:
        found = self._layer(layer)
        if (array := constant(found.bias)) is None:
            raise InputError(f"{layer} has no bias to set. Check with draft.bias({layer!r}) first.")
        shift = _checked(values, array.shape, f"the bias of {layer}") - array
        self._state = replace(self._state, plan=with_correction(self._state.plan, found, shift))

    def range(self, tensor: str) -> tuple[float, float]:
        """The lowest and highest value of an activation's quantized range."""
        low, high = self._state.plan.specs[self._tensor(tensor)].fitted.bounds()
        return float(low), float(high)

    def set_range(self, tensor: str, low: float, high: float) -> None:
        """Cover this range and zero, here and in the tensors that share its scale."""
        plan, name = self._state.plan, self._tensor(tensor)
        if not np.isfinite([low, high]).all() or low >= high:
            raise InputError(f"The range of {tensor} cannot be {low} to {high}. Give finite ends, the lower first.")
        self._state = with_qparams(self._state, name, fit_qparams(plan.specs[name].format, low, high))

    def error(self) -> float:
        """The draft's noise-signal ratio on some calibration samples. The guard judges on others."""
        return self._measure(self._state)

    def _layer(self, name: str) -> Layer:
        if name not in self._layers:
            raise InputError(f"There is no quantized layer {name!r}. {suggest(name, self._layers)}")
        return self._layers[name]

    def _tensor(self, name: str) -> str:
        if name not in self.tensors:
            raise InputError(f"There is no activation {name!r} with a range of its own. {suggest(name, self.tensors)}")
        return name


UserStep = Callable[[Draft], object]


def apply_user_step(step: UserStep, state: State, measure: Callable[[State], float]) -> State:
    draft = Draft(state, measure)
    step(draft)
    return draft._state


def _checked(values: ArrayLike, shape: tuple[int, ...], what: str) -> Array:
    array = np.asarray(values, np.float32)
    if array.shape != shape:
        raise InputError(f"Expected {shape_text(shape)} values for {what}, but got {shape_text(array.shape)}.")
    if not np.isfinite(array).all():
        raise InputError(f"Expected finite values for {what}, but got NaN or infinity.")
    return array

"""What calibration did to a graph, in a form that can be applied again to trained weights.

Steps only rescale constants and add nodes. So their work is a graph whose constants are ratios, and no step needs
to be known here.
"""

import io
import json
from collections.abc import Collection
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir

from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.annotations import dump_annotations, restore_annotations
from bittrue._graph.core.editing import set_constant
from bittrue._graph.patterns.layers import Layer, all_layers, weight_values
from bittrue._plan.plan import Fallback, Plan, State
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError

_VERSION = 2
_NEARLY_ZERO = np.float32(1e-20)
_SWEEPS = 20  # only weights that hold zeros and have no bias need more than two
_SAME = 1e-5  # a ratio this close to one is one


@dataclass(frozen=True)
class Rescaling:
    """`stored` goes into checkpoints. It is a sequence of arrays in NumPy's format, without pickles."""

    stored: bytes

    @classmethod
    def between(cls, start: ir.Model, state: State) -> Self:
        model, arrays = state.model.clone(), dict[str, Array]()
        before = {name: constant(value) for name, value in start.graph.initializers.items()}
        layers = {name_of(layer.weight): layer for layer in all_layers(model)}
        ratios = {}
        for name, value in model.graph.initializers.items():
            old, new = before.get(name), constant(value)
            if old is None or new is None or old.shape != new.shape or new.dtype.kind != "f":
                continue
            if np.array_equal(old, new, equal_nan=True):
                ratios[name] = np.ones((), new.dtype)
            elif name in layers:
                bias = layers[name].bias
                outputs, inputs = _channel_factors(
                    layers[name], old, None if bias is None else before.get(name_of(bias))
                )
                arrays |= {f"outputs {name}": outputs, f"inputs {name}": inputs}
                ratios[name] = np.ones((), new.dtype)
            elif np.isfinite(old).all() and not new[old == 0].any():
                ratios[name] = (new / np.where(old == 0, 1, old)).astype(new.dtype)
        for name, ratio in ratios.items():
            set_constant(model.graph.initializers[name], ratio)
        fallbacks = {name: astuple(fallback) for name, fallback in state.plan.fallbacks.items()}
        return cls.packed(
            {"scaled": list(ratios), "fallbacks": fallbacks, "annotations": dump_annotations(model)}, model, arrays
        )

    @classmethod
    def packed(cls, about: dict[str, Any], model: ir.Model, arrays: dict[str, Array]) -> Self:
        """The inverse of `parts`, in the current version."""
        about = about | {"version": _VERSION, "vectors": list(arrays)}
        parts = [json.dumps(about).encode(), ir.serde.serialize_model(model).SerializeToString()]
        buffer = io.BytesIO()
        for array in (*(np.frombuffer(part, np.uint8) for part in parts), *arrays.values()):
            np.save(buffer, array)
        return cls(buffer.getvalue())

    def applied_to(self, start: ir.Model) -> State:
        """Rescale the constants of `start`, which may have been trained since. The plan has only the fallbacks."""
        about, graph, vectors = self.parts()
        model = ir.serde.deserialize_model(onnx.load_from_string(graph))
        restore_annotations(model, about["annotations"])
        for name in about["scaled"]:
            if (array := constant(start.graph.initializers.get(name))) is None:
                raise InputError(
                    f"The checkpoint has the tensor {name!r}, and this module has not. Prepare the same model with "
                    "the same arguments."
                )
            ratio = constant(model.graph.initializers[name])
            assert ratio is not None
            set_constant(model.graph.initializers[name], np.asarray(array * ratio))
        for layer in all_layers(model):
            if (outputs := vectors.get(f"outputs {layer.weight.name}")) is not None:
                inputs = layer.along_inputs(vectors[f"inputs {layer.weight.name}"])
                set_constant(layer.weight, layer.scale_outputs(outputs) * inputs)
        return State(model, Plan(fallbacks={name: Fallback(*fields) for name, fields in about["fallbacks"].items()}))

    def factors(self) -> dict[str, tuple[Array, Array]]:
        """The factors of the output channels and of the input channels, by the name of each rescaled weight."""
        vectors = self.parts()[2]
        names = [key.removeprefix("outputs ") for key in vectors if key.startswith("outputs ")]
        return {name: (vectors[f"outputs {name}"], vectors[f"inputs {name}"]) for name in names}

    def parts(self) -> tuple[dict[str, Any], bytes, dict[str, Array]]:
        """The JSON, the serialized graph, and the vectors by name."""
        buffer = io.BytesIO(self.stored)
        try:
            about, graph = json.loads(np.load(buffer).tobytes()), np.load(buffer).tobytes()
            if about["version"] <= _VERSION:
                return about, graph, {name: np.load(buffer) for name in about["vectors"]}
        except (ValueError, EOFError, KeyError) as error:
            raise InputError("The checkpoint's quantizers.rescaling is damaged. Load another checkpoint.") from error
        raise InputError("The checkpoint comes from a newer Bittrue. Upgrade to load it.")


def without_zeros(model: ir.Model, parameters: Collection[str]) -> ir.Model:
    """Replace zeros in biases and other trained vectors by a tiny value, so that a step's factor can be read off."""
    model = model.clone()
    weights = {value for node in model.graph for value in weight_values(node)}
    trained = [value for name, value in model.graph.initializers.items() if name in parameters and value not in weights]
    for value in (*trained, *(layer.bias for layer in all_layers(model) if layer.bias is not None)):
        if (array := constant(value)) is not None and array.dtype == np.float32 and not array.all():
            set_constant(value, np.where(array == 0, _NEARLY_ZERO, array))
    return model


def output_ratios(layer: Layer, weights: Array, base: Array) -> Array:
    """For each output channel, the least-squares factor from `base` to `weights`."""
    ours, theirs = (layer.to_matrix(array).astype(np.float64) for array in (weights, base))
    ratios = _quotient((ours * theirs).sum(axis=2), (theirs * theirs).sum(axis=2)).ravel()
    return np.where(np.abs(ratios - 1) < _SAME, 1, ratios).astype(np.float32)


def _channel_factors(layer: Layer, old: Array, old_bias: Array | None) -> tuple[Array, Array]:
    """Fit output and input factors by alternating least squares. A bias gives the output factors directly."""
    new, base = (layer.by_channel(array).astype(np.float64) for array in (layer.weights, old))
    products, squares = (new * base).sum(axis=2), (base * base).sum(axis=2)  # [group, output, input]
    bias = constant(layer.bias)
    known = bias is not None and old_bias is not None
    outputs = (_quotient(bias, old_bias) if known else np.ones(layer.output_channels)).reshape(layer.groups, -1, 1)  # type: ignore[arg-type]
    for _ in range(1 if known else _SWEEPS):
        inputs = _quotient((products * outputs).sum(1, keepdims=True), (squares * outputs**2).sum(1, keepdims=True))
        if not known:
            outputs = _quotient((products * inputs).sum(2, keepdims=True), (squares * inputs**2).sum(2, keepdims=True))
    return outputs.ravel().astype(np.float32), inputs.ravel().astype(np.float32)


def _quotient(above: Array, below: Array) -> Array:
    return np.asarray(np.divide(above, below, out=np.ones(above.shape), where=(below != 0) & (above != 0)))

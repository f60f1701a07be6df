"""What runs in place of one call of a PyTorch function: that function, with quantizers around it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from bittrue._differentiable.ops import call
from bittrue.torch._calls.scopes import Function, redirect_to
from bittrue.torch._calls.trace import tensors_in
from bittrue.torch._quantizers.quantizer import Quantizer
from bittrue.torch._quantizers.weights import Norm, WeightQuantizer


class LayerSignature(NamedTuple):
    """The positions of a layer function's arguments, and the axis of a matrix's output channels."""

    input: int = 0
    weight: int = 1
    bias: int | None = 2
    matrix_axis: int | None = None


LAYER_FUNCTIONS = {
    **{f"conv{kind}{rank}d": LayerSignature() for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "linear": LayerSignature(matrix_axis=0),
    "addmm": LayerSignature(1, 2, 0, matrix_axis=1),
    **dict.fromkeys(("matmul", "__matmul__", "mm"), LayerSignature(bias=None, matrix_axis=1)),
}
# For each of ONNX's gates, its place among PyTorch's.
GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


class BufferRef(NamedTuple):
    """A buffer that is looked up in its module on each use, so that it follows the module to other devices."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        return self.module._buffers[self.name]  # type: ignore[return-value]


class AppliedQuantizer(NamedTuple):
    """A quantizer at one place. The graph's tensor is the module's times `factors`."""

    quantizer: Quantizer
    factors: BufferRef | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.quantizer.forward(x, self.factors and self.factors.tensor)


class PlainCall:
    """Calls the function unchanged. Subclasses quantize its parameters, or replace it."""

    def __call__(self, function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return function(*arguments, **keywords)


@dataclass
class QuantizedCall:
    """Quantizes the inputs, runs `core`, and quantizes the result."""

    inputs: list[tuple[int, AppliedQuantizer]] = field(
        default_factory=list
    )  # by place among the tensors of the arguments
    core: PlainCall = field(default_factory=PlainCall)
    results: list[AppliedQuantizer] = field(default_factory=list)

    def __call__(self, function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        first = arguments[0] if arguments else None
        if len(self.inputs) == 1 and self.inputs[0][0] == 0 and isinstance(first, Tensor):
            arguments = (self.inputs[0][1](first), *arguments[1:])
        elif self.inputs:
            leaves, structure = _pytree.tree_flatten((arguments, keywords))
            places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
            for index, quantizer in self.inputs:
                leaves[places[index]] = quantizer(leaves[places[index]])
            arguments, keywords = _pytree.tree_unflatten(leaves, structure)
        result = self.core(function, arguments, keywords)
        name = function.__name__
        in_place = keywords.get("inplace") or name.startswith("__i") or (name.endswith("_") and name[-2] != "_")
        for quantizer in self.results:
            result = quantizer(result)
        if in_place and isinstance(first, Tensor) and result is not first:
            redirect_to(first, result)
        return result


@dataclass
class ArgumentRecorder(PlainCall):
    """Keeps the arguments of the latest call."""

    arguments: Sequence[Any] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    def __call__(self, function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.arguments, self.keywords = arguments, keywords
        return function(*arguments, **keywords)


def layer_parameters(signature: LayerSignature, arguments: Sequence[Any], keywords: Any) -> tuple[Any, Tensor | None]:
    def given(place: int | None, name: str) -> Any:
        return arguments[place] if place is not None and place < len(arguments) else keywords.get(name)

    return given(signature.weight, "weight"), given(signature.bias, "bias")


@dataclass
class LayerCall(PlainCall):
    """A convolution or a linear layer, with quantized weights and bias."""

    signature: LayerSignature
    transposed: bool  # whether the graph has the matrix the other way round
    quantizer: WeightQuantizer
    norm: Norm | None  # that is folded into it
    input_quantizer: Quantizer | None = None
    norm_frozen: bool = False

    def __call__(self, function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        weights, bias = layer_parameters(self.signature, arguments, keywords)
        weights, shift = self.quantizer.quantize_layer(
            weights.T if self.transposed else weights,
            bias,
            self.norm,
            None if self.input_quantizer is None else self.input_quantizer.scale,
            learns=self.norm is not None and self.norm.training and not self.norm_frozen,
        )
        arguments, keywords = list(arguments), dict(keywords)

        def give(place: int, name: str, tensor: Tensor) -> None:
            if place < len(arguments):
                arguments[place] = tensor
            else:
                keywords[name] = tensor

        give(self.signature.weight, "weight", weights.T if self.transposed else weights)
        if shift is not None and self.signature.bias is not None:
            give(self.signature.bias, "bias", shift if bias is None else bias + shift)
        result = function(*arguments, **keywords)
        return result if shift is None or self.signature.bias is not None else result + shift.to(result.dtype)


def recurrent_parameters(arguments: Sequence[Any]) -> int:
    """The position of the list of parameters, which is one later for packed sequences."""
    return 2 if isinstance(arguments[3], bool) else 3


def stacked_gates(matrices: Sequence[Tensor], order: Sequence[int]) -> Tensor:
    """Stack the matrices of the directions, with their gates in the given order."""
    gates = torch.stack(list(matrices)).chunk(len(order), 1)
    return torch.cat([gates[at] for at in order], 1)


@dataclass
class RecurrentCall(PlainCall):
    """An LSTM, a GRU or an RNN, with quantized weights."""

    order: tuple[int, ...]
    weights: list[tuple[list[int], WeightQuantizer]] = field(default_factory=list)  # with each direction's place

    def __call__(self, function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        at = recurrent_parameters(arguments)
        parameters, back = list(arguments[at]), [self.order.index(gate) for gate in range(len(self.order))]
        for places, quantizer in self.weights:
            stacked = stacked_gates([parameters[place] for place in places], self.order)
            quantized, _ = quantizer.quantize_layer(stacked, None, None, None, learns=False)
            for place, matrix in zip(places, stacked_gates(quantized.unbind(), back), strict=True):
                parameters[place] = matrix
        return function(*arguments[:at], parameters, *arguments[at + 1 :], **keywords)


class ActivationOp(NamedTuple):
    op_type: str  # empty for a clamp, whose limits are its other inputs
    attributes: dict[str, Any]
    inputs: list[str]
    output: str
    quantizer: Quantizer | None


@dataclass
class DecomposedActivation(PlainCall):
    """An activation function that the target computes in several steps, with integers between them, such as SiLU."""

    source: str
    place: int  # of that among the tensors of the arguments
    factors: tuple[BufferRef | None, BufferRef | None]  # of its input and its result
    constants: dict[str, BufferRef]
    ops: list[ActivationOp]

    def __call__(self, function: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        x = tensors_in((arguments, keywords))[self.place]
        values = {name: held.tensor for name, held in self.constants.items()}
        values[self.source] = x if self.factors[0] is None else x * self.factors[0].tensor
        for op_type, attributes, inputs, output, quantizer in self.ops:
            operands = [values[name] for name in inputs]
            result = call(op_type, operands, attributes)[0] if op_type else torch.clamp(*operands)
            values[output] = result if quantizer is None else quantizer(result)
        result = values[self.ops[-1].output]
        return (result if self.factors[1] is None else result / self.factors[1].tensor).to(x.dtype)

"""What a module was prepared from: its exported graph, its example and the options."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn

from bittrue._backends.registry import find_backend
from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.samples import Samples, open_samples
from bittrue._data.sources.reader import SourceReader
from bittrue._fitting.context import Context
from bittrue._graph.core.editing import set_constant
from bittrue._pipeline.run import starting_point
from bittrue._plan.recipe import read_recipe
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue.torch._calls.trace import Trace
from bittrue.torch._quantizers.hooks import HookFactory
from bittrue.torch._quantizers.quantizer import RangeEstimator


@dataclass(frozen=True)
class QuantizerSettings:
    """The estimator and the hooks, for weights or for activations."""

    estimator: RangeEstimator
    preprocess: HookFactory | None = None
    replacement: HookFactory | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Drop the hook factories, which may be lambdas. The hooks that they made are pickled with their quantizers."""
        return QuantizerSettings, (self.estimator,)


@dataclass(frozen=True)
class FloatSource:
    """Plain data that can be pickled with the module. Deep copies of the module share it."""

    title: str
    size: int
    graph: bytes = field(repr=False)  # as exported, without the values of the module's parameters and buffers
    parameters: dict[str, np.dtype[Any]]  # the names and types of those
    trace: Trace
    example: Tensors
    target: str
    recipe: dict[str, Any]
    weights: QuantizerSettings
    activations: QuantizerSettings
    freezes_oscillations: bool | None  # None: for narrow weights

    def __deepcopy__(self, _: object) -> Self:
        return self

    def source(self, module: nn.Module) -> SourceModel:
        """The exported graph, with the values that the module has now."""
        model, tensors = ir.serde.deserialize_model(onnx.load_from_string(self.graph)), tensors_by_name(module)
        for name, dtype in self.parameters.items():
            if name not in tensors:
                raise InputError(f"The module has lost {name} since it was prepared. Change it first, then prepare it.")
            tensor = tensors[name].detach().cpu()
            array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
            set_constant(model.graph.initializers[name], array.astype(dtype))
        return SourceModel(model, self.title, (), self.size)

    def samples(self, source: SourceModel) -> Samples:
        return open_samples(self.example, SourceReader(model_inputs(source.model)), "the example")

    def start(self, source: SourceModel) -> tuple[ir.Model, Context]:
        """The graph that the steps start from."""
        samples = self.samples(source)
        model, terms = starting_point(source, read_recipe(self.recipe), find_backend(self.target), samples)
        return model, Context(terms, samples, Progress(), 0)


def tensors_by_name(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def graph_without_parameters(source: SourceModel, module: nn.Module) -> tuple[bytes, dict[str, np.dtype[Any]]]:
    """The serialized graph with the module's tensors emptied, and the types of those tensors."""
    model, own, types = source.model.clone(), tensors_by_name(module), {}
    for name, value in model.graph.initializers.items():
        if name in own and value.dtype is not None:
            types[name] = value.dtype.numpy()
            set_constant(value, np.zeros(0, types[name]))
    return ir.serde.serialize_model(model).SerializeToString(), types

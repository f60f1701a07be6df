"""`prepare_qat`: calibrate a module for a target, and insert fake quantizers."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from torch import nn

from bittrue._backends.registry import find_backend
from bittrue._data.labels.classes import LABEL_KEYS
from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.splits import split_samples
from bittrue._data.sources.first_sample import example_feeds
from bittrue._graph.patterns.layers import is_embedding
from bittrue._pipeline.efforts import run_effort
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe, RecipeSource, read_recipe
from bittrue._readers.pytorch.module import device_of, parameter_names
from bittrue._readers.source import SourceModel
from bittrue._steps.registry import EFFORTS
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError, suggest
from bittrue.torch._assembly.assemble import assemble
from bittrue.torch._assembly.registry import CONTAINER
from bittrue.torch._prepared import Prepared, copy_of, route, uncompiled
from bittrue.torch._quantizers.hooks import HookFactory
from bittrue.torch._quantizers.quantizer import RangeEstimator, RangeType
from bittrue.torch._simulation.baseline import Baseline
from bittrue.torch._simulation.distillation import Distillation
from bittrue.torch._simulation.float_source import FloatSource, QuantizerSettings, graph_without_parameters
from bittrue.torch._simulation.rescaling import Rescaling, without_zeros
from bittrue.torch._simulation.simulation import Simulation
from bittrue.torch._tracing import trace_module

_LAYER_TYPES = {"Conv": ("Conv",), "ConvTranspose": ("ConvTranspose",), "Linear": ("Gemm", "MatMul")}


def prepare_qat(
    module: nn.Module,
    example: Any,
    *,
    target: str | None = None,
    weights: str | None = None,
    activations: str | None = None,
    weight_range: RangeType | None = None,
    activation_range: RangeType = "moving_average_abs_max",
    window: int = 10000,
    moving_rate: float = 0.9,
    operators: Sequence[str] | None = None,
    skip: str | Sequence[str] = (),
    recipe: RecipeSource | None = None,
    weight_preprocess: HookFactory | None = None,
    activation_preprocess: HookFactory | None = None,
    weight_quantizer: HookFactory | None = None,
    activation_quantizer: HookFactory | None = None,
    effort: str = "standard",
    distill: float = 0.0,
    freeze_oscillations: bool | None = None,
) -> Prepared:
    """A copy of the module that simulates the target's integers, and starts as the calibrated model.

    Args:
        example: One call's arguments: a tensor, a tuple or a dict. It is the calibration data, so give a real batch
            of about 100 samples.
        target, weights, activations, skip, recipe, effort: As for `bittrue.quantize`.
        weight_range: `"channel_wise_abs_max"` (the default where the target allows it), `"abs_max"`,
            `"range_abs_max"`, `"moving_average_abs_max"` or `"lsq"`.
        activation_range: One of the last four. `"abs_max"` exports as dynamic.
        window: How many steps `"range_abs_max"` looks back.
        moving_rate: The share of the past in `"moving_average_abs_max"`.
        operators: The kinds of layer to quantize, of `"Conv"`, `"ConvTranspose"` and `"Linear"`.
        weight_preprocess, activation_preprocess: Called with a `Site` for each tensor, they make a module that runs
            before its quantizer, or return None.
        weight_quantizer, activation_quantizer: The same, for a module that takes the quantizer's place.
        distill: The weight of `Prepared.distillation_loss`. Above 0, a copy of the float module is kept as teacher.
        freeze_oscillations: Hold a weight at one integer once it keeps jumping between two. By default, a weight of
            four bits or fewer.
    """
    _check_ranges(weight_range, activation_range, window, moving_rate)
    _check_module(module, effort, distill)
    if activation_range == "abs_max":
        if activations not in (None, "int8", "dynamic"):
            raise InputError(
                "abs_max activations export as dynamic, which has 8 bits. Choose another activation_range."
            )
        activations = "dynamic"
    backend, module = find_backend("onnxruntime" if target is None else target), uncompiled(module)
    if target is None:
        warnings.warn(
            "No target was given, so this trains for ONNX Runtime, and only an .onnx file can be exported. For C give "
            'target="tflite-micro", and for a phone target="litert"; target="onnxruntime" silences this.',
            stacklevel=2,
        )
    stated = read_recipe(recipe).with_options(weights, activations, skip, None)
    if stated.activations.format == "dynamic":
        activation_range = "abs_max"
    feeds = _inputs_of(module, example)
    source, trace = trace_module(module, feeds)
    origin = FloatSource(
        source.name,
        source.size,
        *graph_without_parameters(source, module),
        trace,
        {one.name: feeds[one.name].astype(one.dtype) for one in model_inputs(source.model)},
        backend.target.name,
        _recipe_for_training(stated, weight_range, operators, source).to_dict(),
        QuantizerSettings(
            RangeEstimator(weight_range or "channel_wise_abs_max", window, moving_rate),
            weight_preprocess,
            weight_quantizer,
        ),
        QuantizerSettings(
            RangeEstimator(activation_range, window, moving_rate), activation_preprocess, activation_quantizer
        ),
        freeze_oscillations,
    )
    start, context = origin.start(source)
    start, samples = without_zeros(start, origin.parameters), origin.samples(source)
    splits = split_samples(samples, None, context.seed, lambda whole: whole)  # as `quantize` does
    assert splits is not None
    state, _, _ = run_effort(State(start), splits, replace(context, calibration=splits.calibration), effort, ())

    rescaling = Rescaling.between(start, state)
    prepared = route(copy_of(module), simulation := Simulation(origin, rescaling))
    assemble(prepared, simulation, rescaling, start, state, samples)
    prepared._distillation = Distillation(copy_of(module), distill) if distill else None
    prepared._baseline = Baseline.of(source.model, state, backend)
    return prepared


def _inputs_of(module: nn.Module, example: Any) -> Tensors:
    """The example's arguments by name, without labels, which the exported model does not take."""
    required, optional = parameter_names(module)
    feeds = example_feeds(example, required, optional)
    inputs = {name: array for name, array in feeds.items() if name in required or name not in LABEL_KEYS}
    return inputs or feeds


def _check_module(module: nn.Module, effort: str, distill: float) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a PyTorch module, but got {type(module).__name__}. For a file, use quantize.")
    if any(isinstance(part, Prepared) for part in module.modules()):
        raise InputError("The module is already prepared. Give the float module.")
    if hasattr(module, CONTAINER):
        raise InputError(f"The prepared module needs the attribute {CONTAINER!r}, which yours has. Rename that.")
    if device_of(module).type == "meta":
        raise InputError("A module on the meta device has no values to calibrate. Prepare it first, then move it.")
    if effort not in EFFORTS:
        raise InputError(f"There is no effort {effort!r}. {suggest(effort, EFFORTS)}")
    if not 0 <= distill < math.inf:
        raise InputError(f"distill cannot be {distill}. Give the weight of the distillation loss, such as 1.")


def _check_ranges(weight_range: str | None, activation_range: str, window: int, moving_rate: float) -> None:
    kinds = get_args(RangeType)
    if weight_range not in (None, *kinds):
        raise InputError(f"There is no weight_range {weight_range!r}. {suggest(str(weight_range), kinds)}")
    if activation_range not in (kinds := tuple(kind for kind in kinds if kind != "channel_wise_abs_max")):
        raise InputError(f"There is no activation_range {activation_range!r}. {suggest(activation_range, kinds)}")
    if window < 1 or not 0 <= moving_rate < 1:
        raise InputError("The window must be at least 1, and the moving rate from 0 up to just under 1.")


def _recipe_for_training(
    recipe: Recipe, weight_range: str | None, operators: Sequence[str] | None, source: SourceModel
) -> Recipe:
    """Add what the options ask for, and rule out what cannot be simulated: blocks, per-row ranges, embeddings."""
    tables = recipe.to_dict()
    if weight_range not in (None, "lsq"):
        granularity = "channel" if weight_range == "channel_wise_abs_max" else "tensor"
        tables["weights"] = {**tables.get("weights", {}), "granularity": granularity}
        tables["weights"].setdefault("range", "minmax")
    for name in operators or ():
        if name not in _LAYER_TYPES:
            raise InputError(f"There is no kind of layer {name!r}. {suggest(name, _LAYER_TYPES)}")
    tables["activations"] = {**tables.get("activations", {}), "granularity": "tensor"}
    tables["weights"] = {**tables.get("weights", {}), "block": 0}
    present = {node.op_type for node in source.model.graph}
    excluded = [name for name in _LAYER_TYPES if operators is not None and name not in operators]
    left_out = [kind for name in excluded for kind in _LAYER_TYPES[name]]
    left_out += sorted({node.op_type for node in source.model.graph if is_embedding(node)})  # those train in float
    tables["rule"] = [*tables.get("rule", []), *({"op": kind, "skip": True} for kind in left_out if kind in present)]
    return read_recipe(tables)

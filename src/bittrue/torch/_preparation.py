"""Plan a module for a target, and make it trainable under that plan."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from torch import nn

from bittrue._backends.registry import find_backend
from bittrue._data.first_sample import example_feeds
from bittrue._data.inputs import model_inputs
from bittrue._data.samples import open_samples
from bittrue._data.sources import SourceReader
from bittrue._differentiable.ops import is_supported
from bittrue._graph.editing import op_types
from bittrue._graph.layers import is_embedding
from bittrue._numerics.metrics import Energy
from bittrue._pipeline import starting_point
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe, RecipeSource, read_recipe
from bittrue._readers.source import SourceModel
from bittrue._readers.torch_module import device_of, evaluating, parameter_names, read_module
from bittrue._steps.calibrate import calibrate
from bittrue._steps.context import Context
from bittrue._steps.weights import fit_weights
from bittrue._support.errors import InputError, listing, suggest
from bittrue._support.progress import Progress
from bittrue.torch._assembly import Assembly, Style
from bittrue.torch._hooks import HookFactory
from bittrue.torch._prepared import Origin, Prepared, evaluate
from bittrue.torch._quantizers import RangeType, Tracking

_BATCH_AGREEMENT_DB = 6.0  # other kernels serve a batch, and one flipped code is much in a narrow format
_LAYER_TYPES = {"Conv": ("Conv",), "ConvTranspose": ("ConvTranspose",), "Linear": ("Gemm", "MatMul")}


def prepare_qat(
    module: nn.Module,
    example: Any,
    *,
    target: str = "onnxruntime",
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
) -> Prepared:
    """A new module that simulates the target's integers. Yours is not changed.

    Args:
        example: One call's arguments: a tensor, a tuple or a dict. Ranges start from it, so give a real batch.
        target, weights, activations, skip, recipe: As for `bittrue.quantize`.
        weight_range: `"channel_wise_abs_max"` (the default where the target allows it), `"abs_max"`,
            `"range_abs_max"`, `"moving_average_abs_max"` or `"lsq"`.
        activation_range: One of the last four. `"abs_max"` exports as dynamic.
        window: How many steps `"range_abs_max"` looks back.
        moving_rate: The share of the past in `"moving_average_abs_max"`.
        operators: The kinds of layer to quantize, of `"Conv"`, `"ConvTranspose"` and `"Linear"`.
        weight_preprocess, activation_preprocess: Called with a `Site` for each tensor, they make a module that runs
            before its quantizer, or return None.
        weight_quantizer, activation_quantizer: The same, for a module that takes the quantizer's place.
    """
    _check_ranges(weight_range, activation_range, window, moving_rate)
    if activation_range == "abs_max":
        if activations not in (None, "int8", "dynamic"):
            raise InputError(
                "abs_max activations export as dynamic, which has 8 bits. Choose another activation_range."
            )
        activations = "dynamic"
    chosen, stated = (find_backend(target), read_recipe(recipe).with_options(weights, activations, skip, None))
    if stated.activations.format == "dynamic":
        activation_range = "abs_max"
    feeds = example_feeds(example, *parameter_names(module))
    source, structure = read_module(module, [feeds])
    inputs = model_inputs(source.model)
    feeds = {one.name: feeds[one.name].astype(one.dtype) for one in inputs}
    samples = open_samples(feeds, SourceReader(inputs), "the example")
    model, terms = starting_point(source, _completed(stated, weight_range, operators, source), chosen, samples)
    if unsupported := [f"{op_types(node)[1]} (at {node.name})" for node in model.graph if not is_supported(node)]:
        raise InputError(
            f"Bittrue cannot train through {listing(unsupported, 5)}. Replace that, or use bittrue.quantize."
        )
    context = Context(terms, samples, Progress(), 0)
    state = fit_weights(calibrate(State(model), context), context)

    prepared = Prepared(Origin(source, terms, state, feeds, structure))
    styles = [
        Style(
            Tracking(weight_range or "channel_wise_abs_max", window, moving_rate), weight_preprocess, weight_quantizer
        ),
        Style(Tracking(activation_range, window, moving_rate), activation_preprocess, activation_quantizer),
    ]
    Assembly(prepared, module, *styles).run()
    _check_batches(prepared.to(device_of(module)))
    return prepared.train(module.training)


def _check_batches(prepared: Prepared) -> None:
    """A device runs one sample at a time, and its graph may mix up the rows of a batch."""
    feeds = {
        name: np.concatenate([array[:1], array[-1:]]) if array.ndim else array
        for name, array in prepared._origin.example.items()
    }
    if not prepared._origin.terms.target.integer_only:
        return
    try:
        with evaluating(prepared):
            together = evaluate(prepared, feeds)
            alone = evaluate(prepared, {name: array[1:] if array.ndim else array for name, array in feeds.items()})
        agree = all(
            Energy.between(array, together[name][1:]).sqnr_db > _BATCH_AGREEMENT_DB for name, array in alone.items()
        )
    except RuntimeError:
        agree = False
    if not agree:
        raise InputError(
            "The model moves its batch axis, so it cannot be trained for this target. Keep the batch first."
        )


def _check_ranges(weight_range: str | None, activation_range: str, window: int, moving_rate: float) -> None:
    kinds = get_args(RangeType)
    if weight_range not in (None, *kinds):
        raise InputError(f"There is no weight_range {weight_range!r}. {suggest(str(weight_range), kinds)}")
    if activation_range not in (kinds := tuple(kind for kind in kinds if kind != "channel_wise_abs_max")):
        raise InputError(f"There is no activation_range {activation_range!r}. {suggest(activation_range, kinds)}")
    if window < 1 or not 0 <= moving_rate < 1:
        raise InputError("The window must be at least 1, and the moving rate from 0 up to just under 1.")


def _completed(
    recipe: Recipe, weight_range: str | None, operators: Sequence[str] | None, source: SourceModel
) -> Recipe:
    tables = recipe.to_dict()
    if weight_range not in (None, "lsq"):
        granularity = "channel" if weight_range == "channel_wise_abs_max" else "tensor"
        tables["weights"] = {**tables.get("weights", {}), "granularity": granularity}
    for name in operators or ():
        if name not in _LAYER_TYPES:
            raise InputError(f"There is no kind of layer {name!r}. {suggest(name, _LAYER_TYPES)}")
    tables["activations"] = {**tables.get("activations", {}), "granularity": "tensor"}
    tables["weights"] = {**tables.get("weights", {}), "block": 0}
    present = {node.op_type for node in source.model.graph}
    left_out = [
        kind
        for name, kinds in _LAYER_TYPES.items()
        if operators is not None and name not in operators
        for kind in kinds
    ]
    left_out += sorted({node.op_type for node in source.model.graph if is_embedding(node)})  # those train in float
    tables["rule"] = [*tables.get("rule", []), *({"op": kind, "skip": True} for kind in left_out if kind in present)]
    return read_recipe(tables)

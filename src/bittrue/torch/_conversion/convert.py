"""Convert a trained module to a `Result` with real integers."""

import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from torch import nn

from bittrue._data.labels.classes import LabelsOption
from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.samples import open_samples
from bittrue._data.samples.splits import Splits
from bittrue._data.sources.reader import SourceReader
from bittrue._execution.session import Session
from bittrue._fitting.activations import calibrate
from bittrue._fitting.context import Context
from bittrue._fitting.weights import fit_weights, layer_specs
from bittrue._graph.core.access import constant, name_of, values_by_name
from bittrue._graph.core.editing import Editor, set_constant
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._numerics.formats import QParams
from bittrue._numerics.pairs import bound_pairs
from bittrue._pipeline.conclusion import conclude
from bittrue._pipeline.inputs.class_folders import confirm_folder_labels
from bittrue._pipeline.result import Result
from bittrue._plan.plan import Origin, Plan, Spec, State
from bittrue._readers.pytorch.module import as_tensors, device_of, evaluating
from bittrue._reports.run.outcome import Outcome
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue._verification.judging import TaskHints
from bittrue.torch._assembly.layers import on_host
from bittrue.torch._conversion.checks import LossMeter, code_differences, is_worse, regression_warning
from bittrue.torch._conversion.hook_probing import activation_qparams_of, clip_of, weight_qparams_of
from bittrue.torch._prepared import Prepared, copy_of
from bittrue.torch._quantizers.quantizer import Quantizer
from bittrue.torch._quantizers.weights import Norm, WeightQuantizer
from bittrue.torch._simulation.rescaling import output_ratios
from bittrue.torch._simulation.simulation import Simulation, evaluate

_FEWEST_FOR_NORMS = 16  # samples
_MEASURED_AGAIN = (
    "The batch norms' statistics had lagged behind the integers, so the result has them measured again on the example. "
    "Call estimate_batch_norm with more training data first, to give the module the same."
)


def convert(
    prepared: Prepared,
    eval: Any = None,
    *,
    labels: LabelsOption = None,
    collate: Callable[[Any], Any] | None = None,
    progress: bool = False,
) -> Result:
    """Return the trained integers and scales as a `Result`, whose file is verified on the real runtime.

    The summary compares the file with the prepared module in eval mode, on `eval` or else on the example.
    Batch norms are measured again on the example if that helps, and a warning comes first if training made the model
    worse. The module is not changed, so training can go on.
    """
    started, prepared = time.perf_counter(), _find_prepared(prepared)
    if device_of(prepared).type == "meta":
        raise InputError("A module on the meta device has no values. Load a checkpoint into one that has.")
    if not all(parameter.isfinite().all() for parameter in prepared.parameters()):
        raise InputError("The module's parameters hold NaN or infinity. Train again with a lower learning rate.")
    origin = prepared._simulation.origin
    source = origin.source(prepared)
    reader = SourceReader(model_inputs(source.model), collate=collate)
    samples = open_samples(origin.example if eval is None else eval, reader, "the eval data", labels, store=True)
    confirm_folder_labels(samples, source)
    state, context = _state_of(prepared)
    notes, outputs = [], [*map(name_of, source.model.graph.outputs)]
    if prepared._baseline is not None:
        in_float, calibrated = prepared._baseline.open()
        meter = LossMeter(in_float, TaskHints(source.model), samples)
        trained = meter.measure(Session(context.backend.lower(state), "float"))
        if (other := _with_fresh_norms(prepared)) is not None:
            fresh = meter.measure(Session(context.backend.lower(other_state := _state_of(other)[0]), "float"))
            if is_worse(trained, fresh):
                prepared, state, trained, notes = other, other_state, fresh, [_MEASURED_AGAIN]
        if (regression := regression_warning(trained, meter.measure(calibrated))) is not None:
            warnings.warn(regression, stacklevel=2)
            notes.insert(0, regression)
    with evaluating(prepared):
        outcome = Outcome(source, context.constraints, "training", Splits(None, samples, True), state, [], {})
        reference = _ModuleRunner(prepared, outputs)
        summary = conclude(outcome, reference, Progress(progress), started, Session(state.model))
        if context.backend.target.quantizes_every_tensor:
            with context.backend.build(state) as artifact:
                notes += code_differences(state, reference, artifact.deploy().runner, samples)
    return Result(state, context.recipe, replace(summary, warnings=[*notes, *summary.warnings]))


def _state_of(prepared: Prepared) -> tuple[State, Context]:
    simulation = prepared._simulation
    start, context = simulation.origin.start(simulation.origin.source(prepared))
    with evaluating(prepared), simulation.observing():
        evaluate(prepared, simulation.origin.example)  # every quantizer then knows its final scale
        return _trained_state(simulation, simulation.rescaling.applied_to(start), context), context


def _with_fresh_norms(prepared: Prepared) -> Prepared | None:
    """A copy whose batch norms are measured on the example. None if they need not be, or it has too few samples."""
    simulation = prepared._simulation
    count = min(len(np.atleast_1d(array)) for array in simulation.origin.example.values())
    if simulation.norms_are_fresh or simulation.norms_frozen or count < _FEWEST_FOR_NORMS:
        return None
    if not any(isinstance(part, Norm) for part in prepared.modules()):
        return None
    other = cast(Prepared, copy_of(prepared))
    other.estimate_batch_norm([as_tensors(other, simulation.origin.example)])
    return other


def _find_prepared(module: object) -> Prepared:
    """The prepared module, also inside a wrapper such as DistributedDataParallel or a LightningModule."""
    found = [part for part in module.modules() if isinstance(part, Prepared)] if isinstance(module, nn.Module) else []
    if len(found) != 1:
        raise InputError(
            f"Expected a module from prepare_qat, but got {type(module).__name__}. "
            + ("Give the one to convert." if found else "Prepare and train it first.")
        )
    return found[0]


class _ModuleRunner:
    """Runs the prepared module as the reference for verification."""

    def __init__(self, prepared: Prepared, outputs: list[str]) -> None:
        self._prepared, self._outputs, self._lock = prepared, outputs, threading.Lock()

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        with self._lock:
            results = evaluate(self._prepared, dict(feeds))
        arrays = [(on_host(result) if result.is_floating_point() else result.cpu()).numpy() for result in results]
        return dict(zip(self._outputs, arrays, strict=True))


def _trained_state(simulation: Simulation, trained: State, context: Context) -> State:
    """Plan the graph with the trained scales and integers. Tensors without a quantizer are calibrated here."""
    model, fallbacks = trained.model, trained.plan.fallbacks
    layers = {name_of(layer.weight): layer for layer in all_layers(model)}
    gains = {
        name: _set_weights(model.graph.initializers[name], layers.get(name), quantizer)
        for name, quantizer in simulation.weights.items()
    }
    learned = _activation_qparams(simulation, model)
    state = calibrate(State(model, Plan(fallbacks=fallbacks)), context)
    plan = state.plan
    by_owner = {plan.owner(name): qparams for name, qparams in learned.items() if name in plan.specs}
    per_reader = {key: quantizer.qparams() for key, quantizer in simulation.per_reader.items()}

    def trained_spec(spec: Spec, qparams: QParams | None) -> Spec:
        if qparams is None or spec.origin is Origin.GIVEN:
            return spec
        return replace(spec, format=qparams.format, qparams=qparams)

    specs = {name: trained_spec(spec, by_owner.get(plan.owner(name))) for name, spec in plan.specs.items()}
    overrides = {key: trained_spec(spec, per_reader.get(key)) for key, spec in plan.overrides.items()}
    state = fit_weights(replace(state, plan=replace(plan, specs=specs, overrides=overrides)), context)
    plan, layers = state.plan, {name_of(layer.weight): layer for layer in all_layers(model)}
    for name, quantizer in simulation.weights.items():
        if name not in plan.specs:
            continue
        if name in layers:
            plan = plan.with_specs(layer_specs(layers[name], plan, *_integers(quantizer, layers[name], gains[name])))
        elif quantizer.replacement is None:
            qparams, weights = quantizer.qparams(), constant(model.graph.initializers[name])
            assert weights is not None
            plan = plan.with_specs({name: replace(plan.specs[name], qparams=qparams, codes=qparams.quantize(weights))})
    return replace(state, plan=plan)


def _set_weights(value: ir.Value, layer: Layer | None, quantizer: WeightQuantizer) -> Array:
    """Write the trained weights and bias to the graph.

    Returns each output channel's gain from trained factors that are folded into the layer, other than a batch norm.
    """
    assert quantizer.exported is not None
    unquantized, weights, shift = (None if one is None else on_host(one).numpy() for one in quantizer.exported)
    assert unquantized is not None
    assert weights is not None
    if layer is None:
        set_constant(value, weights.copy())
        return np.ones((), np.float32)
    gains = output_ratios(layer, layer.weights, unquantized)
    set_constant(value, np.ascontiguousarray(weights))
    set_constant(value, layer.scale_outputs(gains))
    if layer.bias is not None and shift is not None:
        set_constant(layer.bias, constant(layer.bias) + shift * gains)
    return gains


def _integers(quantizer: WeightQuantizer, layer: Layer, gains: Array) -> tuple[QParams, Array]:
    if quantizer.replacement is not None:
        qparams = weight_qparams_of(quantizer, layer, layer.weights)
        return qparams, qparams.quantize(layer.weights)
    qparams, form = quantizer.qparams(), quantizer.format
    if not form.power_of_two:
        growth = np.abs(gains) if qparams.scale.shape == gains.shape else np.abs(gains).max()
        qparams = replace(qparams, scale=np.asarray(qparams.scale * growth))
    codes = qparams.quantize(layer.weights)
    if form.pair_limit is not None:  # a pair that calibration left on the bound may have rounded past it
        codes = layer.from_matrix(
            bound_pairs(layer.in_pairs(codes, by_position=form.pairs_by_position), form.pair_limit)
        )
    return qparams, codes


def _activation_qparams(simulation: Simulation, model: ir.Model) -> dict[str, QParams]:
    """The trained parameters by tensor. Where a hook clips inside the range, a Clip is added to the graph."""
    editor, values = Editor(model), values_by_name(model)
    for quantizer in simulation.per_reader.values():
        if quantizer.has_hooks:
            hook = type(quantizer.preprocess or quantizer.replacement).__name__
            raise InputError(
                f"The hook {hook} on {quantizer.site.name} cannot be exported, since that range is dynamic or "
                "one reader's own. Return None there."
            )
    found = {}
    for name, quantizer in simulation.activations.items():
        qparams, limits = _exported(quantizer)
        found[name] = qparams
        if qparams.quantize(limits).tolist() != [qparams.format.lowest, qparams.format.highest]:
            limits = limits.clip(*qparams.bounds())
            ends = [editor.constant(f"{name}_limit", np.asarray(end, np.float32)) for end in limits]
            clip = editor.append_to(values[name], "Clip", *ends)
            found |= dict.fromkeys((name_of(clip.outputs[0]), name_of(values[name])), qparams)
    return found


def _exported(quantizer: Quantizer) -> tuple[QParams, Array]:
    limits = np.array(clip_of(quantizer))
    if quantizer.replacement is None:
        return quantizer.qparams(), limits
    qparams, low, high = activation_qparams_of(quantizer)
    return qparams, limits.clip(low, high)

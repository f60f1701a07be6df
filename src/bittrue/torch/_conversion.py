"""From a trained module to a result with real integers."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._data.inputs import model_inputs
from bittrue._data.labels import LabelsOption
from bittrue._data.samples import open_samples
from bittrue._data.sources import SourceReader
from bittrue._data.splits import Splits
from bittrue._execution.session import Session
from bittrue._graph.access import name_of, values_by_name
from bittrue._graph.editing import Editor, set_constant
from bittrue._graph.layers import Layer, all_layers
from bittrue._numerics.formats import QParams
from bittrue._pipeline import conclude
from bittrue._plan.plan import Origin, Plan, Role, Spec, State
from bittrue._plan.specs import make_plan
from bittrue._readers.torch_module import evaluating
from bittrue._reports.outcome import Outcome
from bittrue._result import Result
from bittrue._steps.weights import layer_specs
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError
from bittrue._support.progress import Progress
from bittrue.torch._operations import LayerOperation
from bittrue.torch._prepared import Prepared, evaluate
from bittrue.torch._probing import activation_qparams_of, clip_of, unsigned_if_saturating, weight_qparams_of
from bittrue.torch._quantizers import Quantizer


def convert(
    prepared: Prepared,
    eval: Any = None,
    *,
    labels: LabelsOption = None,
    collate: Callable[[Any], Any] | None = None,
    progress: bool = False,
) -> Result:
    """Give the trained integers and scales as a result, and verify its file on the real runtime.

    The summary compares the file with the prepared module in eval mode, on `eval` or else on the example.
    The module is not changed, so training can go on.
    """
    started, prepared = (
        time.perf_counter(),
        getattr(prepared, "module", prepared) if not isinstance(prepared, Prepared) else prepared,
    )
    if not isinstance(prepared, Prepared):
        raise InputError(
            f"Expected a module from prepare_qat, but got {type(prepared).__name__}. Prepare and train it first."
        )
    if not all(parameter.isfinite().all() for parameter in prepared.parameters()):
        raise InputError("The module's parameters hold NaN or infinity. Train again with a lower learning rate.")
    origin = prepared._origin
    reader = SourceReader(model_inputs(origin.source.model), collate=collate)
    samples = open_samples(origin.example if eval is None else eval, reader, "the eval data", labels, store=True)
    with evaluating(prepared):
        evaluate(prepared, origin.example)  # every quantizer then knows its final scale
        state = _trained_state(prepared)
        outcome = Outcome(origin.source, origin.terms, "training", Splits(None, samples, True), state, [], {})
        summary, examples = conclude(outcome, _Simulation(prepared), Progress(progress), started, Session(state.model))
    return Result(state, origin.terms.recipe, summary, examples)


class _Simulation:
    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._lock = prepared, threading.Lock()

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        with self._lock:
            return evaluate(self._prepared, dict(feeds))


def _trained_state(prepared: Prepared) -> State:
    origin = prepared._origin
    model, old = origin.state.model.clone(), origin.state.plan
    operations = {call.name: call.operation for call in prepared._calls if isinstance(call.operation, LayerOperation)}
    for name, path in prepared._constants.items():
        set_constant(model.graph.initializers[name], prepared._tensor_at(path).detach().cpu().numpy().copy())
    for layer in all_layers(model):
        for value, tensor in zip((layer.weight, layer.bias), operations[layer.name].latest or (), strict=True):
            if value is not None and tensor is not None:
                set_constant(value, tensor.cpu().numpy().copy())
    by_tensor = _activation_qparams(prepared, model, old)
    plan = make_plan(model, origin.terms, old.fallbacks)

    def trained(key: str | tuple[str, str], spec: Spec) -> Spec:
        if spec.role in (Role.WEIGHT, Role.BIAS) or spec.origin is Origin.GIVEN:
            return spec
        return replace(spec, qparams=by_tensor[key])

    specs = {name: trained(name, spec) for name, spec in plan.specs.items()}
    plan = replace(plan, specs=specs, overrides={key: trained(key, spec) for key, spec in plan.overrides.items()})
    for layer in all_layers(model):
        if (quantizer := operations[layer.name].weight_quantizer) is not None:
            qparams = _weight_qparams(quantizer, layer)
            plan = plan.with_specs(layer_specs(layer, plan, qparams, qparams.quantize(layer.weights)))
    plan = plan.with_specs({name: old.specs[name] for name, spec in plan.specs.items() if spec.qparams is None})
    return State(model, plan, origin.state.statistics)


def _weight_qparams(quantizer: Quantizer, layer: Layer) -> QParams:
    if quantizer.replacement is not None:
        return weight_qparams_of(quantizer, layer, layer.weights)
    return unsigned_if_saturating(quantizer.qparams(), layer, layer.weights)


def _activation_qparams(prepared: Prepared, model: ir.Model, plan: Plan) -> dict[str | tuple[str, str], QParams]:
    """By tensor, or by tensor and reader. A hook's clip that the quantizer's range does not imply joins the graph."""
    editor, values = Editor(model), values_by_name(model)
    owners = {name: spec.sources[0] if spec.origin is Origin.SHARED else name for name, spec in plan.specs.items()}
    found: dict[str | tuple[str, str], QParams] = {}
    by_owner: dict[str, QParams] = {}

    def clip(value: ir.Value, qparams: QParams, limits: Array) -> ir.Node | None:
        if qparams.quantize(limits).tolist() == [qparams.format.lowest, qparams.format.highest]:
            return None
        ends = [
            editor.constant(f"{value.name}_limit", np.asarray(end, np.float32))
            for end in limits.clip(*qparams.bounds())
        ]
        return editor.append_to(value, "Clip", *ends)

    for name, quantizer in prepared._quantizers.items():
        qparams, limits = _exported(quantizer)
        qparams = by_owner.setdefault(owners[name], qparams)
        if (node := clip(values[name], qparams, limits)) is not None:
            found |= dict.fromkeys((name_of(node.outputs[0]), name_of(values[name])), qparams)
    for call in prepared._calls:
        for index, quantizer in call.input_quantizers.items():
            if quantizer.preprocess is not None or quantizer.replacement is not None:
                hook = type(quantizer.preprocess or quantizer.replacement).__name__
                raise InputError(
                    f"The hook {hook} on {quantizer.site.name} cannot be exported, since that range is dynamic or "
                    "one reader's own. Return None there."
                )
            found[call.inputs[index], call.name] = quantizer.qparams()
    return found | {name: by_owner[owner] for name, owner in owners.items() if owner in by_owner}


def _exported(quantizer: Quantizer) -> tuple[QParams, Array]:
    limits = np.array(clip_of(quantizer))
    if quantizer.replacement is None:
        return quantizer.qparams(), limits
    qparams, low, high = activation_qparams_of(quantizer)
    return qparams, limits.clip(low, high)

"""Compare a float model with a quantized one, from a result or from any tool's file."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from bittrue._backends.backend import Backend
from bittrue._backends.deployment import Kernels
from bittrue._backends.registry import native_backend
from bittrue._backends.weight_share import integer_weight_share
from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.samples import Samples
from bittrue._execution.running import open_user_model
from bittrue._execution.session import Runner
from bittrue._execution.streams import with_float_state
from bittrue._graph.canonical.form import canonicalize
from bittrue._inspection.interfaces import Adapter
from bittrue._inspection.layer_errors import layer_errors
from bittrue._inspection.pairing import pair_state
from bittrue._inspection.third_party import pair_graphs
from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.inputs.opening import DataOptions, finite_samples, loaded_result, open_inputs
from bittrue._pipeline.result import Result
from bittrue._readers.models import ModelSource, read_model
from bittrue._readers.source import SourceModel
from bittrue._reports.summary import Size
from bittrue._reports.tabular.comparison import comparison_report
from bittrue._reports.tabular.report import Report
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import closing_loops
from bittrue._tasks.common.choices import TaskChoices
from bittrue._tasks.registry import TaskOption, read_task_options
from bittrue._verification.judging import TaskHints
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.preprocessing_check import preprocessing_problem
from bittrue._verification.verification import verify

if TYPE_CHECKING:
    import torch


@closing_loops()
def compare(
    model: "ModelSource | torch.nn.Module",
    quantized: ModelSource | Result,
    data: Any,
    *,
    max_drop: str | float | None = None,
    task: TaskOption = None,
    min_score: float | None = None,
    nms_iou: float | None = None,
    progress: bool | None = None,
    **options: Unpack[DataOptions],
) -> Report:
    """The error of a quantized model layer by layer, worst first.

    Args:
        model: The float model.
        quantized: A result, a run file, or an ONNX or TFLite file that any tool wrote.
        max_drop, task, min_score, nms_iou: As for `quantize`.
    """
    allowed = MaxDrop.parse(max_drop)
    opened, other = open_inputs(model, data, None, options), loaded_result(quantized)
    if opened.data is None:
        raise InputError("A comparison needs samples. Give some with --data.")
    samples = finite_samples(opened.data)
    tasks = read_task_options(opened.source.model, task, min_score, nms_iou, options.get("classes"))
    tasks = replace(tasks, sample_rate=options.get("sample_rate"))
    if isinstance(other, Result):
        report = compare_result(opened.source, other, samples, Progress(progress), tasks, allowed)
    else:
        theirs = read_model(other, trust_code=options.get("trust_code", False))
        report = _compare_file(opened.source, theirs, samples, Progress(progress), tasks, allowed)
    report._inputs = InputFiles.of([*opened.source.files, quantized], [data], options)
    return report


def compare_result(
    source: SourceModel,
    result: Result,
    samples: Samples,
    progress: Progress,
    tasks: TaskChoices,
    max_drop: MaxDrop,
    *,
    own_verdict: bool = False,
) -> Report:
    """With `own_verdict`, the page opens with the figures of the result's summary, not those of these samples."""
    backend, summary = result._backend, result.summary
    if [one.name for one in model_inputs(result._state.model)] != [one.name for one in samples.inputs]:
        raise InputError(
            f"The run is of {summary.model}, whose inputs are not those of {source.name}. Give that model."
        )
    reference = _reference(source, backend)
    samples = with_float_state(samples, reference, progress)
    errors = layer_errors(pair_state(result._state, backend), samples, dict, progress)
    with backend.output_spec(result._recipe).file_format.build(result._state) as written:
        verification = verify(
            written.deploy(), reference, reference, samples, TaskHints(source.model, tasks), progress, keep_worst=True
        )
    title = f"{summary.model} for {summary.target}"
    return comparison_report(
        title,
        errors,
        verification,
        summary.size,
        summary,
        precise_format=backend.target.precise_format,
        max_drop=max_drop,
        own_verdict=own_verdict,
        odd_samples=None if own_verdict else preprocessing_problem(lambda: canonicalize(source.model), samples),
    )


def _compare_file(
    source: SourceModel,
    quantized: SourceModel,
    samples: Samples,
    progress: Progress,
    tasks: TaskChoices,
    max_drop: MaxDrop,
) -> Report:
    backend = native_backend(quantized)
    reference = _reference(source, backend)
    samples = with_float_state(samples, reference, progress)
    if not quantized.converted:
        open_user_model(quantized.loadable, quantized.name)  # if it is invalid, the runtime says best why
    canonical = canonicalize(source.model)
    pairing = pair_graphs(canonical, canonicalize(quantized.model), backend.optimization)
    floats = Counter(pair.layer.node.op_type for pair in pairing.pairs if "float" in pair.format)
    planned = Kernels(len(pairing.pairs), len(pairing.pairs) - floats.total(), {}, dict(floats), 0)
    deployed = backend.deploy_file(quantized, planned)
    adapter = Adapter(source, quantized, reference.run(next(samples.batches()).feeds))
    errors = layer_errors(pairing, samples, adapter.feeds, progress)
    size = Size(source.size, quantized.size, integer_weight_share(quantized.model))
    verification = verify(
        adapter.adapted(deployed),
        reference,
        reference,
        samples,
        TaskHints(source.model, tasks),
        progress,
        keep_worst=True,
    )
    title = f"{quantized.name} against {source.name}"
    return comparison_report(
        title,
        errors,
        verification,
        size,
        None,
        precise_format=backend.target.precise_format,
        max_drop=max_drop,
        odd_samples=preprocessing_problem(lambda: canonical, samples),
    )


def _reference(source: SourceModel, backend: Backend) -> Runner:
    return backend.open_reference(source) or open_user_model(source.loadable, source.name)

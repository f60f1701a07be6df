"""Statistics of a float model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.access import all_nodes
from bittrue._graph.patterns.quantizers import strip_quantizers
from bittrue._inspection.statistics import model_statistics
from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.inputs.opening import DataOptions, open_inputs, usable_samples
from bittrue._plan.rules import named_nodes
from bittrue._readers.models import ModelSource
from bittrue._reports.tabular.report import Report
from bittrue._reports.tabular.statistics import statistics_report
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import closing_loops

if TYPE_CHECKING:
    import torch


@closing_loops()
def stats(
    model: "ModelSource | torch.nn.Module",
    data: Any = None,
    *,
    layer: str | Sequence[str] = (),
    detailed: bool = False,
    min_qsnr: float = 30,
    progress: bool = False,
    **options: Unpack[DataOptions],
) -> Report:
    """Statistics of the weights, and with data of the activations, after batch norms are folded.

    Args:
        layer: Name patterns of the operators to show.
        detailed: Add a row for each channel.
        min_qsnr: The decibels that a width must beat for the column of bytes.
    """
    opened = open_inputs(model, data, None, options)
    graph = canonicalize(opened.source.model)
    strip_quantizers(graph)
    nodes = named_nodes(graph, layer) if layer else all_nodes(graph.graph)
    samples = opened.data and usable_samples(opened.data, graph, opened.source.name, Progress(progress))
    weights, activations, channels = model_statistics(
        graph, nodes, samples, min_qsnr, Progress(progress), inputs=not layer
    )
    report = statistics_report(weights, activations, channels if detailed else [], min_qsnr)
    report._inputs = InputFiles.of(opened.source.files, [data], options)
    return report

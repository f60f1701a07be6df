"""Check class names and labels against the number of classes that the model has."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from bittrue._data.labels.classes import are_classes
from bittrue._data.samples.samples import Samples
from bittrue._data.sources.remarks import Remarks
from bittrue._graph.core.traits import Trait, has
from bittrue._support.errors import InputError

_NARROWEST_EMBEDDING = 64  # face and speaker embeddings have 128 values or more


def check_classes(classes: Mapping[str, int] | None, model: ir.Model) -> None:
    """Refuse more class names than the model has classes: a title in the list would shift every class by one."""
    shape, *others = (list(value.shape or ()) for value in model.graph.outputs)
    named = max((classes or {}).values(), default=0) + 1
    if classes and not others and len(shape) == 2 and isinstance(count := shape[-1], int) and 1 < count < named:
        raise InputError(
            f"There are {named} class names, starting with {next(iter(classes))!r}, but the model has {count} classes. "
            "Give one name a line, with no title."
        )


def check_labels(samples: Samples, model: ir.Model, *, stated: bool) -> None:
    """Refuse labels beyond the model's classes, or drop them if they may be identities beside an embedding.

    `stated` means that the user gave them as labels. Others came with the samples, and may be a regression's targets.
    """
    count = _most_classes(model)
    if samples.labels is None or not are_classes(samples.labels) or count is None or (count == 1 and not stated):
        return
    if (highest := int(samples.labels.max())) < max(count, 2):
        return
    fault = f"{samples.name(int(samples.labels.argmax()))} has the label {highest}"
    gives_probabilities = any(has(value.producer(), Trait.TAKES_LOGITS) for value in model.graph.outputs)
    if stated or gives_probabilities or count < _NARROWEST_EMBEDDING or highest == count:
        raise InputError(
            f"{fault}, but the model's classes are 0 to {max(count, 2) - 1}. Number the labels from 0 in the order of "
            "the model's outputs, or name the classes with --classes."
        )
    note = f"The labels were not used: {fault}, and the model gives only {count} values."
    samples.labels, samples.remarks = None, samples.remarks.merge(Remarks(notes=(note,)))


def _most_classes(model: ir.Model) -> int | None:
    """The size of the largest output for one sample. None if a size is unknown, or an output is an integer."""
    counts = []
    for value in model.graph.outputs:
        sizes = list(value.shape or [None])
        known = [size for size in sizes[1:] or sizes if isinstance(size, int) and size > 0]
        if value.dtype is None or not value.dtype.is_floating_point() or len(known) < len(sizes[1:] or sizes):
            return None
        counts.append(math.prod(known))
    return max(counts)

"""Load the tasks, and assign one to each output of a model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from inspect import getmembers, isclass
from numbers import Real
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._data.labels.class_names import ClassesOption, read_class_names
from bittrue._data.samples.samples import Batch
from bittrue._execution.outputs import flatten_output, without_variables
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.watched_tensors import cache_outputs
from bittrue._support.arrays import Array, Tensors, shape_text
from bittrue._support.errors import InputError, suggest
from bittrue._support.task_names import TASK_NAMES
from bittrue._tasks.common.choices import TaskChoices
from bittrue._tasks.common.evidence import Evidence
from bittrue._tasks.task import Task


def _task_class(name: str) -> type[Task[Any]]:
    module = import_module(f"bittrue._tasks.{name}")
    module = import_module(f"{module.__name__}.task") if hasattr(module, "__path__") else module
    return next(
        one for _, one in getmembers(module, isclass) if issubclass(one, Task) and vars(one).get("name") == name
    )


TASKS = {name: _task_class(name) for name in TASK_NAMES}
_FALLBACK = TASKS[TASK_NAMES[-1]]
TaskOption = str | Sequence[str] | Mapping[str, str] | None

_EVERY_OUTPUT = ""
RECOGNITION_BATCHES, _RECOGNITION_BYTES = (
    16,
    64 << 20,
)  # batches, and their outputs' bytes, kept in memory for recognition


def read_task_options(
    model: ir.Model,
    option: TaskOption,
    min_score: float | None = None,
    nms_iou: float | None = None,
    classes: ClassesOption = None,
) -> TaskChoices:
    """Parse `--task NAME` or `--task OUTPUT=NAME`, and check the options for a detector."""
    if not isinstance(option, Mapping):
        texts = [option] if isinstance(option, str) else option or ()
        option = dict(str(text).rpartition("=")[::2] for text in texts)
    outputs = [*map(name_of, model.graph.outputs)]
    for output, task in option.items():
        if task not in TASKS:
            raise InputError(f"There is no task {task!r}. {suggest(str(task), sorted(TASKS))}")
        if output != _EVERY_OUTPUT and output not in outputs:
            raise InputError(
                f"--task names {output!r}, which is no output of the model. {suggest(str(output), outputs)}"
            )
    choices = TaskChoices(dict(option), min_score, nms_iou, tuple(read_class_names(classes) or ()))
    for flag, value in choices.for_boxes.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
            raise InputError(f"{flag} cannot be {value!r}. Give a number from 0 to under 1, such as 0.5.")
    return choices


def task_of_config(config: Mapping[str, Any]) -> str | None:
    """The task of a Hugging Face model's output `logits`, if its config.json implies one."""
    return next((name for name, kind in TASKS.items() if kind.matches_config(config)), None)


def task_outputs(outputs: Mapping[str, Any], batch: Batch) -> Tensors:
    """Convert a runner's outputs to arrays of numbers or strings, without the batch's padding."""
    arrays = {name: flatten_output(value) for name, value in without_variables(outputs).items() if value is not None}
    return {name: batch.trim(array.astype(str) if array.dtype.hasobject else array) for name, array in arrays.items()}


def enough_evidence(outputs: Iterable[Tensors], count: int) -> bool:
    """Whether the outputs of these `count` batches are as many, or as large, as `recognise` needs."""
    size = sum(array.nbytes for found in outputs for array in found.values())
    return count >= RECOGNITION_BATCHES or size >= _RECOGNITION_BYTES


def recognise(
    model: ir.Model,
    batches: Sequence[Batch],
    outputs: Sequence[Tensors],
    choices: TaskChoices | None = None,
    states: Collection[str] = (),
) -> list[Task[Any]]:
    """Assign a task to every output except caches and `states`.

    `outputs` are the float model's on `batches`, from `task_outputs`. `choices` are from `read_task_options`.
    """
    choices = choices or TaskChoices()
    chosen, ignored = choices.by_output, {*states, *cache_outputs(model)}
    names = [name for name in outputs[0] if name not in ignored or name in chosen] or list(outputs[0])
    usable = [at for at, found in enumerate(outputs) if not any(has_nan(found[name]) for name in names)]
    evidence = Evidence(
        model, [batches[at] for at in usable or [0]], [outputs[at] for at in usable or [0]], tuple(names), choices
    )
    tasks: list[Task[Any]] = []

    def try_task(kind: type[Task[Any]], name: str, *, forced: bool) -> None:
        nonlocal evidence
        free = tuple(other for other in evidence.names if chosen.get(other, kind.name) == kind.name)
        if name in free and (task := kind.recognise(replace(evidence, names=free), name, forced=forced)) is not None:
            tasks.append(task)
            evidence = replace(evidence, names=tuple(other for other in evidence.names if other not in task.outputs))

    with np.errstate(all="ignore"):
        for name in filter(chosen.__contains__, names):
            try_task(TASKS[chosen[name]], name, forced=True)
            if name in evidence.names:
                raise _mismatch_error(name, chosen[name], evidence)
        if (kind := TASKS.get(chosen.get(_EVERY_OUTPUT, ""))) is not None and (unclaimed := evidence.names):
            # Outputs are forced into the task only if none is recognised as it unforced.
            for forced in (False, True):
                for name in unclaimed if evidence.names == unclaimed or kind is _FALLBACK else ():
                    try_task(kind, name, forced=forced)
            if evidence.names == unclaimed:
                raise _mismatch_error(unclaimed[0], kind.name, evidence)
        for kind in TASKS.values() if usable else (_FALLBACK,):
            for name in names:
                try_task(kind, name, forced=False)
    if usable and choices.for_boxes and not any(task.decoding for task in tasks):
        raise InputError(
            f"{next(iter(choices.for_boxes))} is for a detector, but no output could be decoded as boxes. "
            "Leave it out, or name the output with --task OUTPUT=detection."
        )
    return sorted(tasks, key=lambda task: min(map(names.index, task.outputs)))


def has_nan(array: Array) -> bool:
    """Whether there is NaN or infinity. Minus infinity is allowed beside finite scores, where it masks a class."""
    return array.dtype.kind == "f" and array.size > 0 and not np.isfinite(array.max())


def _mismatch_error(name: str, task: str, evidence: Evidence) -> InputError:
    array = evidence.first(name)
    return InputError(
        f"Output {name!r} ({shape_text(array.shape)}, {array.dtype}) cannot be read as {task}. "
        "Name another task, or leave --task out."
    )

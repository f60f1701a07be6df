"""Search for a quantized model that meets a goal."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from bittrue._api.jobs import finish, names_gguf, open_job
from bittrue._options.table import check_options
from bittrue._pipeline.inputs.opening import DataOptions
from bittrue._pipeline.request import RunRequest
from bittrue._pipeline.result import Result
from bittrue._plan.recipe import RecipeSource
from bittrue._readers.models import ModelSource
from bittrue._reports.board import Board
from bittrue._support.errors import InputError
from bittrue._support.extras import require
from bittrue._support.files.output import StrPath, check_output_folder
from bittrue._support.process.threads import closing_loops, worker_count
from bittrue._support.process.workers import open_executor
from bittrue._tasks.registry import TaskOption
from bittrue._tuning.goal import Goal
from bittrue._tuning.metrics import MetricFunction, TuningMetric
from bittrue._tuning.strategies import NEEDS
from bittrue._tuning.tuner import SearchOptions, Tuner

if TYPE_CHECKING:
    import torch


@closing_loops()
def tune(
    model: "ModelSource | torch.nn.Module",
    data: Any,
    eval: Any = None,
    *,
    max_drop: str | float | None = None,
    max_size: str | int | None = None,
    metric: str | MetricFunction | None = None,
    higher_is_better: bool = True,
    objective: str = "latency",
    strategy: str = "sensitivity",
    max_trials: int = 30,
    time_budget: float | None = None,
    workdir: StrPath | None = None,
    tensorboard: StrPath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    target: str = "onnxruntime",
    effort: str = "standard",
    weights: str | None = None,
    activations: str | None = None,
    skip: str | Sequence[str] = (),
    integer_only: bool | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    cpu: str | None = None,
    accelerator: str | None = None,
    recipe: RecipeSource | None = None,
    task: TaskOption = None,
    min_score: float | None = None,
    nms_iou: float | None = None,
    report: StrPath | None = None,
    seed: int = 0,
    progress: bool | None = None,
    **options: Unpack[DataOptions],
) -> Result:
    """Search for the fastest or smallest quantized model that meets a goal. Other arguments are as for `quantize`.

    Args:
        eval: Samples that a built-in metric judges on.
        max_drop: Relative, as `"1%"`; absolute, as `0.01`; of a picture's PSNR, as `"0.1dB"`; or for `"sqnr"` a level,
            as `"30dB"`. By default, what a good verdict allows; or 1% of any other metric.
        max_size: A budget in bytes, or as `"500kB"`.
        metric: `"top1"` (the default with class labels); `"loss"`, the verdict's own (the default without); `"task"`,
            its metric against float (the default with a `max_drop`); another `"topK"`, `"agreement"` or `"sqnr"`; or
            a function. That gets a callable which runs the candidate on samples, and returns a number or their scores.
        higher_is_better: Of your own metric.
        objective: `"latency"` or `"size"`.
        strategy: `"sensitivity"`, `"milp"`, `"tpe"`, `"gp"`, `"random"` or `"exhaustive"`.
        max_trials, time_budget: The search ends after so many trials or seconds.
            Calibration and verification always finish.
        workdir: A folder for the history. The same call resumes from it.
        tensorboard: A folder for TensorBoard runs.
        workers, scheduler, executor: Run shards and trials in so many processes, on a Dask cluster that you trust, or
            on any `concurrent.futures.Executor`. With the last two, `workers` is the number of trials at once.

    Returns:
        The best model, whether or not it meets the goal: see `result.summary.tuning.met`.
    """
    goal = Goal.parse(max_drop, max_size, objective)
    check_options(
        "tune",
        effort=effort,
        seed=seed,
        strategy=strategy,
        max_trials=max_trials,
        time_budget=time_budget,
        workers=workers,
    )
    if data is None:
        raise InputError("Tuning needs samples to calibrate on. Give about 100 typical inputs with --data.")
    for module, extra in NEEDS.get(strategy, ()):
        require(module, extra, f"The strategy {strategy}")
    if workdir is not None:
        check_output_folder(Path(workdir))
    board = None if tensorboard is None else Board(Path(tensorboard))
    request = RunRequest(
        data=data,
        evaluation=eval,
        data_options=options,
        target=target,
        effort=effort,
        recipe=recipe,
        weights=weights,
        activations=activations,
        skip=skip,
        device_options={
            "integer_only": integer_only,
            "input_type": input_type,
            "output_type": output_type,
            "cpu": cpu,
            "accelerator": accelerator,
        },
        max_drop=goal.max_drop,
        task=task,
        min_score=min_score,
        nms_iou=nms_iou,
        report=report,
        seed=seed,
        progress=progress,
    )
    stated = request.merged_recipe()
    if stated.device.max_flash or stated.device.max_ram:
        raise InputError("tune has no budgets for flash and RAM. Remove them from the recipe, and give --max-size.")
    if names_gguf(model):
        raise InputError("tune does not take a GGUF model. Use quantize, and choose the type with --weights.")
    job = open_job(model, request)
    drop = goal.drop if goal.is_stated else None
    judge = TuningMetric.parse(metric, job.evaluation, drop, higher_is_better=higher_is_better)
    with ExitStack() as stack:
        pool, width = (
            (executor, workers or worker_count())
            if executor
            else stack.enter_context(open_executor(workers, scheduler))
        )
        folder = workdir or stack.enter_context(
            tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True)
        )
        search = SearchOptions(goal, judge, strategy, max_trials, time_budget, Path(folder), board, width)
        return finish(Tuner(replace(job, executor=pool), search).run(), job, request)

"""What a call of `quantize` or `tune` asks for, as one value."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.inputs.opening import DataOptions
from bittrue._plan.recipe import Recipe, RecipeSource, read_recipe, with_training_options
from bittrue._steps.custom import UserStep
from bittrue._support.files.output import StrPath
from bittrue._tasks.registry import TaskOption
from bittrue._verification.max_drop import MaxDrop


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """The arguments besides the model. `help(bittrue.quantize)` describes them."""

    data: Any
    evaluation: Any
    data_options: DataOptions
    target: str
    effort: str
    recipe: RecipeSource | None
    weights: str | None
    activations: str | None
    skip: str | Sequence[str]
    device_options: Mapping[str, Any]  # by the keys of the recipe's table `device`
    task: TaskOption
    report: StrPath | None
    seed: int
    progress: bool | None
    max_drop: MaxDrop
    min_score: float | None = None
    nms_iou: float | None = None
    searches: bool = True  # false for a model that is judged together with others
    min_qsnr: float | None = None
    steps: Sequence[UserStep] = ()
    time_budget: float | None = None
    training_device: str | None = None
    executor: Executor | None = None

    def merged_recipe(self) -> Recipe:
        """The recipe, with the options in place of its own values."""
        recipe = read_recipe(self.recipe).with_options(self.weights, self.activations, self.skip, self.min_qsnr)
        return with_training_options(recipe, self.time_budget, self.training_device).with_device(**self.device_options)

    def deadline(self, started: float) -> float | None:
        return None if self.time_budget is None else started + self.time_budget

    def input_files(self, models: Sequence[object]) -> InputFiles:
        return InputFiles.of([*models, self.recipe], (self.data, self.evaluation), self.data_options)

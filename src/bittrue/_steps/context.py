"""What every step may consult besides the state."""

from concurrent.futures import Executor
from dataclasses import dataclass

from bittrue._backends.backend import Backend
from bittrue._backends.registry import find_backend
from bittrue._data.samples import Samples
from bittrue._plan.recipe import Recipe
from bittrue._plan.specs import Terms
from bittrue._support.progress import Progress


@dataclass(frozen=True)
class Context:
    terms: Terms
    calibration: Samples | None  # None when only weights are quantized
    progress: Progress
    seed: int
    executor: Executor | None = None  # for calibration
    watched: tuple[str, ...] = ()  # the tensors on which errors are judged
    outputs: tuple[str, ...] = ()  # the same, but after a softmax
    thorough: bool = False  # whether calibration also gathers what the guarded steps need

    @property
    def recipe(self) -> Recipe:
        return self.terms.recipe

    @property
    def corrects_biases(self) -> bool:
        return self.recipe.steps.bias_correction.enabled is not False

    @property
    def backend(self) -> Backend:
        return find_backend(self.terms.target.name)

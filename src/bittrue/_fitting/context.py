"""The read-only inputs of a step: settings, calibration samples, seed and progress."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

from bittrue._backends.backend import Backend
from bittrue._backends.registry import find_backend
from bittrue._data.samples.samples import Samples
from bittrue._fitting.sample_budget import scanned_samples
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import SensitivityScan
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.specs import PlanConstraints
from bittrue._support.process.progress import Progress
from bittrue._tasks.common.choices import TaskChoices

_SCAN_SAMPLES = 12  # for sensitivity analysis; heuristic
_SCAN_STRETCHES = 24  # a stream needs more, since its error comes in rare bursts, as at Silero's first sound


@dataclass(frozen=True)
class Context:
    constraints: PlanConstraints
    calibration: Samples | None  # None when only weights are quantized
    progress: Progress
    seed: int
    executor: Executor | None = None  # for calibration
    watched: tuple[str, ...] = ()  # the tensors at which errors are measured
    outputs: tuple[str, ...] = ()  # the same, but after a softmax
    thorough: bool = False  # whether calibration also gathers what the guarded steps need
    deadline: float | None = None  # the `time.perf_counter()` at which the run should be over
    tasks: TaskChoices = field(default_factory=TaskChoices)
    loud: Samples | None = None  # the outlier samples in `calibration`, whose peaks far exceed the others'
    affordable: int | None = None  # as in `Splits`
    _last_scan: list[SensitivityScan] = field(default_factory=list, init=False)

    @property
    def recipe(self) -> Recipe:
        return self.constraints.recipe

    @property
    def samples(self) -> Samples:
        """The calibration samples, which a guarded step always has."""
        assert self.calibration is not None
        return self.calibration

    @property
    def corrects_biases(self) -> bool:
        return self.recipe.steps.bias_correction.enabled is not False

    @property
    def backend(self) -> Backend:
        return find_backend(self.constraints.target.name)

    def scan(self, state: State) -> SensitivityScan:
        """The sensitivity analysis of a state, at `watched` and `outputs`. Consecutive steps share it."""
        if not self._last_scan:
            count = _SCAN_STRETCHES if self.samples.is_stream else scanned_samples(self.affordable, _SCAN_SAMPLES)
            samples = self.samples.few(count)
            meter = NoiseMeter(state.model, list(dict.fromkeys(self.watched + self.outputs)), samples, self.seed)
            self._last_scan.append(SensitivityScan(state, meter))
        elif self._last_scan[0].state is not state:
            self._last_scan[0] = SensitivityScan(state, self._last_scan[0].meter)
        return self._last_scan[0]

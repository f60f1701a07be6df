"""What every step may consult besides the state."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field

from bittrue._backends.backend import Backend
from bittrue._backends.registry import find_backend
from bittrue._data.samples.samples import Samples
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import Scan
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.specs import PlanConstraints
from bittrue._support.process.progress import Progress

_SCAN_SAMPLES = 12
_SCAN_STRETCHES = 24  # a stream's error comes in rare bursts, such as Silero's first sound after silence


@dataclass(frozen=True)
class Context:
    constraints: PlanConstraints
    calibration: Samples | None  # None when only weights are quantized
    progress: Progress
    seed: int
    executor: Executor | None = None  # for calibration
    watched: tuple[str, ...] = ()  # the tensors on which errors are judged
    outputs: tuple[str, ...] = ()  # the same, but after a softmax
    thorough: bool = False  # whether calibration also gathers what the guarded steps need
    deadline: float | None = None  # the `time.perf_counter()` at which the run should be over
    tasks: Mapping[str, str] = field(default_factory=dict)  # that the user named
    loud: Samples | None = None  # those of `calibration` that are far louder than the rest
    _last_scan: list[Scan] = field(default_factory=list, init=False)

    @property
    def recipe(self) -> Recipe:
        return self.constraints.recipe

    @property
    def corrects_biases(self) -> bool:
        return self.recipe.steps.bias_correction.enabled is not False

    @property
    def backend(self) -> Backend:
        return find_backend(self.constraints.target.name)

    def scan(self, state: State) -> Scan:
        """Of both `watched` and `outputs`. Steps that look at one state share its measurements."""
        assert self.calibration is not None
        if not self._last_scan:
            samples = self.calibration.few(_SCAN_STRETCHES if self.calibration.is_stream else _SCAN_SAMPLES)
            meter = NoiseMeter(state.model, list(dict.fromkeys(self.watched + self.outputs)), samples, self.seed)
            self._last_scan.append(Scan(state, meter))
        elif self._last_scan[0].state is not state:
            self._last_scan[0] = Scan(state, self._last_scan[0].meter)
        return self._last_scan[0]

"""Find out whether one file can take inputs of other sizes than those it was calibrated at."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._device.prepare.other_sizes import at_sizes
from bittrue._device.program.program import Program
from bittrue._device.program.recurrence import Recurrence
from bittrue._plan.device.options import DeviceOptions, OtherSizes, float_reason
from bittrue._plan.plan import State
from bittrue._support.arrays import shape_text
from bittrue._writers.tflite import flat_model
from bittrue._writers.tflite.dynamic_sizes import can_make_dynamic

_MOST_UNROLLED = 4  # steps of a recurrent layer, at 2 kB each


class ResizedProgram(NamedTuple):
    """The same program, lowered for other input sizes."""

    program: Program
    sizes: OtherSizes


def find_resized(program: Program, state: State, runtime: DeviceRuntime) -> ResizedProgram | None:
    """The first of the probed sizes at which the file differs only in its shapes."""
    options = DeviceOptions.of(state.model)
    for sizes in options.other_sizes:
        model = at_sizes(state.model, sizes)
        if model is not None and all(map(float_reason, runtime.unsupported_nodes(model))):
            resized = runtime.program(replace(state, model=model))
            is_loop = any(isinstance(op, Recurrence) and op.length > _MOST_UNROLLED for op in program.as_loops().ops)
            if is_loop and all(sizes.inputs[port.name][1:] == [*port.shape[1:]] for port in program.inputs):
                continue  # a free batch alone is not worth a copy of each step
            if can_make_dynamic(*(flat_model(one, options, runtime.tflite_dialect) for one in (program, resized))):
                return ResizedProgram(resized, sizes)
    return None


def size_warnings(program: Program, state: State, resized: ResizedProgram | None) -> Iterator[str]:
    """Warn of dynamic axes that were fixed or restricted. The batch axis needs no warning."""
    for wanted in DeviceOptions.of(state.model).other_sizes[:1]:
        for port in program.inputs:
            own, reached = (
                list(port.shape[1:]),
                resized.sizes.inputs[port.name][1:] if resized else list(port.shape[1:]),
            )
            if reached == wanted.inputs[port.name][1:]:
                continue
            if reached == own:
                yield (
                    f"Input {port.name!r} had dynamic sizes, but is now fixed at {shape_text(port.shape)}, because "
                    "the model's operators depend on them. Quantize it once for each size that you need."
                )
            else:
                yield (
                    f"Input {port.name!r} keeps its dynamic sizes, but its padding or resizing follows the samples' "
                    f"{shape_text(port.shape)}. Use sizes that leave the same remainder by the model's strides."
                )

"""Compare the compiled C with the executor, on which the verdict was measured."""

import tempfile
from pathlib import Path

from bittrue._backends.deployment import CompiledRun
from bittrue._backends.device_common.compiled.cores import CORES
from bittrue._backends.device_common.compiled.emulator import emulate, with_cycles
from bittrue._backends.device_common.compiled.host import host_compiler, run_on_host
from bittrue._backends.device_common.runner import Device
from bittrue._data.samples.samples import Samples
from bittrue._device.program.program import Program
from bittrue._support.arrays import Tensors
from bittrue._support.process.tools import ToolError
from bittrue._writers.c.files import footprint

_MAX_HOST_FLASH = 16 << 20  # no microcontroller holds more, and compiling it would take minutes
# Limits on the samples that are compared. At least one always is.
_MAX_SAMPLES, _MAX_SAMPLE_BYTES, _MAX_MACS = 32, 1 << 20, 500_000_000


def check_compiled(program: Program, samples: Samples | None, cpu: str | None) -> CompiledRun | None:
    """Run the self-test on the emulated `cpu`, or else on the host. None if the host has no compiler."""
    compiler, cost = host_compiler(), footprint(program)
    if cpu is None and (compiler is None or cost.flash_bytes > _MAX_HOST_FLASH):
        return None
    examples = _examples(program, samples, cost.macs)
    with tempfile.TemporaryDirectory(prefix="bittrue-") as folder:
        if cpu is not None:
            place = f"an emulated {cpu} ({CORES[cpu].tools.compiler}, {CORES[cpu].tools.emulator})"
            wrong, cost = emulate(program, examples, cpu, Path(folder))
            cost = with_cycles(program, cost, Path(folder))
        else:
            assert compiler is not None
            place = f"this machine ({Path(compiler).name})"
            try:
                wrong = run_on_host(program, examples, compiler, Path(folder))
            except (ToolError, OSError) as error:
                reason = str(error).partition("\n")[0]
                return CompiledRun(None, "reference", cost, (f"The C could not be built and run on {place}: {reason}",))
    if wrong:
        warning = f"On {place}, {wrong:,} output values of the C differ from the executor's. Please report this."
        return CompiledRun(None, "estimate", cost, (warning,))
    inputs = f"{len(examples) + 1} inputs" if examples else "one input"
    return CompiledRun(f"{place} as C, which matched Bittrue's bit-true executor on {inputs}", "file", cost)


def _examples(program: Program, samples: Samples | None, macs: int) -> list[Tensors]:
    if samples is None:
        return []
    device = Device(program)
    size = sum(port.tensor.nbytes for port in (*program.inputs, *program.outputs))
    count = max(min(_MAX_SAMPLES, _MAX_SAMPLE_BYTES // size, _MAX_MACS // max(macs, 1)), 1)
    return [device.arrange(device.quantize(batch.feeds)) for batch in samples.select(samples.rows[:count]).batches()]

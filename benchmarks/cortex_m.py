"""Instructions and memory of the generated C on emulated Cortex-M cores, beside CMSIS-NN's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import bittrue
from benchmarks.devices import TINY, tiny_samples
from benchmarks.interpreters import Micro
from benchmarks.pages import Row
from benchmarks.subjects import CORPUS
from bittrue._backends.device_common.compiled.emulator import emulate
from bittrue._device.program.executor import execute

CORES = {"M4": "cortex-m4", "M55": "cortex-m55", "M0+": "cortex-m0plus"}
# Recorded, since no package registry has CMSIS-NN: commit 99f736a, its kernels called with no interpreter, on the same
# files, compiler, flags and emulator.
CMSIS_NN_INSTRUCTIONS = {
    "resnet8": {"M4": 29.9e6, "M55": 4.91e6, "M0+": 97.6e6},
    "dscnn": {"M4": 7.70e6, "M55": 1.81e6, "M0+": 29.0e6},
}
CMSIS_NN_FLASH = {"resnet8": {"M4": 101_500}, "dscnn": {"M4": 51_900}}
CMSIS_NN_ARENA = {"resnet8": 51_456, "dscnn": 16_256}
_SAMPLES = 16


def beside_cmsis_nn(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    title, _, stem, _ = TINY[name]
    micro = Micro(model := CORPUS / f"models/{stem}.tflite")
    result = bittrue.quantize(model, target="tflite-micro", effort="fast")
    program = result._backend.runtime.program(result._state)
    (source,), (scores,) = program.inputs, program.outputs
    examples = [
        {source.name: codes.reshape(source.tensor.shape)} for codes in micro.codes(tiny_samples(name)[1][:_SAMPLES])
    ]
    from_micro = sum(
        np.count_nonzero(execute(program, one)[scores.name] != micro.run(one[source.name])) for one in examples
    )
    for core, cpu in CORES.items():
        wrong, cost = emulate(program, examples, cpu, folder)
        theirs, flash = CMSIS_NN_INSTRUCTIONS[name][core], CMSIS_NN_FLASH[name].get(core)
        yield {
            "Model": title * (core == "M4"),
            "Core": core,
            "Million instructions": f"{cost.instructions / 1e6:.3g}",
            "CMSIS-NN": f"{theirs / 1e6:.3g}",
            "Times fewer": f"{theirs / cost.instructions:.2f}",
            "Flash kB, C / CMSIS-NN": " / ".join(
                f"{size / 1e3:.1f}" for size in (cost.flash_bytes + cost.code_bytes, flash) if size
            ),
            "Arena bytes, C / CMSIS-NN / Micro": " / ".join(
                f"{size:,}" for size in (cost.arena_bytes, CMSIS_NN_ARENA[name], micro.arena_bytes())
            ),
            "Differing values": str(wrong + from_micro),
        }

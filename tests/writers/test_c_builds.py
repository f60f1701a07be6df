"""The generated C under the flags that firmware is built with: no unaligned accesses, odd buffers, and sanitizers."""

from dataclasses import replace

import numpy as np
import pytest
from devices import STRICT, call, needs_compiler
from random_operations import layer, operations, program_around, tensor, trying_feeds

from bittrue._backends.device_common.compiled.cores import CORES
from bittrue._backends.device_common.compiled.emulator import emulate, missing_tools
from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.movement import Slice
from bittrue._device.program.arithmetic import Tflite
from bittrue._graph.patterns.windows import Window
from bittrue._writers.c.files import write_c

needs_emulator = pytest.mark.skipif(bool(missing_tools()), reason="there is no Arm compiler or no QEMU")
# It stands between the self-test and the model, and moves the input and the output to odd addresses.
ODD_BUFFERS = """
#define net_run model_run
#include "net.h"
#undef net_run
void net_run(const int8_t *input, int8_t *output, void *arena) {
    static volatile int8_t in[NET_INPUT_SIZE + 1] __attribute__((aligned(8)));
    static volatile int8_t out[NET_OUTPUT_SIZE + 3] __attribute__((aligned(8)));
    for (int i = 0; i < NET_INPUT_SIZE; ++i) in[i + 1] = input[i];
    model_run((const int8_t *)in + 1, (int8_t *)out + 3, arena);
    for (int i = 0; i < NET_OUTPUT_SIZE; ++i) output[i] = out[i + 3];
}
#define net_run model_run
"""


def differing_on(cpu, program, folder, flags=()):
    return emulate(program, trying_feeds(program, 0), cpu, folder, flags)[0]


def odd_slice():
    """A plain copy of bytes from an odd place, for which a compiler would call memcpy."""
    return Slice("slice", (tensor((1, 301)),), (tensor((1, 299)),), (0, 1), (1, 1))


@needs_emulator
@pytest.mark.parametrize(("cpu", "level", "seed"), [("m4", "-O2", 0), ("m33", "-Os", 1), ("m55", "-O2", 2)])
def test_a_core_that_traps_unaligned_accesses_gives_the_same_bits(cpu, level, seed, tmp_path, monkeypatch):
    core = CORES[f"cortex-{cpu}"]
    # Built with this flag, the board's start-up code sets UNALIGN_TRP.
    monkeypatch.setitem(CORES, "strict", replace(core, flags=f"{core.flags} -mno-unaligned-access"))
    program = program_around([*operations(seed)[seed % 2 :: 2], odd_slice()], copies=False)
    assert differing_on("strict", program, tmp_path, [*STRICT, level]) == 0


@needs_emulator
@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("kind", ["Conv", "DepthwiseConv", "Dense"])
def test_bytes_in_and_out_may_lie_at_any_address(cpu, kind, tmp_path):
    (tmp_path / "odd.h").write_text(ODD_BUFFERS)
    program = program_around([layer(np.random.default_rng(1), kind, 8, 8)], copies=False)
    assert differing_on(cpu, program, tmp_path, ["-include", "odd.h"]) == 0


@needs_compiler
@pytest.mark.parametrize("seed", range(4))
def test_the_plain_kernels_pass_the_sanitizers(seed, tmp_path):
    program = program_around(operations(seed), copies=seed % 2 == 0)
    write_c(program, trying_feeds(program, seed), tmp_path / "net.c")
    sanitized = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    call(["cc", *STRICT, *sanitized, tmp_path / "net.c", tmp_path / "net_test.c", "-o", tmp_path / "test"])
    assert b"passed" in call([tmp_path / "test"])


@needs_emulator
def test_the_largest_depthwise_products_do_not_overflow_with_helium(tmp_path):
    constants = tensor((8, 1, 2, 1), 8, 0, np.full((8, 1, 2, 1), 127)), tensor((8,), 32, 0, np.zeros(8))
    head = "depthwise", (tensor((1, 1, 2, 8)),), (tensor((1, 1, 1, 8)),), (-128, 127)
    op = LinearOp(
        *head, "DepthwiseConv", Window((1, 2), (1, 1), (1, 2)), *constants, 0, 1 << 16, Tflite().scaling(0.003)
    )
    flags = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
    assert differing_on("cortex-m55", program_around([op], copies=False), tmp_path, flags) == 0


@needs_emulator
@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_the_arm_kernels_pass_the_checks_of_arithmetic(cpu, tmp_path):
    """With its checks of pointers too, GCC would take minutes for these."""
    flags = ["-fsanitize=signed-integer-overflow,shift,bounds", "-fsanitize-undefined-trap-on-error"]
    assert differing_on(cpu, program_around(operations(1), copies=False), tmp_path, flags) == 0

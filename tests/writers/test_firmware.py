"""What firmware uses of the generated C: sections, hooks, helpers, class names, and memory."""

from dataclasses import replace

import numpy as np
import pytest
from devices import SANITIZED, STRICT, as_c, call, differing, needs_compiler, program_of
from random_operations import add, program_around, tensor
from support import build, needs_runtime, normal, small_cnn, weights

import bittrue
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.executor import execute
from bittrue._device.program.operation import Requantize
from bittrue._numerics.rounding import Rounding
from bittrue._writers.c.fast_paths.affine import find_affine_form, real_factor
from bittrue._writers.c.files import footprint, write_c
from bittrue._writers.c.steps import write_steps

CLASSES = ['say "hi"', "back\\slash */", "??/ señal", "crane", "crane"]
CONFIG = """
#include <stdio.h>
#define FIRST_WEIGHTS_SECTION __attribute__((section(".external_flash")))
#define FIRST_ARENA_SECTION __attribute__((section(".fast_ram")))
#define FIRST_BEFORE_LAYER(index, name) printf("before %d %s\\n", index, name)
#define FIRST_AFTER_LAYER(index, name) printf("after %d\\n", index)
"""
TWO_MODELS = """
#include "first.h"
#include "second.h"
static FIRST_DEFINE_ARENA(arena);
typedef char the_second_fits[SECOND_ARENA_BYTES <= FIRST_ARENA_BYTES ? 1 : -1];
static const char *const names[FIRST_CLASS_COUNT] = FIRST_CLASS_NAMES;
int main(void) {
    static float values[FIRST_INPUT_SIZE];
    if (!fread(values, sizeof values, 1, stdin)) return 1;
    for (int i = 0; i < FIRST_INPUT_SIZE; ++i) FIRST_INPUT_IN(arena)[i] = first_quantize_input(values[i]);
    first_run(FIRST_INPUT_IN(arena), FIRST_OUTPUT_IN(arena), arena);
    const int best = first_argmax_output(FIRST_OUTPUT_IN(arena));
    const float score = first_dequantize_output(FIRST_OUTPUT_IN(arena)[best]);
    printf("%d layers, best %d %.4f\\n", FIRST_LAYER_COUNT, best, score);
    for (int i = 0; i < SECOND_INPUT_SIZE; ++i) SECOND_INPUT_IN(arena)[i] = second_quantize_input(values[i]);
    second_run(SECOND_INPUT_IN(arena), SECOND_OUTPUT_IN(arena), arena);
    printf("second %d\\n", SECOND_OUTPUT_IN(arena)[0]);
    for (int i = 0; i < FIRST_CLASS_COUNT; ++i) puts(names[i]);
    return 0;
}
"""


@needs_compiler
def test_two_models_share_an_arena_with_hooks_sections_helpers_and_class_names(tmp_path):
    data, options = normal(16, 3, 8, 8), {"target": "tflite-micro", "effort": "fast"}
    bittrue.quantize(small_cnn(), data, classes=CLASSES, **options).save(tmp_path / "first.bittrue")
    first = bittrue.load(tmp_path / "first.bittrue")
    dense = build("(float[1,8] x) => (float[1,3] y) { y = Gemm(x, w) }", w=weights(8, 3))
    second = bittrue.quantize(dense, normal(16, 8), **options)
    first.export(tmp_path / "first.c")
    second.export(tmp_path / "second.c")
    (tmp_path / "config.h").write_text(CONFIG)
    (tmp_path / "main.c").write_text(TWO_MODELS)
    files = [tmp_path / name for name in ("main.c", "first.c", "second.c")]
    call(["cc", *STRICT, *SANITIZED, '-DFIRST_CONFIG="config.h"', *files, "-o", tmp_path / "program"])
    pixels = data[0].transpose(1, 2, 0).ravel()
    lines = call([tmp_path / "program"], pixels.tobytes()).decode().splitlines()

    (codes,), (other,) = bittrue.run(first, data[:1]).values(), bittrue.run(second, pixels[None, :8]).values()
    real, layers = program_of(first).outputs[0].tensor.qparams.dequantize(codes), len(write_steps(program_of(first))[0])
    assert [line.split()[:2] for line in lines[: 2 * layers]] == [
        [when, str(index)] for index in range(layers) for when in ("before", "after")
    ]
    assert lines[0].startswith("before 0 Conv ")
    assert lines[2 * layers :] == [
        f"{layers} layers, best {codes.argmax()} {real.max():.4f}",
        f"second {other[0, 0]}",
        *CLASSES,
    ]
    assert all(section in (tmp_path / "program").read_bytes() for section in (b".external_flash", b".fast_ram"))


@needs_compiler
@pytest.mark.parametrize("rounding", Rounding)
def test_the_helper_quantizes_as_bittrue_does(rounding, tmp_path):
    plain = tensor((1, 1), 8, -3)
    source = replace(plain, qparams=replace(plain.qparams, format=replace(plain.qparams.format, rounding=rounding)))
    op = Requantize("op", (source,), (plain,), (-128, 127), Tflite().scaling(1))
    write_c(program_around([op], copies=False), [], tmp_path / "net.c")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "net.h"\n'
        "int main(void) { float x; while (fread(&x, 4, 1, stdin)) putchar(net_quantize_input(x)); return 0; }\n"
    )
    call(["cc", *STRICT, tmp_path / "main.c", "-o", tmp_path / "program"])
    halves = np.append(np.arange(-140, 140, 0.5), [-np.inf, np.inf, 1e30]).astype(np.float32)
    values = np.concatenate([halves, *(np.nextafter(halves, np.float32(side)) for side in (-999, 999))])
    found = np.frombuffer(call([tmp_path / "program"], values.tobytes()), np.int8)
    assert (found == source.qparams.quantize(values)).all()


@needs_compiler
def test_padding_and_functions_of_one_byte_are_fused(tmp_path):
    body = "p = Pad(x, pads) c = Conv<strides=[2,2]>(p, w) s = Sigmoid(c) m = Mul(c, s) y = Tanh(m)"
    model = build(
        f"(float[1,4,7,6] x) => (float[1,8,4,4] y) {{ {body} }}", pads=[0, 0, 2, 3, 0, 0, 1, 0], w=weights(8, 4, 3, 3)
    )
    result = bittrue.quantize(model, normal(16, 4, 7, 6), target="tflite-micro", effort="fast")
    program = program_of(result)
    assert [step.op.label for step in write_steps(program)[0]] == ["Conv", "Sigmoid + Mul + Tanh"]
    result.export(tmp_path / "model.c")
    codes = np.random.default_rng(0).integers(-128, 128, (8, 7, 6, 4), np.int8)
    wanted = np.concatenate([execute(program, {"x": sample[None]})["y"] for sample in codes])
    assert differing([wanted], as_c(tmp_path / "model.c", [codes])) == 0


def test_a_chain_of_layers_needs_little_more_than_one_tensor():
    body = "a = Conv<group=16, pads=[1,1,1,1]>(x, d) b = Conv(a, p) c = Conv<pads=[1,1,1,1]>(b, w) y = Relu(c)"
    constants = {"d": weights(16, 1, 3, 3), "p": weights(16, 16, 1, 1), "w": weights(16, 16, 3, 3)}
    model = build(f"(float[1,16,48,48] x) => (float[1,16,48,48] y) {{ {body} }}", **constants)
    cost = bittrue.quantize(model, normal(4, 16, 48, 48), target="tflite-micro", effort="fast").summary.footprint
    assert 16 * 48 * 48 < cost.arena_bytes == cost.ram_bytes < 1.2 * 16 * 48 * 48


@needs_runtime(23)
def test_four_bit_weights_take_half_a_byte():
    model, sizes = build("(float[1,256] x) => (float[1,64] y) { y = Gemm(x, w) }", w=weights(256, 64)), []
    for width in ("int8", "int4"):
        result = bittrue.quantize(model, normal(8, 256), target="sq8", weights=width, effort="fast")
        sizes.append(footprint(program_of(result)).flash_bytes)
    assert sizes[0] - sizes[1] == 256 * 64 // 2


def test_most_additions_have_an_affine_form_and_it_is_exact():
    rng, found = np.random.default_rng(0), 0
    first, second = (grid.ravel() for grid in np.meshgrid(np.arange(-128, 128), np.arange(-128, 128)))
    for op in (add(rng, 8) for _ in range(12)):
        left, right = (real_factor(operand) * real_factor(op.scaling) for operand in op.operands)
        if form := find_affine_form(op, (left, -right if op.subtract else right)):
            sums = (form.first * first + form.second * second + form.offset).astype(np.int32)
            assert ((sums >> form.shift).clip(*op.limits) == op.run(first, second).clip(*op.limits)).all()
            found += 1
    assert found > 6

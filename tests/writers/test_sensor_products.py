"""What lies around the network in the C: raw units, loops, rows, the layout and the files of a library."""

import shutil
import subprocess

import numpy as np
import pytest
from devices import as_c, call, needs_compiler, run_with
from support import build, normal, outputs, small_cnn, sqnr, weights

import bittrue
from bittrue._backends.device_common.compiled.cycles import block_cycles

pytestmark = needs_compiler
_AS_TRAINED = """int main(void) { float x[NET_INPUT_SIZE], y[NET_OUTPUT_SIZE];
    while (fread(x, sizeof x, 1, stdin)) {
        net_convert_input(x, NET_INPUT_IN(arena));
        net_run(NET_INPUT_IN(arena), NET_OUTPUT_IN(arena), arena);
        net_convert_output(NET_OUTPUT_IN(arena), y);
        fwrite(y, sizeof y, 1, stdout);
    }
    return 0; }"""


def written(model, data, folder, **options):
    result = bittrue.quantize(model, data, **{"target": "tflite-micro", "effort": "fast"} | options)
    folder.mkdir(exist_ok=True)
    result.export(folder / "net.c")
    assert result.summary.verified_by == "file", result.summary.warnings
    return result.summary, folder / "net.c"


def sqnr_of_c(model, data, source):
    """The C is fed as the float model is."""
    wanted = outputs(model, data)[0]
    return sqnr(wanted, np.frombuffer(run_with(source, _AS_TRAINED, data.tobytes()), "f").reshape(wanted.shape))


def test_features_in_raw_units_each_get_a_scale(tmp_path):
    mean, spread = np.array([101325, 0.02, 20, -3]), np.array([500, 0.004, 5, 1])
    text = "(float[N,4] x) => (float[N,3] y) { c = Sub(x, mean) n = Div(c, spread) y = Gemm(n, w) }"
    model, data = build(text, mean=mean, spread=spread, w=weights(4, 3)), (normal(64, 4) * spread + mean).astype("f")
    assert sqnr_of_c(model, data, written(model, data, tmp_path)[1]) > 33


@pytest.mark.parametrize(
    ("kind", "gates", "activations"), [("GRU", 3, "int8"), ("LSTM", 4, "int16"), ("RNN", 1, "int8")]
)
def test_a_recurrent_layer_stores_its_weights_once(kind, gates, activations, tmp_path):
    model = build(
        f"""(float[1,64,3] x) => (float[1,4] y) {{ t = Transpose<perm=[1,0,2]>(x)
        all, last = {kind}<hidden_size=16>(t, w, r) f = Flatten(last) y = Gemm(f, head) }}""",
        w=weights(1, 16 * gates, 3, fan_in=3),
        r=weights(1, 16 * gates, 16, fan_in=64),
        head=weights(16, 4),
    )
    summary, source = written(model, data := normal(32, 1, 64, 3)[:, 0], tmp_path, activations=activations)
    assert summary.footprint.flash_bytes < 6000
    assert source.stat().st_size < 100_000
    assert sqnr_of_c(model, data, source) > 25


def test_the_header_states_the_layout_and_converts_to_it(tmp_path):
    text = "(float[N,3,16] x) => (float[N,4,14] y) { y = Conv(x, w) }"
    model, data = build(text, w=weights(4, 3, 3)), normal(32, 3, 16)
    summary, source = written(model, data, tmp_path)
    assert "1x16x3" in str(summary)
    assert "The order of its axes here is 0, 2, 1" in source.with_suffix(".h").read_text()
    assert sqnr_of_c(model, data, source) > 30


def camera_model():
    return build(
        """(float[1,3,32,32] x) => (float[1,4] y) {
            a = Conv<pads=[1,1,1,1]>(x, w0) r = Relu(a) b = Conv<pads=[1,1,1,1], group=8>(r, w1) s = Add(r, b)
            c = Conv<pads=[0,0,1,1], strides=[2,2]>(s, w2) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
            f = Flatten(p) y = Gemm(f, w3) }""",
        w0=weights(8, 3, 3, 3),
        w1=weights(8, 1, 3, 3),
        w2=weights(8, 8, 3, 3),
        w3=weights(512, 4),
    )


@pytest.mark.parametrize(("budget", "holds_input"), [(9000, True), (5000, False)])
def test_rows_meet_the_budget_with_the_same_bits(budget, holds_input, tmp_path, rng):
    data, codes = normal(16, 3, 32, 32), rng.integers(-128, 128, (2, 32, 32, 3), np.int8)
    whole, plain = written(camera_model(), data, tmp_path / "whole", activations="int8")
    summary, source = written(camera_model(), data, tmp_path, activations="int8", max_ram=budget)
    assert summary.footprint.arena_bytes <= budget < whole.footprint.arena_bytes
    assert summary.footprint.holds_input == holds_input
    wanted = as_c(plain, [codes])[0]
    assert np.array_equal(as_c(source, [codes])[0], wanted)
    body = """static void read_row(void *file, int32_t row, int8_t pixels[]) {
            static int32_t next;
            if (row != next++ || !fread(pixels, NET_INPUT_ROW_SIZE, 1, file)) exit(1);
        }
        int main(void) { int8_t y[NET_OUTPUT_SIZE];
        net_run_rows(read_row, stdin, y, arena);
        return !fwrite(y, sizeof y, 1, stdout); }"""
    assert run_with(source, body, codes[0].tobytes()) == wanted[0].tobytes()


def test_pixels_cost_no_ram(tmp_path, rng):
    data = rng.integers(0, 256, (16, 3, 32, 32)).astype(np.float32)
    signed, unsigned = (
        written(camera_model(), data, tmp_path, input_type=kind, divisor=255)[0].footprint for kind in ("int8", "uint8")
    )
    assert unsigned.arena_bytes <= signed.arena_bytes


def test_dead_channels_stay_in_the_fast_kernels(tmp_path):
    alive = np.array([1, 1e-10, 1, 1e-11, 1, 1, 0, 1])
    text = "(float[N,3,8,8] x) => (float[N,8,6,6] y) { a = Conv(x, w, b) y = Relu(a) }"
    model = build(text, w=weights(8, 3, 3, 3) * alive[:, None, None, None], b=np.linspace(-1, 1, 8))
    summary, source = written(model, data := normal(32, 3, 8, 8), tmp_path)
    assert not summary.footprint.slow_layers
    assert sqnr_of_c(model, data, source) > 30


def test_slow_paths_are_named(tmp_path):
    text = "(float[N,3,8,8] x) => (float[N,4,9,9] y) { a = Conv(x, v) [up] y = ConvTranspose(a, w) }"
    model = build(text, v=weights(3, 3, 1, 1), w=weights(3, 4, 2, 2))
    summary, source = written(model, normal(16, 3, 8, 8), tmp_path)
    assert summary.footprint.slow_layers == ("up",)
    if shutil.which("arm-none-eabi-gcc"):
        command = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-fsyntax-only", source]
        told = [subprocess.run([*command, level], capture_output=True).stderr for level in ("-O0", "-O2")]
        assert [b"-O2" in one for one in told] == [True, False]


def test_bias_and_batch_norm_fold_into_a_conv1d_as_keras_writes_it(tmp_path):
    model = build(
        """(float[1,16,3] x) => (float[1,14,4] y) {
            u = Unsqueeze(x, one) t = Transpose<perm=[0,3,1,2]>(u) c = Conv(t, w) b = Transpose<perm=[0,2,3,1]>(c)
            s = Squeeze(b, one) a = Add(s, bias) m = Mul(a, gain) n = Add(m, shift) y = Relu(n) }""",
        one=[1],
        w=weights(4, 3, 1, 3),
        bias=weights(4),
        gain=np.linspace(0.5, 2, 4),
        shift=weights(4, seed=1),
    )
    summary, source = written(model, data := normal(32, 16, 3), tmp_path)
    assert summary.kernels.integer.keys().isdisjoint({"Add", "Mul"})
    assert sqnr_of_c(model, data, source) > 30


@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no CMake")
def test_a_library_builds_with_cmake_beside_the_users_main(cli, project):
    (project / "net").mkdir()
    done = cli("quantize", "model.onnx", "--data", "data.npz", "--effort", "fast", "--library", "-o", "net/net.c")
    assert done.status == 0, done.err
    (project / "main.c").write_text('#include "net.h"\nint main(void) { return net_self_test() != 0; }\n')
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nadd_subdirectory(net)\n"
        "add_executable(app main.c)\ntarget_link_libraries(app net)\n"
    )
    for command in (["cmake", "-B", "build"], ["cmake", "--build", "build"], ["build/app"]):
        call(command)
    call(["cc", "main.c", "net/net.c", "net/net_test.c", "-Inet"])  # as Arduino builds it, with no archive


@pytest.mark.skipif(
    not (shutil.which("riscv64-unknown-elf-gcc") and shutil.which("qemu-system-riscv32")), reason="no RISC-V tools"
)
def test_risc_v_is_verified_and_counted(tmp_path):
    cost = written(small_cnn(), normal(16, 3, 8, 8), tmp_path, cpu="rv32imac")[0].footprint
    assert 2 * cost.macs < cost.instructions < 12 * cost.macs


def test_cycles_follow_arms_timings():
    """Two loads in a row take three cycles, and a load of three registers four."""
    block = [(2, "ldr", "r0, [r1]"), (2, "ldr", "r2, [r3]"), (4, "smlad", ""), (2, "ldmia", "r0!, {r1, r2, r3}")]
    assert block_cycles(block) == 3 + 1 + 4

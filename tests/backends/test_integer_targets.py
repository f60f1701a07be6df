"""What the integer targets promise: their formats, their refusals, and C that a firmware can take."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from devices import SANITIZED, STRICT, as_c, call, differing, header_values, litert, needs_compiler, on_micro
from hypothesis import given
from hypothesis import strategies as st
from streaming_model import integrator
from support import CORPUS, build, formats, needs_corpus, normal, op_counts, quantized, small_cnn, weights

import bittrue
from bittrue import InputError
from bittrue._numerics.fixed_point import short_scaling, split_factor, twice_rounding

DATA = normal(60, 3, 8, 8)
BOARD = Path(__file__).parent / "cortex_m4"


def classifier():
    return build(
        """(float[N,3,8,8] x) => (float[N,5] y) {
            [left] a = Conv(x, w0) [right] b = Conv(x, w1) [join] c = Concat<axis=1>(a, b) r = Relu(c)
            p = GlobalAveragePool(r) f = Flatten(p) [head] logits = Gemm(f, w2) [odds] y = Softmax(logits)
        }""",
        w0=weights(4, 3, 3, 3),
        w1=weights(4, 3, 3, 3, seed=1) * 3,
        w2=weights(8, 5) * 3,
    )


def test_rounding_by_hand():
    values = np.array([-6, -5, -2, 2, 5, 6])
    # 5/4 becomes 2.5, then 3, then 1.5, then 2.
    assert twice_rounding(*split_factor(0.25)).apply(values).tolist() == [-2, -1, -1, 1, 2, 2]
    assert short_scaling(0.25, 8).apply(values).tolist() == [-1, -1, 0, 1, 1, 2]
    assert (short_scaling(0.3, 8).multiplier, short_scaling(0.3, 8).right) == (77, 8)


@given(st.floats(1e-9, 200), st.integers(-(2**20), 2**20))
def test_a_byte_and_a_shift_come_within_half_a_percent(factor, value):
    scaling = short_scaling(factor, 8)
    assert scaling.multiplier < 256
    assert scaling.apply(np.array([value]))[0] == pytest.approx(value * factor, abs=0.5 + abs(value) * factor / 255)


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "pow2", "sq8"])
def test_the_steps_serve_every_target_and_weights_use_the_full_range(target):
    result = bittrue.quantize(small_cnn(), normal(200, 3, 8, 8), target=target, recipe={"steps": {"ssd": True}})
    assert {"equalization", "ssd", "rounding", "bias_correction"} <= {stage.name for stage in result.summary.stages}
    assert result.summary.outputs["y"].sqnr_db > 27
    assert not any(row["pair_bounded"] for row in result.formats())
    assert result.summary.footprint.macs == 64 * 8 * 27 + 64 * 8 * 72 + 128 * 5


def test_sq8_formats():
    rows = formats(bittrue.quantize(classifier(), DATA, target="sq8", effort="fast"))
    assert not any(np.any(row["zero_point"]) for row in rows.values())
    assert rows["a"]["scale"] == rows["b"]["scale"] == rows["r"]["scale"]
    assert np.frexp(rows["logits"]["scale"])[0] == 0.5
    assert (rows["y"]["format"], rows["y"]["scale"], len(rows["w0"]["scale"])) == ("int16", 2**-15, 4)
    recipe = {"weights": {"granularity": "tensor", "narrow": False}}
    kernel = weights(4, 3, 3, 3)
    scale = formats(bittrue.quantize(classifier(), DATA, target="sq8", effort="fast", recipe=recipe))["w0"]["scale"]
    assert scale == pytest.approx(max(kernel.max() / 127, -kernel.min() / 128))


@pytest.mark.parametrize(
    ("options", "weight", "activation"),
    [
        ({"min_qsnr": 20}, 8, 8),
        ({"min_qsnr": 60}, 16, 16),
        ({"min_qsnr": 110}, 32, 32),
        ({"min_qsnr": 60, "weights": "int8"}, 8, 16),
    ],
)
def test_pow2_takes_the_narrowest_width_that_is_good_enough(options, weight, activation):
    rows = formats(bittrue.quantize(small_cnn(), DATA, target="pow2", **options))
    assert (rows["w0"]["format"], rows["x"]["format"]) == (f"int{weight}", f"int{activation}")
    assert all(np.frexp(row["scale"])[0] == 0.5 for row in rows.values())


@needs_compiler
@pytest.mark.parametrize(
    "options", [{}, {"weights": "int16", "activations": "int16"}, {"weights": "int32", "activations": "int32"}]
)
@pytest.mark.usefixtures("builds_own_c")
def test_no_input_overflows_an_accumulator(options, tmp_path):
    model = build("(float[N,4000] x) => (float[N,2] y) { y = Gemm(x, w) }", w=np.full((4000, 2), [0.99, -0.99]))
    data = np.linspace(-1, 1, 20, dtype=np.float32)[:, None].repeat(4000, axis=1) * 0.99
    result = bittrue.quantize(model, data, target="pow2", effort="fast", **options)
    result.export(tmp_path / "model.c")
    values, dtype = header_values(tmp_path / "model.c"), options.get("activations", "int8")
    (found,) = as_c(tmp_path / "model.c", [np.full((1, 4000), np.iinfo(dtype).min, dtype)])
    assert found[0] * values["OUTPUT_SCALE"] == pytest.approx(
        np.array([1, -1]) * 3960 * np.iinfo(dtype).min * values["INPUT_SCALE"], rel=0.02
    )


def test_show_prints_each_layer_s_formats(cli):
    onnx.save(classifier(), "model.onnx")
    np.save("data.npy", DATA)
    assert (
        cli(
            "quantize", "model.onnx", "--data", "data.npy", "--target", "pow2", "--save", "run.bittrue", "-o", "m.c"
        ).status
        == 0
    )
    row = next(row for row in cli("show", "run.bittrue", "--json").json["layers"] if row["name"] == "head")
    fraction = {key: int(row[key].split(".")[1]) for key in ("input", "output", "weights", "accumulator")}
    assert fraction["accumulator"] == fraction["input"] + fraction["weights"]
    assert row["multiplier"] == f">> {fraction['accumulator'] - fraction['output']}"
    assert re.search(r"odds +Softmax +Q\S+ +Q1.15", cli("show", "run.bittrue").out)


def test_the_suffix_picks_the_target_and_a_run_offers_its_writers(cli, project):
    arguments = ["quantize", "model.onnx", "--data", "data.npz", "--json", "--effort", "fast"]
    assert cli(*arguments, "-o", "m.tflite").json["target"] == "litert"
    assert cli(*arguments, "-o", "m.c", "--save", "run.bittrue").json["target"] == "tflite-micro"
    assert cli("export", "run.bittrue", "-o", "micro.tflite").status == 0
    assert "quantize for a target such as onnxruntime" in cli("export", "run.bittrue", "-o", "m2.onnx").err

    assert cli("run", "run.bittrue", "--data", "data.npz", "-o", "out.npz").status == 0
    assert cli("run", "micro.tflite", "--data", "data.npz", "-o", "file.npz").status == 0
    values, images = header_values(project / "m.c"), np.load("data.npz")["x"].transpose(0, 2, 3, 1)
    codes = np.clip(np.rint(images / values["INPUT_SCALE"]) + values["INPUT_ZERO_POINT"], -128, 127).astype(np.int8)
    content = (project / "micro.tflite").read_bytes()
    assert differing([np.load("out.npz")["y"]], on_micro(content, [codes])) == 0
    assert differing([np.load("file.npz")["y"]], on_micro(content, [codes])) == 0


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("[odd] e = Sinh(x) y = Tan(e)", {}, r"no integer kernel for Sinh .at odd., Tan"),
        ("[odd] y = Max(x, x)", {}, "Max with these operands .at odd"),
        ("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", {}, "uneven padding"),
        ("[slope] y = PRelu(x, one)", {"activations": "int16"}, "no 16-bit kernel for PRelu .at slope"),
        ("[one_layer] y = Conv(x, w)", {"skip": "one*"}, "one_layer cannot stay float"),
        ("y = Conv(x, w)", {"activations": "float"}, "cannot stay float"),
        ("y = Conv(x, w)", {"weights": "int16"}, "cannot hold int16 weights"),
        ("y = Conv(x, w)", {"min_qsnr": 40}, "use the target pow2"),
        ("y = Conv(x, w)", {"recipe": {"weights": {"symmetric": False}}}, "has weights.symmetric = true"),
    ],
)
def test_a_refusal_comes_before_calibration(body, options, message, monkeypatch):
    monkeypatch.setattr("bittrue._fitting.activations.collect_statistics", None)
    model = build(f"(float[N,3,8,8] x) => (float[N,?,?,?] y) {{ {body} }}", w=weights(3, 3, 1, 1), one=[0.5])
    with pytest.raises(InputError, match=message):
        bittrue.quantize(model, DATA, target="tflite-micro", **options)


def test_widths_can_be_mixed_and_narrowed(tmp_path):
    rules = [
        {"name": "body", "activations": {"format": "int16"}},
        {"name": "stem", "activations": {"format": "int6"}, "weights": {"format": "int5"}},
    ]
    result = bittrue.quantize(small_cnn(), DATA, target="tflite-micro", recipe={"rule": rules})
    result.export(path := tmp_path / "model.tflite")
    codes = np.random.default_rng(0).integers(-32, 32, (20, 8, 8, 3), np.int8)
    assert differing(bittrue.run(result, codes).values(), on_micro(path.read_bytes(), [codes])) == 0
    assert result.summary.outputs["y"].sqnr_db > 15


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_dead_branches_load_on_both_interpreters(activations, tmp_path):
    model = build(
        """(float[N,3,8,8] x) => (float[N,3,8,8] y) {
            a = Conv(x, w, low) dead = Relu(a) h = HardSwish(a) d = Sub(a, a)
            m = Mul(dead, h) s = Add(m, d) y = Add(s, x)
        }""",
        w=weights(3, 3, 1, 1),
        low=[-900.0] * 3,
    )
    result = bittrue.quantize(model, DATA, target="tflite-micro", activations=activations)
    result.export(path := tmp_path / "model.tflite")
    codes = np.random.default_rng(0).integers(-128, 128, (20, 8, 8, 3)).astype(activations)
    assert differing(bittrue.run(result, codes).values(), on_micro(path.read_bytes(), [codes])) == 0
    assert litert(path.read_bytes()).get_output_details()[0]["dtype"] == np.dtype(activations)


def test_scores_that_drown_beside_boxes_draw_a_warning():
    model = build(
        """(float[N,3,8,8] x) => (float[N,6,8,8] y) {
            a = Conv(x, w) b = Mul(a, wide) s = Sigmoid(a) y = Concat<axis=1>(b, s)
        }""",
        w=weights(3, 3, 1, 1),
        wide=200.0,
    )
    narrow, wide = (
        bittrue.quantize(model, DATA, target="litert", activations=form, output_type=form).summary
        for form in ("int8", "int16")
    )
    assert narrow.outputs["y"].sqnr_db > 30
    assert any("--stop-at b --stop-at s" in warning for warning in narrow.warnings)
    assert not wide.warnings


def test_half_precision_and_raw_pixels_at_the_edges():
    model = build(
        "(uint8[N,3,8,8] x) => (float16[N,4,8,8] y) { f = Cast<to=1>(x) c = Conv(f, w) y = Cast<to=10>(c) }",
        w=weights(4, 3, 1, 1),
    )
    pixels = np.random.default_rng(0).integers(0, 256, DATA.shape, np.uint8)
    assert bittrue.quantize(model, pixels, target="litert").summary.outputs["y"].sqnr_db > 35


@needs_compiler
def test_state_can_be_fed_back_as_it_is(tmp_path):
    result = bittrue.quantize(integrator(), normal(300, 16) + 1, state="next=h", target="tflite-micro")
    result.export(tmp_path / "model.c")
    values = header_values(tmp_path / "model.c")
    assert (values["INPUT1_SCALE"], values["INPUT1_ZERO_POINT"]) == (
        values["OUTPUT1_SCALE"],
        values["OUTPUT1_ZERO_POINT"],
    )
    frames = np.random.default_rng(0).integers(-128, 128, (9, 16), np.int8)
    found = bittrue.run(result, frames, state="next=h")
    states = np.concatenate([np.full((1, 8), values["INPUT1_ZERO_POINT"], np.int8), found["next"][:-1]])
    assert differing(found.values(), as_c(tmp_path / "model.c", [frames, states])) == 0
    assert result.summary.outputs["y"].sqnr_db > 25


@needs_compiler
def test_the_self_test_passes_and_can_fail_and_names_stay_comments(tmp_path):
    model = classifier()
    model.graph.node[0].name = "*/ #error injected ??/\n\\"
    bittrue.quantize(model, DATA, target="tflite-micro").export(source := tmp_path / "2 net-v1.c")
    command = ["cc", *STRICT, *SANITIZED, source, tmp_path / "2 net-v1_test.c", "-o", tmp_path / "test"]
    call(command)
    assert b"model_2_net_v1: passed" in call([tmp_path / "test"])
    assert not re.search(r"\b(float|double|malloc)\b|#include <(?!arm_acle.h|arm_mve.h)", source.read_text())
    source.write_text(re.sub(r"(_weights\[\d+\] = \{\s+)-?\d+", r"\g<1>0", source.read_text()))
    call(command)
    with pytest.raises(AssertionError, match="FAILED"):
        call([tmp_path / "test"])


def on_cortex_m4(source):
    if not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")):
        pytest.skip("needs gcc-arm-none-eabi and qemu-system-arm")
    image, board = source.with_suffix(".elf"), ["-mcpu=cortex-m4", "-mthumb", "-O2", "--specs=rdimon.specs"]
    files = [source, source.with_name(f"{source.stem}_test.c"), BOARD / "vectors.c", "-Wl,--section-start=.vectors=0"]
    call(["arm-none-eabi-gcc", *STRICT, *board, *files, "-o", image])
    return call(["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-kernel", image], b"")


@pytest.mark.parametrize("options", [{"target": "tflite-micro"}, {"target": "sq8"}, {"target": "pow2", "min_qsnr": 60}])
def test_the_self_test_passes_on_a_cortex_m4(options, tmp_path):
    bittrue.quantize(classifier(), DATA, effort="fast", **options).export(tmp_path / "net.c")
    assert b"net: passed" in on_cortex_m4(tmp_path / "net.c")


CIFAR, CLIPS = "data/cifar10/test_1000.npz", "data/speech_commands/wav_mfcc.npz"


@needs_corpus
@pytest.mark.parametrize(
    ("model", "data", "target"),
    [
        ("cifar10/resnet8_float", CIFAR, "tflite-micro"),
        ("cifar10/resnet8_int8", CIFAR, "tflite-micro"),
        ("kws/dscnn_float", CLIPS, "tflite-micro"),
        ("kws/dscnn_int8", CLIPS, "tflite-micro"),
        ("kws/dscnn_hybrid", CLIPS, "sq8"),
        ("kws/dscnn_float", CLIPS, "pow2"),
        ("mnist/mnist_cnn_float", "data/mnist/pgm", "sq8"),
        ("mnist/mnist_cnn_float", "data/mnist/pgm", "pow2"),
    ],
)
@pytest.mark.usefixtures("builds_own_c")
def test_no_value_differs_on_real_models(model, data, target, tmp_path):
    path, source = CORPUS / f"models/{model}.tflite", tmp_path / "net.c"
    preprocessing = {"divisor": 128, "offset": -1} if "mnist" in model else {}
    samples = pgm_digits(CORPUS / data) if preprocessing else np.load(CORPUS / data)["x"]
    calibration = CORPUS / data if preprocessing else samples[:: len(samples) // 64]
    result = bittrue.quantize(path, None if "int8" in model else calibration, target=target, **preprocessing)
    result.export(source)
    values, some = header_values(source), samples[:: max(1, len(samples) // 100)]
    codes = np.clip(np.rint(some / values["INPUT_SCALE"]) + values["INPUT_ZERO_POINT"], -128, 127).astype(np.int8)
    executed = list(bittrue.run(result, codes).values())
    assert (
        differing(executed, as_c(source, [codes], ["-O2"]))
        == differing([executed[0][:4]], as_c(source, [codes[:4]]))
        == 0
    )
    if target == "tflite-micro":
        result.export(written := tmp_path / "net.tflite")
        assert differing(executed, on_micro((path if "int8" in model else written).read_bytes(), [codes])) == 0
    assert "int8" in model or min(quality.sqnr_db for quality in result.summary.outputs.values()) > 17
    assert b"net: passed" in on_cortex_m4(source)


def pgm_digits(folder):
    return np.stack(
        [np.frombuffer(file.read_bytes()[-784:], np.uint8) / 128 - 1 for file in sorted(folder.glob("*/*.pgm"))]
    ).reshape(-1, 28, 28, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "litert", "activations": "int16"},
        {"target": "tflite-micro", "recipe": {"rule": [{"op": "Conv", "activations": {"format": "int16"}}]}},
        {"target": "pow2"},
        {"target": "sq8"},
    ],
    ids=str,
)
def test_a_relu_that_a_quantizer_stands_for_survives_another_format(options):
    qdq = quantized(small_cnn(), DATA)
    assert not {"Relu", "Clip"} & set(op_counts(qdq))
    assert bittrue.quantize(qdq, DATA, effort="fast", **options).summary.outputs["y"].sqnr_db > 25

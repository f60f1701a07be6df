import numpy as np
import pytest
from support import build, exported, formats, kernels, needs_runtime, normal, small_cnn, stored, weights

import bittrue
from bittrue import InputError

DATA = normal(30, 3, 8, 8)


def with_recipe(text, tmp_path, **options):
    (tmp_path / "recipe.toml").write_bytes(text.encode())
    return bittrue.quantize(small_cnn(), DATA, effort="fast", recipe=tmp_path / "recipe.toml", **options)


@needs_runtime(23)
def test_later_rules_win_over_earlier_ones_and_over_options(tmp_path):
    text = """\ufeffversion = 1\r
        weights = { format = "int5", granularity = "tensor" }\r
        [[rule]]
        op = "Conv"
        weights.format = "int4"
        [[rule]]
        name = ["st*"]
        op = ["Conv", "Gemm"]
        weights = { format = "INT6", granularity = "channel" }
    """
    chosen = formats(with_recipe(text, tmp_path, weights="int7"))
    assert [(chosen[name]["format"], chosen[name]["axis"]) for name in ("w0", "w1", "w2")] == [
        ("int6", 0),
        ("int4", None),
        ("int7", None),
    ]


def test_a_later_rule_takes_a_skip_back(tmp_path):
    chosen = formats(with_recipe('[[rule]]\nname = "*"\nskip = true\n[[rule]]\nname = "head"\nskip = false', tmp_path))
    assert [chosen[name]["format"] for name in ("w0", "w1", "w2")] == ["float", "float", "int8"]


@pytest.mark.parametrize("pattern", ["body", "body_norm", "c", "n", "bod[y]"])
def test_a_skip_follows_a_layer_through_folding(pattern):
    result = bittrue.quantize(small_cnn(), DATA, effort="fast", skip=pattern)
    assert result.summary.left_in_float == {"skipped, as asked": ["body"]}
    assert stored(exported(result))["w1"].dtype == np.float32
    assert kernels(exported(result))["QLinearConv"] == 1


def test_a_rule_matches_the_type_that_the_users_file_has():
    model = build("(float[N,4] x) => (float[N,4] y) { a = MatMul(x, w) y = Gemm(a, v) }", w=weights(4, 4), v=np.eye(4))
    chosen = formats(bittrue.quantize(model, normal(9, 4), recipe={"rule": [{"op": "MatMul", "skip": True}]}))
    assert (chosen["w"]["format"], chosen["v"]["format"]) == ("float", "int8")


def test_widening_one_reader_leaves_its_sibling_on_an_integer_kernel():
    text = "(float[N,4] x) => (float[N,4] y, float[N,4] z) { [wide] y = Gemm(x, w) [plain] z = Gemm(x, w) }"
    recipe = {"rule": [{"name": "wide", "activations": {"format": "int16"}}]}
    result = bittrue.quantize(build(text, w=weights(4, 4)), normal(30, 4), recipe=recipe)
    assert [(row["reader"], row["format"]) for row in result.formats() if row["name"] == "x"] == [
        (None, "uint16"),
        ("plain", "uint8"),
    ]
    assert kernels(exported(result))["QGemm"] == 1


def test_each_range_method_reaches_the_plan():
    model = build("(float[N,999] x) => (float[N,2] y) { y = Gemm(x, w) }", w=weights(999, 2))
    data = np.abs(np.random.default_rng(0).laplace(size=(200, 999))).astype(np.float32)

    def top(**activations):
        result = bittrue.quantize(model, data, eval=data[:2], effort="fast", recipe={"activations": activations})
        return 255 * formats(result)["x"]["scale"]

    assert top(range="minmax") == pytest.approx(data.max())
    assert top(range="percentile", percentile=99) == pytest.approx(np.percentile(data, 99), rel=0.01)
    assert np.percentile(data, 99) < top(range="kl") <= data.max() * 1.0001
    assert np.percentile(data, 99.99) < top(range="mse") != top(range="minmax")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[weigths]", "weigths is not a known key. Did you mean 'weights'"),
        ("[weights]\ngranularty = 'tensor'", "weights.granularty is not a known key. Did you mean 'granularity'"),
        ("[[rule]]\nname = 'stem'\nactivations.rnage = 'kl'", r"rule\[1\].activations.rnage .* Did you mean 'range'"),
        ("[steps]\nbias_corection = false", "Did you mean 'bias_correction'"),
        ("activations.range = 'entropy'", "'entropy'. It should be 'minmax', 'percentile', 'kl' or 'mse'"),
        ("activations.percentile = 0.999", "greater than 50"),
        ("weights.format = 'int1'", "'int1' is not a format"),
        ("weights = 'int8'", "should be a table"),
        ("weights.format = 'int32'", "onnxruntime cannot hold int32 weights"),
        ("activations.rounding = 'half-up'", "onnxruntime has activations.rounding = half-even"),
        ("[[rule]]\nskip = true", "needs `name` or `op`"),
        ("[rule]\nname = 'stem'", r"\[\[rule\]\]"),
        ("[[rule]]\nname = 'stme'", "No name in the model matches 'stme'. Did you mean 'stem'"),
        ("[[rule]]\nname = 'relu'", r"Did you mean '\*relu\*'"),
        ("[[rule]]\nop = 'conv'", "Did you mean 'Conv'"),
        ("[[rule]]\nname = 'head'\nop = 'Conv'", "No operator has both"),
        ("version = 2", "version is 2"),
        ("weights = ", "not valid TOML"),
    ],
)
def test_mistakes_are_refused_with_a_suggestion(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        with_recipe(text, tmp_path)

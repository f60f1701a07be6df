"""Transformers, text, weight-only formats and models too large for one file."""

import json
import warnings

import numpy as np
import onnx
import pytest
import tokenizers
import torch
from support import (
    build,
    exported,
    formats,
    integer_share,
    kernels,
    needs_runtime,
    normal,
    outputs,
    quantized,
    session,
    sqnr,
    stored,
    weights,
    worst_sqnr,
)

import bittrue
from benchmarks.large import generate
from bittrue._data.decoders.text import text_table
from bittrue._data.decoders.tokenizer import decode, open_tokenizer
from bittrue._data.samples.inputs import ModelInput

WORDS, WIDTH = 300, 64


class Encoder(torch.nn.Module):
    """A few channels of each norm are far louder than the rest, as in trained models."""

    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.positions = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Embedding(32, WIDTH)
        self.norms = torch.nn.ModuleList(norm(WIDTH) for _ in range(2))
        sizes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 128), (128, WIDTH), (WIDTH, 4)]
        self.qkv, self.out, self.up, self.down, self.head = (torch.nn.Linear(*size) for size in sizes)
        with torch.no_grad():
            self.words.weight[0] *= 300  # the padding token
            for one, reader in zip(self.norms, (self.qkv, self.up), strict=True):
                one.weight[:2] *= 40
                reader.weight[:, :2] /= 40

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        q, k, v = self.qkv(self.norms[0](x)).chunk(3, -1)
        scores = q @ k.transpose(1, 2) / 8 + (1 - attention_mask[:, None].float()) * torch.finfo().min
        x = x + self.out(scores.softmax(-1) @ v)
        x = x + self.down(torch.nn.functional.gelu(self.up(self.norms[1](x))))
        return self.head(x[:, 0])


class SpeltOutNorm(torch.nn.LayerNorm):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    mask = (np.arange(16) < rng.integers(6, 17, (count, 1))).astype(np.int64)
    return {"input_ids": rng.integers(1, WORDS, (count, 16)) * mask, "attention_mask": mask}


def encoder(path, norm=torch.nn.LayerNorm, opset=17, dynamo=False):
    example = {name: torch.tensor(array) for name, array in sentences(2).items()}
    axes = {name: {0: "batch", 1: "length"} for name in example}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dynamic = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes}
        torch.onnx.export(
            Encoder(norm).eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            opset_version=opset,
            dynamo=dynamo,
            **dynamic,
        )
    return onnx.load(path)


@pytest.mark.parametrize(
    ("norm", "opset", "dynamo"),
    [
        (torch.nn.LayerNorm, 14, False),
        (SpeltOutNorm, 17, False),
        (torch.nn.LayerNorm, 21, True),
        pytest.param(torch.nn.RMSNorm, 23, True, marks=needs_runtime(24)),
    ],
)
def test_an_encoder_is_accurate_and_keeps_the_runtimes_fusions(norm, opset, dynamo, tmp_path):
    model = encoder(tmp_path / "model.onnx", norm, opset, dynamo)
    result = bittrue.quantize(model, sentences(100))
    written = exported(result)
    assert worst_sqnr(model, written, sentences(50, 1)) > 35
    assert result.summary.size.integer_weight_share == pytest.approx(integer_share(written, row_scales=True))
    assert integer_share(written) == 1
    assert result.summary.kernels.integer_layers == result.summary.kernels.layers == 5
    before, after = kernels(model), kernels(written)
    assert not after.keys() & {"Erf", "Pow", "ReduceMean"} - before.keys()
    for fused in ("Norm", "Gelu"):
        assert sum(count for name, count in after.items() if fused in name) >= sum(
            count for name, count in before.items() if fused in name
        )
    assert stored(written)["words.weight_q"].dtype == np.int8


def token_layer(gains=1.0, width=WIDTH):
    """The gains act on the norm's channels, and the weights undo them."""
    gains = np.broadcast_to(gains, width)
    return build(
        f"(float[N,T,{width}] x) => (float[N,T,48] y) {{ n = LayerNormalization(x, g) [product] y = MatMul(n, w) }}",
        g=gains,
        w=weights(width, 48) / gains[:, None],
    )


LOUD_CHANNELS = np.where(np.arange(WIDTH) % 20 == 3, 50.0, 1)


@pytest.mark.parametrize("activations", ["int8", "dynamic"])
def test_smoothing_moves_outliers_into_the_weights(activations):
    model, data = token_layer(LOUD_CHANNELS), normal(60, 8, WIDTH)
    plain, smooth = (
        quantized(model, data, activations=activations, recipe={"steps": {"smoothing": on}}) for on in (False, True)
    )
    assert worst_sqnr(model, smooth, data) > max(worst_sqnr(model, plain, data) + 10, 33)


def test_smoothing_reaches_a_gemm_behind_a_reshape():
    model = build(
        "(float[N,8,64] x) => (float[M,48] y) { n = LayerNormalization(x, g) r = Reshape(n, rows) y = Gemm(r, w) }",
        g=LOUD_CHANNELS,
        rows=[-1, WIDTH],
        w=weights(WIDTH, 48) / LOUD_CHANNELS[:, None],
    )
    result = bittrue.quantize(model, normal(60, 8, WIDTH), activations="dynamic")
    assert worst_sqnr(model, exported(result), normal(9, 8, WIDTH)) > 33
    assert "Div" not in kernels(exported(result))


def test_only_the_layer_with_loud_tokens_goes_dynamic():
    model = build(
        "(float[N,T,64] x) => (float[N,T,48] y, float[N,T,48] z) { y = MatMul(x, w) t = Tanh(x) z = MatMul(t, w) }",
        w=weights(WIDTH, 48),
    )
    data = normal(60, 16, WIDTH)
    data[:, 0] *= 100
    written = quantized(model, data, "standard")
    assert [node.op_type for node in written.graph.node].count("DynamicQuantizeLinear") == 1
    assert sqnr(outputs(model, data)[0][:, 1:], outputs(written, data)[0][:, 1:]) > 33


def test_padding_tokens_set_no_range():
    model = build(
        "(float[N,T,64] x, int64[N,T] attention_mask) => (float[N,T,48] y) { y = MatMul(x, w) }", w=weights(WIDTH, 48)
    )
    mask = sentences(40)["attention_mask"]
    data = {"x": normal(40, 16, WIDTH) * np.float32(1000 - 999 * mask[..., None]), "attention_mask": mask}
    assert formats(bittrue.quantize(model, data, effort="fast"))["x"]["scale"] < 12 / 255


@pytest.mark.parametrize(("width", "block"), [(64, 32), (72, 16), (40, 64)])
def test_blocks_of_int4_run_on_the_runtimes_kernel(width, block):
    model, data = token_layer(width=width), normal(9, 4, width)
    result = bittrue.quantize(model, weights="int4", activations="float", recipe={"weights": {"block": block}})
    written = exported(result)
    assert kernels(written)["MatMulNBits"] == 1
    scales = np.repeat(formats(result)["w"]["scale"], block, axis=0)[:width]
    model.graph.initializer[1].CopyFrom(
        onnx.numpy_helper.from_array(np.float32(np.rint(stored(model)["w"] / scales).clip(-8, 7) * scales), "w")
    )
    assert worst_sqnr(model, written, data) > 90


@pytest.mark.parametrize("options", [{"activations": "float"}, {"activations": "dynamic"}])
def test_data_makes_int4_blocks_better(options):
    model, mixing = token_layer(), np.float32(weights(12, WIDTH))
    data, fresh = (normal(100, 16, 12, seed=seed) @ mixing + 0.1 * normal(100, 16, WIDTH, seed=seed) for seed in (0, 1))
    blind, informed = (quantized(model, some, "standard", weights="int4", **options) for some in (None, data))
    assert kernels(informed)["MatMulNBits"] == 1
    assert worst_sqnr(model, informed, fresh) > worst_sqnr(model, blind, fresh) + 6 > 24


def decoder():
    return build(
        """(int64[N,T] input_ids, float[N,P,64] past_key) => (float[N,T,300] logits, float[N,S,64] present) {
            x = Gather(table, input_ids)
            k = MatMul(x, wk)
            present = Concat<axis=1>(past_key, k)
            t = Transpose<perm=[0,2,1]>(present)
            s = MatMul(x, t)
            p = Softmax(s)
            a = MatMul(p, present)
            logits = MatMul(a, head)
        }""",
        table=weights(WORDS, WIDTH) * 6,
        wk=weights(WIDTH, WIDTH),
        head=weights(WIDTH, WORDS),
    )


@pytest.mark.parametrize("options", [{}, {"activations": "dynamic"}, {"activations": "float", "weights": "int4"}])
def test_a_decoder_calibrates_with_an_empty_cache_and_decodes_with_a_full_one(options):
    tokens = sentences(60)["input_ids"].clip(1)
    result = bittrue.quantize(decoder(), {"input_ids": tokens}, **options)

    def decoded(model):
        runner, cache, rows = session(model), np.zeros((1, 0, WIDTH), np.float32), []
        for token in tokens[0]:
            logits, cache = runner.run(None, {"input_ids": token.reshape(1, 1), "past_key": cache})
            rows.append(logits)
        return np.array(rows)

    assert sqnr(decoded(decoder()), decoded(exported(result))) > (17 if "weights" in options else 25)
    assert formats(result)["table"]["format"] == formats(result)["head"]["format"] == "int8"


def test_a_cache_in_the_samples_is_used(tmp_path):
    data = {"input_ids": sentences(4)["input_ids"], "past_key": normal(4, 3, WIDTH)}
    np.savez(tmp_path / "data.npz", **data)
    for source in (data, tmp_path / "data.npz", [data]):
        assert np.array_equal(bittrue.run(decoder(), source)["present"][:, :3], data["past_key"])


@pytest.fixture
def tokenizer(tmp_path):
    words = ["[PAD]", "good", "bad", "film", ",", '"', "café"]
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[PAD]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


ECHO = """(int64[N,4] input_ids, int64[N,4] attention_mask) => (float[N,4] y, int64[N,4] mask) {
    y = Cast<to=1>(input_ids) mask = Identity(attention_mask) }"""
TEXTS = {
    "a.txt": "good , film\n\nbad café\n",
    "a.csv": 'text,label\n"good , film",1\nbad café,1\n',
    "b.CSV": "\ufeffReviews of 2024;\r\n\r\nLabel;Sentence\r\n1.0;good , film\r\n;\r\n1.0;bad café\r\n",
    "c.csv": 'text,label,\n"good , film",1,\nbad café,1,\n',
    "b.jsonl": '{"text": null}\n{"text": "good , film", "label": 1}\n\n{"text": "bad café", "label": 1}',
    "a.tsv": "idx\tsentence\tlabel\n0\tgood , film\t1\n1\tbad café\t1\n",
    "a.jsonl": "".join(json.dumps({"Text": text, "label": 1}) + "\n" for text in ("good , film", "bad café")),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_files(name, tokenizer):
    (path := tokenizer / name).write_bytes(TEXTS[name].encode())
    found = bittrue.run(build(ECHO), path, tokenizer=tokenizer)
    assert found["y"].tolist() == [[1, 4, 3, 0], [2, 6, 0, 0]]
    assert found["mask"].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]
    accuracy = bittrue.quantize(build(ECHO), path, tokenizer=tokenizer).summary.accuracy
    assert (accuracy and accuracy.float_top1) == (None if name == "a.txt" else 1)


def test_a_bert_vocabulary_is_enough_and_pairs_are_cut_to_fit(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\nfilm\n##s\n")
    (tmp_path / "a.csv").write_text("text,text_pair\nGood films,film\nodd,good\ngood good good good good,film\n")
    model = build("""(int64[N,7] input_ids, int64[N,7] token_type_ids) => (float[N,7] y, int64[N,7] types) {
        y = Cast<to=1>(input_ids) types = Identity(token_type_ids) }""")
    found = bittrue.run(model, tmp_path / "a.csv", tokenizer=tmp_path)
    assert found["y"].tolist() == [[2, 4, 5, 6, 3, 5, 3], [2, 1, 3, 4, 3, 0, 0], [2, 4, 4, 4, 3, 5, 3]]
    assert found["types"].tolist() == [[0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1, 1]]


def test_every_table_is_padded_with_the_token_that_the_tokenizer_names(tokenizer):
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 5, "pad_type_id": 0, "pad_token": '"'}
    settings = {
        "version": "1.0",
        "padding": padding | {"pad_to_multiple_of": None},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "good": 1, '"': 5}, "unk_token": "?"},
    }
    (tokenizer / "tokenizer.json").write_text(json.dumps(settings))
    (path := tokenizer / "a.txt").write_text("good\n")
    opened, inputs = open_tokenizer(tokenizer), [ModelInput("input_ids", np.dtype("int64"), ("N", 4))]
    for _ in ("calibration", "evaluation"):
        assert text_table([path], inputs, opened, None).columns["input_ids"].read(0).tolist() == [1, 5, 5, 5]


def test_tokens_become_text_again_without_the_special_ones(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\nfilm\n")
    assert decode(open_tokenizer(tmp_path), [[2, 4, 5, 3, 0], [], [5]]) == ["good film", "", "film"]


def test_a_folder_without_a_tokenizer(tmp_path):
    (path := tmp_path / "a.txt").write_text("good")
    with pytest.raises(bittrue.InputError, match="neither tokenizer"):
        bittrue.run(build(ECHO), path, tokenizer=tmp_path)


@pytest.mark.parametrize(
    ("content", "given", "expected"),
    [
        ("text\ngood", False, "--tokenizer"),
        ("a,b\n1,2", True, "no header"),
        ("label,a,b\n1,2,3", True, "which column"),
        ("text\n", True, "empty"),
        ("id,label\n1,0", True, "which column"),
        ("text,label\na,0\nb,n/a", True, "not a number"),
    ],
)
def test_text_that_cannot_be_read(content, given, expected, tokenizer):
    (tokenizer / "a.csv").write_text(content)
    with pytest.raises(bittrue.InputError, match=expected):
        bittrue.run(build(ECHO), tokenizer / "a.csv", tokenizer=tokenizer if given else None)


@pytest.mark.parametrize("options", [{}, pytest.param({"activations": "float"}, marks=needs_runtime(22))])
def test_a_huge_model_goes_layer_by_layer_and_keeps_its_side_file(options, tmp_path, monkeypatch):
    for name, size in (
        ("_graph.core.serial._SINGLE_FILE_BYTES", 100_000),
        ("_execution.layerwise._PART_BYTES", 50_000),
        ("_support.files.mapping._LARGE_BYTES", 10_000),
    ):
        monkeypatch.setattr(f"bittrue.{name}", size)
    generate(tmp_path, 64, 128, 4)
    result = bittrue.quantize(tmp_path / "model.onnx", tmp_path / "data.npy", eval=tmp_path / "eval.npy", **options)
    result.export(tmp_path / "small.onnx")
    found = worst_sqnr(tmp_path / "model.onnx", tmp_path / "small.onnx", np.load(tmp_path / "eval.npy"))
    assert found == pytest.approx(result.summary.outputs["x4"].sqnr_db, abs=0.05)
    assert found > 30
    assert (tmp_path / "small.onnx.data").stat().st_size < (tmp_path / "model.onnx.data").stat().st_size / 3
    assert result.summary.kernels.integer_layers == 8
    assert result.summary.speed.float_ms > 0

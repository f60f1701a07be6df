"""Weights that are stored once, mixed widths, and the speed of decoding."""

import numpy as np
import pytest
from support import build, exported, formats, needs_runtime, outputs, session, sqnr, stored, weights
from tiny_folders import decoders

import bittrue
from bittrue._verification import decoding_speed

WORDS, WIDTH = 400, 48  # which is no whole number of blocks
TOKENS = {"input_ids": np.random.default_rng(0).integers(WORDS, size=(16, 12))}


def language_model(tied=True, loud=1.0):
    """Of its three branches of equal size, the second can be made to matter more."""
    table = weights(WORDS, WIDTH) * 8
    rows = table if tied else np.vstack([table[:-1], -table[-1]])
    return build(
        """(int64[N,T] input_ids) => (float[N,T,400] logits, float[N,T,48] e) {
            e = Gather(table, input_ids)
            [first] a = MatMul(e, w0) [second] b = MatMul(e, w1) [third] c = MatMul(e, w2)
            s = Sum(a, b, c) t = Tanh(s) h = Mul(t, gains)
            [head] logits = MatMul(h, head)
        }""",
        table=table,
        head=rows.T.copy(),
        gains=np.where(np.arange(WIDTH) == 0, 30.0, 1.0),
        w0=weights(WIDTH, WIDTH),
        w1=weights(WIDTH, WIDTH, seed=1) * loud,
        w2=weights(WIDTH, WIDTH, seed=2),
    )


def table_bytes(written):
    return sum(array.nbytes for array in stored(written).values() if array.size >= WORDS * WIDTH // 2)


@pytest.mark.parametrize(
    ("options", "size", "least"),
    [
        ({"activations": "float", "effort": "fast"}, WIDTH, 40),
        ({"activations": "dynamic"}, WIDTH, 30),
        pytest.param(
            {"activations": "dynamic", "effort": "fast", "recipe": {"weights": {"block": 32}}},
            64,
            40,
            marks=needs_runtime(22),
        ),
        (
            {
                "activations": "float",
                "recipe": {"rule": [{"name": ["head", "e"], "weights": {"format": "int4"}}]},
                "effort": "fast",
            },
            32,
            19,
        ),
    ],
)
def test_a_tied_embedding_is_stored_once(options, size, least):
    written = exported(bittrue.quantize(language_model(), TOKENS, **options))
    assert table_bytes(written) == WORDS * size
    assert sqnr(outputs(language_model(), TOKENS)[1], outputs(written, TOKENS)[1]) > least


def test_a_head_that_differs_in_one_word_is_not_tied():
    result = bittrue.quantize(language_model(tied=False), activations="float", effort="fast")
    assert table_bytes(exported(result)) == 2 * WORDS * WIDTH


@needs_runtime(22)
def test_the_bytes_saved_give_8_bits_to_the_layer_that_matters_most():
    def widths(model, **options):
        found = formats(bittrue.quantize(model, TOKENS, weights="int4", activations="float", **options))
        return [found[name]["format"] for name in ("w0", "w1", "w2")]

    assert widths(language_model(loud=4)) == ["int4", "int8", "int4"]
    assert widths(language_model(loud=4, tied=False)) == ["int4"] * 3
    assert widths(language_model(tied=False), recipe={"steps": {"mixed_widths": {"share": 1}}}) == ["int8"] * 3


def test_both_branches_of_a_merged_decoder_keep_one_set_of_weights(rng):
    def call(cached):
        return {
            "input_ids": rng.integers(600, size=(1, 1 if cached else 9)),
            "encoder_hidden_states": rng.normal(size=(1, 5, 128)).astype("f"),
            "past_self": rng.normal(size=(1, 4 * cached, 128)).astype("f"),
            "past_cross": rng.normal(size=(1, 5 * cached, 128)).astype("f"),
            "use_cache_branch": np.array([cached]),
        }

    model, calls = decoders()["decoder_model_merged.onnx"], [call(number % 2 == 1) for number in range(12)]
    written = exported(bittrue.quantize(model, calls), check=False)
    assert sum(array.size for array in stored(written).values() if array.dtype == np.int8) == (600 + 3 * 128) * 128
    for feeds in (call(False), call(True)):
        assert sqnr(*(session(one).run(None, feeds)[0] for one in (model, written))) > 25


def test_prefill_and_decoding_are_timed_apart(monkeypatch):
    seen, plain = [], decoding_speed.median_seconds

    def spy(contenders, budget):
        seen.append({name: array.shape for name, array in contenders[0].args[0].items()})
        return plain(contenders, 0)

    monkeypatch.setattr(decoding_speed, "median_seconds", spy)
    model = build(
        """(int64[N,T] input_ids, int64[N,S] attention_mask, float[N,2,P,D] past_key, float[N,2,P,D] past_value)
            => (float[N,T,400] logits, float[N,2,S,D] present_key, float[N,2,S,D] present_value) {
            e = Gather(table, input_ids)
            qkv = MatMul(e, w)
            count = ReduceSum<keepdims=0>(attention_mask, one) last = Sub(count, one) lengths = Cast<to=6>(last)
            longest = ReduceMax<keepdims=0>(count) total = Cast<to=6>(longest)
            a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
                qkv, "", "", past_key, past_value, lengths, total, cosines, sines)
            logits = MatMul(a, head)
        }""",
        domains=', "com.microsoft": 1',
        table=weights(WORDS, 64) * 20,
        w=weights(64, 128),
        head=weights(64, WORDS),
        one=[1],
        cosines=np.cos(angles := np.outer(range(256), np.geomspace(1, 1e-3, 8))),
        sines=np.sin(angles),
    )
    data = TOKENS | {"attention_mask": np.ones((16, 12), np.int64)}
    summary = bittrue.quantize(model, eval=data, activations="dynamic").summary
    assert [(one["input_ids"][1], one["attention_mask"][1], one["past_key"][2]) for one in seen] == [
        (128, 128, 0),
        (1, 129, 128),
    ]
    assert summary.speed.decoding.tokens == 128
    assert not summary.left_in_float  # the tables of angles are no weights
    assert "decoding one token after 128 tokens" in str(summary)

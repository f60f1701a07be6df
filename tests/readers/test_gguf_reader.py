"""The graph and the tokenizer of a GGUF file agree with llama.cpp, and other files are refused."""

import json

import numpy as np
import pytest
from gguf_models import llama_cpp, needs_llama_cpp, on_llama_cpp, text, write_model
from support import sqnr

import bittrue
from bittrue._execution.layerwise import open_model
from bittrue._execution.sampling import sample_texts
from bittrue._pipeline.inputs.language import _window_reader
from bittrue._readers.gguf.file import read_gguf

YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
VARIANTS = {
    "llama": {},
    "bfloat16, untied": {"dtype": "BF16", "tied": False},
    "float32, a key head for each query": {"dtype": "F32", "heads": (4, 4)},
    "llama 3's frequencies": {"extra": {"rope_freqs.weight": np.linspace(1, 8, 8)}},
    "linear scaling": {"metadata": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}},
    "qwen2": {"architecture": "qwen2", "tokenizer": "qwen2"},
    "qwen3": {"architecture": "qwen3", "tokenizer": "qwen2"},
    "yarn": {
        "architecture": "qwen2",
        "context": 256,
        "metadata": {f"qwen2.rope.scaling.{key}": one for key, one in YARN.items()},
    },
}


@needs_llama_cpp
@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_the_graph_gives_the_logits_of_llama_cpp(options, tmp_path):
    path = write_model(tmp_path / "model.gguf", **options)
    tokens, wanted = on_llama_cpp(path, text(30))
    found = open_model(read_gguf(path).model).run({"input_ids": tokens[None].astype(np.int64)})["logits"][0]
    assert sqnr(wanted, found) > 35


@needs_llama_cpp
@pytest.mark.parametrize("tokenizer", ["llama-bpe", "qwen2", "smollm", "gpt-2", "spm"])
def test_the_tokens_are_those_of_llama_cpp(tokenizer, tmp_path):
    path, sample = write_model(tmp_path / "model.gguf", tokenizer=tokenizer), text(200) + " IT'S 123456  naïve\n\n 猫 x"
    (tmp_path / "sample.txt").write_text(sample, "utf-8")
    wanted = json.loads(llama_cpp("tokenize", "-m", path, "-f", tmp_path / "sample.txt", "--ids"))
    reader = _window_reader(read_gguf(path).language)
    assert [*reader.opening, *reader.tokenize([sample])[0]] == wanted


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_generation_with_a_cache_follows_the_whole_window(architecture, tmp_path):
    """With logits so large, sampling takes the best token."""

    def sharpen(name, values):
        return values * 1e4 if name == "output_norm.weight" else values

    source = read_gguf(write_model(tmp_path / "model.gguf", architecture, tied=False, edit=sharpen))
    texts = sorted(map(tuple, sample_texts(source.language.with_cache(), [[5], [6, 7, 8], [9, 10]], 12, 0)))
    assert [texts[0][:1], texts[1][:3], texts[2][:2]] == [(5,), (6, 7, 8), (9, 10)]
    for tokens in texts:
        best = open_model(source.model).run({"input_ids": np.array([tokens])})["logits"][0].argmax(axis=1)
        assert tuple(best[2:-1]) == tokens[3:]


def changed(tensor, change):
    return {"edit": lambda name, values: change(values) if name == tensor else values}


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"architecture": "gemma3"}, "architecture 'gemma3', and Bittrue reads dense models of llama, qwen2"),
        ({"metadata": {"llama.expert_count": 8}}, "'llama' with experts"),
        ({"dtype": "Q8_0"}, r"already quantized \(Q8_0\).*F16, BF16 or F32"),
        ({"metadata": {"split.count": 2}}, "llama-gguf-split --merge"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "the tokenizer 't5'"),
        ({"metadata": {"llama.attention.head_count": 0}}, "The metadata of .* do not fit together"),
        (changed("blk.1.ffn_up.weight", lambda _: None), "lacks 'blk.1.ffn_up.weight'"),
        (changed("blk.0.attn_k.weight", lambda values: values[:16]), "attn_k.weight is .* but the metadata"),
        (changed("blk.0.attn_q.weight", lambda values: values * np.nan), "attn_q.weight in .* holds NaN"),
        ({"extra": {"blk.0.post_norm.weight": np.ones(64)}}, "no plain llama model has: blk.0.post_norm.weight"),
    ],
)
def test_another_model_is_refused_with_the_cause(options, told, tmp_path):
    with pytest.raises(bittrue.InputError, match=told):
        bittrue.quantize(write_model(tmp_path / "model.gguf", **options))


@pytest.mark.parametrize("length", [0, 3, 30, 2000, 100_000])
def test_a_cut_file_is_refused(length, tmp_path):
    path = write_model(tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(bittrue.InputError, match=r"Cannot read .* as a GGUF file"):
        bittrue.quantize(path)

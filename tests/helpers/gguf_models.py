"""Small language models as GGUF files, and llama.cpp's programs as the oracle."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest

needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ("llama-results", "llama-bench", "llama-quantize", "llama-tokenize"))),
    reason="needs llama.cpp's programs",
)
WORDS = ["the", "and", "of", "model", "in", "to", "is", "that", "weights", "12", "345", "it's", "Was", "on", "with"]
CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def text(words, seed=0):
    rng = np.random.default_rng(seed)
    return "".join(word + rng.choice([" ", " ", " ", ", ", ".\n"]) for word in rng.choice(WORDS, words))


def _byte_pairs(pre):
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, shown), *(chr(256 + at) for at in range(256 - len(shown)))]
    merges = []
    for word in [*(f"\u0120{word}" for word in WORDS), *WORDS]:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
    return tokens, [1] * len(tokens), {"model": "gpt2", "pre": pre, "merges": merges}


def _sentence_pieces(words):
    pieces = [f"\u2581{word}"[start:end] for word in WORDS for start in range(2) for end in range(start + 1, 9)]
    pieces = list(dict.fromkeys([*pieces, *"".join(WORDS)]))
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [-float(at) for at in np.random.default_rng(0).permutation(words)]
    return tokens, [6] * 256 + [1] * len(pieces), {"model": "llama", "scores": scores}


def write_model(
    path,
    architecture="llama",
    *,
    width=64,
    hidden=256,
    blocks=2,
    heads=(4, 2),
    context=32,
    tied=True,
    dtype="F16",
    tokenizer="llama-bpe",
    words=384,
    metadata=None,
    edit=lambda name, values: values,
    extra=None,
):
    """Random weights whose inputs are correlated, as a trained model's are. `edit` may return None, to drop one."""
    rng, size = np.random.default_rng(0), width // heads[0]
    tokens, kinds, settings = _sentence_pieces(words) if tokenizer == "spm" else _byte_pairs(tokenizer)
    padding = [f"[PAD{at}]" for at in range(words - len(tokens) - len(CONTROL))]
    tokens, kinds = [*CONTROL, *tokens, *padding], [3] * len(CONTROL) + kinds + [5] * len(padding)
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.data_alignment = (metadata or {}).get("general.alignment", writer.data_alignment)
    stated = {
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": blocks,
        "attention.head_count": heads[0],
        "attention.head_count_kv": heads[1],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500.0,
    }
    settings |= {"tokens": tokens, "token_type": kinds, "bos_token_id": 0, "eos_token_id": 1}
    entries = {f"{architecture}.{key}": value for key, value in stated.items()}
    for key, value in (
        entries | {f"tokenizer.ggml.{k}": one for k, one in settings.items()} | (metadata or {})
    ).items():
        is_count = type(value) is int
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))

    def add(name, values):
        if (values := edit(name, np.asarray(values, np.float32))) is not None:
            kind = gguf.GGMLQuantizationType[dtype if values.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)

    def matrix(rows, columns):
        few = rng.standard_normal((rows, 8), np.float32) @ rng.standard_normal((8, columns), np.float32)
        return (0.3 * few + 0.5 * rng.standard_normal((rows, columns), np.float32)) / np.float32(columns**0.5)

    add("token_embd.weight", 2 * matrix(len(tokens), width))
    sizes = {"attn_q": width, "attn_k": heads[1] * size, "attn_v": heads[1] * size, "attn_output": width}
    for block in range(blocks):
        for role, rows in (sizes | {"ffn_gate": hidden, "ffn_up": hidden, "ffn_down": width}).items():
            add(f"blk.{block}.{role}.weight", matrix(rows, hidden if role == "ffn_down" else width))
        norms = {"attn_norm": width, "ffn_norm": width}
        norms |= {"attn_q_norm": size, "attn_k_norm": size} if architecture == "qwen3" else {}
        for role, length in norms.items():
            add(f"blk.{block}.{role}.weight", rng.uniform(0.3, 1.2, length))
        for role in ("attn_q", "attn_k", "attn_v") if architecture == "qwen2" else ():
            add(f"blk.{block}.{role}.bias", rng.normal(0, 0.3, sizes[role]))
    add("output_norm.weight", rng.uniform(0.5, 1.5, width))
    if not tied:
        add("output.weight", 2 * matrix(len(tokens), width))
    for name, values in (extra or {}).items():
        add(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tensors(path):
    """By name, the type and the values as the gguf package dequantizes them."""
    found = gguf.GGUFReader(path).tensors
    return {one.name: (one.tensor_type.name, gguf.dequantize(one.data, one.tensor_type)) for one in found}


def llama_cpp(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stdout


def on_llama_cpp(path, prompt):
    """The tokens that llama.cpp makes of the prompt, and its logits for them."""
    llama_cpp("results", "-m", path, "-p", prompt, "-o", results := path.with_suffix(".out"), "-t", 1, "-c", 256)
    tokens, logits = (np.array(one.data) for one in gguf.GGUFReader(results).tensors)
    return tokens, logits.reshape(len(tokens), -1)

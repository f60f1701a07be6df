"""Describe a GGUF file's tokenizer in the JSON form of the package `tokenizers`."""

import json
from pathlib import Path
from typing import Any

from bittrue._readers.gguf.header import Header
from bittrue._readers.source import Vocabulary
from bittrue._support.errors import InputError

_CONTROL, _USER_DEFINED = 3, 4  # token types
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = f"(?i:{_CONTRACTIONS})" + (
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3")  # a word of the vocabulary is not merged up
# By `tokenizer.ggml.pre`: the patterns that split a text into words, one after the other.
_SPLITS = {
    **dict.fromkeys(_WHOLE_WORDS_FIRST, (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_LLAMA3.replace("{1,3}", ""),)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), (_GPT2,)),
}
_SPACE = "\u2581"  # as SentencePiece writes it


def read_vocabulary(header: Header, path: Path) -> Vocabulary:
    prefix = "tokenizer.ggml."
    given = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    if (kind := given.get("model")) not in ("gpt2", "llama"):
        raise InputError(
            f"{path} has the tokenizer {kind!r}, and Bittrue reads 'gpt2' and 'llama'. Use llama-quantize."
        )
    tokens = header.metadata[f"{prefix}tokens"]
    numbers = {token: number for number, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": numbers[token], "content": token, "special": category == _CONTROL, **flags}
        for token, category in zip(tokens, given.get("token_type", ()), strict=False)
        if category in (_CONTROL, _USER_DEFINED) and token
    ]
    parts = _byte_pairs(given) if kind == "gpt2" else _sentence_pieces(given, numbers)
    parts["model"] |= {"type": "BPE", "vocab": numbers}
    first, last = (given.get(f"{which}_token_id") for which in ("bos", "eos"))
    starts_with_bos = given.get("add_bos_token", kind == "llama" or given.get("pre") in _WHOLE_WORDS_FIRST)
    is_known = kind == "llama" or given.get("pre") in _SPLITS
    note = (
        f"The file's way of splitting words ({given.get('pre', 'default')!r}) is not known, so the samples were split "
        "as for GPT-2. The written file keeps its own."
    )
    return Vocabulary(
        json.dumps({"version": "1.0", "added_tokens": added, **parts}),
        (first,) if starts_with_bos and first is not None else (),
        header.metadata.get("tokenizer.chat_template"),
        {name: "" if at is None else tokens[at] for name, at in (("bos_token", first), ("eos_token", last))},
        () if is_known else (note,),
    )


def _byte_pairs(given: dict[str, Any]) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in _SPLITS.get(given.get("pre", ""), (_GPT2,))
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = [pair.split(" ", 1) for pair in given.get("merges", ())]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": merges, "ignore_merges": given.get("pre") in _WHOLE_WORDS_FIRST},
    }


def _sentence_pieces(given: dict[str, Any], numbers: dict[str, int]) -> dict[str, Any]:
    """Any two pieces merge into a third that the vocabulary has, the one of highest score first."""
    scores = given.get("scores") or [0.0] * len(given["tokens"])
    merges = [
        (piece[:at], piece[at:])
        for piece in sorted(numbers, key=lambda piece: -scores[numbers[piece]])
        for at in range(1, len(piece))
        if piece[:at] in numbers and piece[at:] in numbers
    ]
    steps: list[dict[str, Any]] = [{"type": "Prepend", "prepend": _SPACE}] * given.get("add_space_prefix", True)
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {"merges": merges, "byte_fallback": True},
    }

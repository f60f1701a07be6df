"""Run a GGUF file on llama.cpp's own programs: llama-results for its logits, and llama-bench for its speed."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._backends.deployment import PhaseSpeed
from bittrue._readers.gguf.file import open_gguf
from bittrue._readers.gguf.graph import LOGITS, TOKENS, WINDOW, scored_stride
from bittrue._readers.gguf.header import Header
from bittrue._support.arrays import Array
from bittrue._support.extras import gguf_package
from bittrue._support.process.tools import ToolError, call

PROGRAMS = ("llama-results", "llama-bench")
_PROMPT_TOKENS, _DECODED_TOKENS = 128, 16
_ON_ONE_CORE = ("--threads", "1", "--device", "none")
_ALIGNED_TOKENS = 16  # llama-results has no room for the padding that other counts need


def are_installed() -> bool:
    return all(map(shutil.which, PROGRAMS))


def with_numbered_tokens(header: Header, words: int) -> Header:
    """The programs take only text, and cannot spell a control token. In this vocabulary, any tokens can be spelt."""
    types = gguf_package().GGUFValueType
    metadata = {key: value for key, value in header.metadata.items() if not key.startswith("tokenizer.")}
    # That kind of tokenizer takes the longest token that matches, and adds none of its own.
    numbered = {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": [*map(_spelt, range(words))]}
    value_types = dict(zip(numbered, ([types.STRING], [types.ARRAY, types.STRING]), strict=True))
    return replace(header, metadata=metadata | numbered, value_types=header.value_types | value_types)


def _spelt(token: int) -> str:
    return f"{token},"


class LlamaCppRunner:
    def __init__(self, numbered: Path) -> None:
        """The file must have the vocabulary of `with_numbered_tokens`."""
        self._path = numbered

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        count = feeds[TOKENS].size
        tokens = np.pad(feeds[TOKENS][0], (0, -count % _ALIGNED_TOKENS))
        with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as name:
            (folder := Path(name)).joinpath("tokens.txt").write_text("".join(map(_spelt, tokens)), "ascii")
            sizes = ("--ctx-size", str(WINDOW), "--batch-size", str(WINDOW), "--verbosity", "1")
            call(
                folder,
                PROGRAMS[0],
                "-m",
                str(self._path),
                "-f",
                "tokens.txt",
                "-o",
                "results.gguf",
                *sizes,
                *_ON_ONE_CORE,
            )
            results = {tensor.name: tensor.data for tensor in open_gguf(folder / "results.gguf").tensors}
            if not np.array_equal(results["tokens"], tokens):
                raise ToolError(f"{PROGRAMS[0]} ran other tokens than it was given")
            logits = results["logits"].reshape(len(tokens), -1)
            return {LOGITS: logits[None, : count : scored_stride(logits.shape[1])].copy()}


def benchmark(in_float: Path, written: Path) -> tuple[PhaseSpeed, PhaseSpeed]:
    """The prefill of a prompt, and the decoding of one token after it."""
    speeds = []
    for prompt, decoded, depth in ((_PROMPT_TOKENS, 0, 0), (0, _DECODED_TOKENS, _PROMPT_TOKENS)):
        before, after = (_milliseconds(path, prompt, decoded, depth) / max(decoded, 1) for path in (in_float, written))
        speeds.append(PhaseSpeed(_PROMPT_TOKENS, before, after, before / after))
    return speeds[0], speeds[1]


def _milliseconds(path: Path, prompt: int, decoded: int, depth: int) -> float:
    counts = ("--n-prompt", str(prompt), "--n-gen", str(decoded), "--n-depth", str(depth), "--repetitions", "2")
    # It splits a path at its commas, so the folder's name is kept from it.
    printed = call(path.parent, PROGRAMS[1], "-m", f"./{path.name}", *counts, *_ON_ONE_CORE, "--output", "jsonl")
    (line,) = (line for line in printed.splitlines() if line.startswith("{"))
    return float(min(json.loads(line)["samples_ns"]) / 1e6)

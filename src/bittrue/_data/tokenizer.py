"""Tokenizers from a folder or Hugging Face. The library changed at 1.0, and transformers still needs the old one."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require
from bittrue._support.files import StrPath


def open_tokenizer(name: StrPath) -> Any:
    """A name that is no file or folder is fetched from Hugging Face."""
    library, path = _library(), Path(name)
    try:
        if path.is_file():
            return library.Tokenizer.from_file(str(path))
        return _load((lambda file: path / file if (path / file).exists() else None) if path.is_dir() else _hub(name))
    except Exception as error:  # the library raises plain exceptions
        raise InputError(
            f"Cannot load the tokenizer {name}: {one_line(error, 200)}. "
            "Give a folder with tokenizer.json, or a model's name and a connection to Hugging Face."
        ) from error


def padding_token(tokenizer: Any) -> int:
    padding = tokenizer.padding
    return 0 if padding is None else int(padding["pad_id"] if isinstance(padding, dict) else padding.pad_id)


def encode(tokenizer: Any, texts: Sequence[str | tuple[str, str]], longest: int) -> list[Any]:
    """Cuts and never pads. The tokenizer keeps its own settings."""
    library = _library()
    try:
        if hasattr(tokenizer, "compile"):
            return list(tokenizer.compile().encode_batch(texts, padding=None, truncation=library.Truncation(longest)))
        copy = library.Tokenizer.from_str(tokenizer.to_str())
        copy.no_padding()
        copy.enable_truncation(longest)
        return list(copy.encode_batch(texts))
    except Exception as error:
        raise InputError(
            f"The tokenizer cannot encode these texts: {one_line(error, 200)}. Give the model's own."
        ) from error


def decode(tokenizer: Any, rows: Sequence[Sequence[int]]) -> list[str]:
    """The text of each row of tokens, without the special ones."""
    ready = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [ready.decode(tokens) for tokens in rows]


def _library() -> Any:
    return require("tokenizers", "text", "Reading text")


def _hub(name: StrPath) -> Callable[[str], Path | None]:
    hub = require("huggingface_hub", "text", "Fetching a tokenizer")

    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(str(name), file))
        except hub.errors.EntryNotFoundError:
            return None

    return fetch


def _load(fetch: Callable[[str], Path | None]) -> Any:
    if complete := fetch("tokenizer.json"):
        return _library().Tokenizer.from_file(str(complete))
    if not (vocabulary := fetch("vocab.txt")):
        raise FileNotFoundError("found neither tokenizer.json nor vocab.txt")
    settings = json.loads(file.read_bytes()) if (file := fetch("tokenizer_config.json")) else {}
    return _word_pieces(vocabulary, lowercase=settings.get("do_lower_case", True))


def _word_pieces(vocabulary: Path, *, lowercase: bool) -> Any:
    """Older BERT models ship only their vocabulary. It is described as a file, which every version reads."""
    lines = vocabulary.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    numbers = {token: number for number, token in enumerate(lines)}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", numbers["[CLS]"]],
            "sep": ["[SEP]", numbers["[SEP]"]],
        },
        "model": {
            "type": "WordPiece",
            "vocab": numbers,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    tokenizer = _library().Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens(
        [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in numbers]
    )
    return tokenizer

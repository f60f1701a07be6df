"""Load and run tokenizers: with transformers if a folder's configuration names one, else with `tokenizers`."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from bittrue._support.errors import as_input_error
from bittrue._support.extras import require
from bittrue._support.files.output import StrPath
from bittrue._support.hugging_face import LOCAL_ONLY, offline_transformers

_SENTENCEPIECE_MODELS = ("tokenizer.model", "spiece.model", "sentencepiece*.model", "spm*.model")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", *_SENTENCEPIECE_MODELS)


class _Encoding(NamedTuple):
    ids: list[int]
    attention_mask: list[int]
    type_ids: list[int]


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def open_tokenizer(name: StrPath) -> Any:
    """A name that is no file or folder is fetched from Hugging Face."""
    library, path = _library(), Path(name)
    remedy = "Give a folder with tokenizer.json, or a model's name and a connection to Hugging Face"
    with as_input_error(f"Cannot load the tokenizer {name}", remedy, 200):
        if path.is_file():
            return library.Tokenizer.from_file(str(path))
        if path.is_dir() and (configured := _configured(path)) is not None:
            return configured
        return _load((lambda file: path / file if (path / file).exists() else None) if path.is_dir() else _hub(name))


def padding_token(tokenizer: Any) -> int:
    if callable(tokenizer):
        return int(tokenizer.pad_token_id or 0)
    padding = tokenizer.padding
    return 0 if padding is None else int(padding["pad_id"] if isinstance(padding, dict) else padding.pad_id)


def encode(tokenizer: Any, texts: Sequence[str | tuple[str, str]], longest: int = sys.maxsize) -> list[Any]:
    """Tokenize with truncation and without padding. The tokenizer's own settings are not changed."""
    library = _library()
    with as_input_error("The tokenizer cannot encode these texts", "Give the model's own", 200):
        if callable(tokenizer):
            return [_encoded(tokenizer, text, longest) for text in texts]
        if hasattr(tokenizer, "compile"):
            return list(tokenizer.compile().encode_batch(texts, padding=None, truncation=library.Truncation(longest)))
        copy = library.Tokenizer.from_str(tokenizer.to_str())
        copy.no_padding()
        copy.enable_truncation(longest)
        return list(copy.encode_batch(texts))


def decode(tokenizer: Any, rows: Sequence[Sequence[int]]) -> list[str]:
    """The text of each row of tokens, without the special ones."""
    if callable(tokenizer):
        return [
            tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False) for tokens in rows
        ]
    ready = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [ready.decode(tokens) for tokens in rows]


def _encoded(tokenizer: Any, text: str | tuple[str, str], longest: int) -> _Encoding:
    parts = (text,) if isinstance(text, str) else text
    found = tokenizer(*parts, truncation=True, max_length=longest, return_token_type_ids=True, verbose=False)
    return _Encoding(found["input_ids"], [1] * len(found["input_ids"]), found["token_type_ids"])


def _configured(folder: Path) -> Any:
    """Load the tokenizer class that the folder names. None means that its vocabulary files are used directly."""

    def states(file: str, key: str) -> bool:
        return (folder / file).is_file() and key in json.loads((folder / file).read_bytes())

    # Without a vocabulary, transformers makes an empty tokenizer.
    if has_vocabulary(folder) and (
        states("tokenizer_config.json", "tokenizer_class") or states("config.json", "model_type")
    ):
        # tokenizer.json describes a whole tokenizer, so it can stand in for custom code and for an unknown class.
        tolerated = [Exception] if (folder / "tokenizer.json").is_file() else []
        with offline_transformers("A folder's tokenizer") as library, suppress(*tolerated):
            return library.AutoTokenizer.from_pretrained(folder, **LOCAL_ONLY)
    return None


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
    """Build BERT's tokenizer from `vocab.txt`, through the JSON form that every version of `tokenizers` reads."""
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

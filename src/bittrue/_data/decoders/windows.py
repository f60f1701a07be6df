"""Cut texts and chats into windows of tokens, for a language model."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bittrue._data.decoders.text import TEXT_SUFFIXES, json_records, texts_in
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, as_input_error
from bittrue._support.files.reading import read_text

_CHARACTERS_PER_TOKEN = 12  # more than any text has, so that an excerpt fills its window
_SHORTEST_REST = 32  # tokens at the end of a text that still make a window
_CHAT_KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
# llama.cpp, too, takes ChatML for a file without a template.
_CHATML = "{% for one in messages %}<|im_start|>{{ one.role }}\n{{ one.content }}<|im_end|>\n{% endfor %}"
_TEMPLATE_DATE = datetime(2025, 1, 1)  # so that a run does not depend on the day


class Window(NamedTuple):
    name: str
    tokens: Array


@dataclass(frozen=True)
class WindowReader:
    tokenize: Callable[[Sequence[str]], list[list[int]]]
    length: int
    opening: tuple[int, ...]  # of every window
    chat_template: str | None
    special_tokens: Mapping[str, str]

    def read(self, files: Sequence[Path], most: int) -> list[Window]:
        """Up to `most` windows. Each file gets an equal share, unless it is too short, from all over its text."""
        spread = [files[at] for at in _evenly(len(files), most)]
        parts = sorted((self._windows(file, most) for file in spread), key=len)
        windows: list[Window] = []
        for at, part in enumerate(parts):
            windows += [part[one] for one in _evenly(len(part), (most - len(windows)) // (len(parts) - at))]
        if not windows:
            raise InputError(f"Expected text in {files[0]}, but it is empty. Give some, or leave it out.")
        return windows

    def _windows(self, path: Path, most: int) -> list[Window]:
        text, room = "".join(self._documents(path)), self.length - len(self.opening)
        if (count := len(text) // (reach := room * _CHARACTERS_PER_TOKEN)) >= most:  # tokenize only excerpts
            excerpts = [text[at * reach : (at + 1) * reach] for at in _evenly(count, most)]
            pieces = [tokens[1 : room + 1] for tokens in self.tokenize(excerpts)]  # the first is part of a word
        else:
            tokens = self.tokenize([text])[0] if text.strip() else []
            pieces = [tokens[at : at + room] for at in range(0, len(tokens), room)]
            pieces = [piece for at, piece in enumerate(pieces) if not at or len(piece) >= min(_SHORTEST_REST, room)]
        opening = [*self.opening]
        return [
            Window(f"window {at} of {path}", np.array(piece if piece[: len(opening)] == opening else opening + piece))
            for at, piece in enumerate(pieces, start=1)
            if piece
        ]

    def _documents(self, path: Path) -> Iterator[str]:
        suffix = path.suffix.lower()
        if (chats := _chats(path) if suffix in (".json", ".jsonl") else None) is not None:
            yield from self._through_template(chats, path)
        elif suffix in TEXT_SUFFIXES and suffix != ".txt":
            yield from (f"{text}\n" for text in texts_in(path))
        else:
            yield read_text(path, "text")

    def _through_template(self, chats: Sequence[Any], path: Path) -> Iterator[str]:
        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        given = {**self.special_tokens, "raise_exception": refuse, "strftime_now": _TEMPLATE_DATE.strftime}
        with as_input_error("Cannot read the model's chat template", "Give plain text"):
            template = environment.from_string(self.chat_template or _CHATML, given)
        for number, chat in enumerate(chats, start=1):
            remedy = "Give a list of messages, each with a role and a content"
            with as_input_error(f"Chat {number} of {path} does not fit the model's template", remedy):
                yield template.render(messages=[*map(_message, chat)], add_generation_prompt=False)


def _chats(path: Path) -> list[Any] | None:
    """Each chat's messages, or None if the file holds something else."""
    if path.suffix.lower() == ".jsonl":
        records = list(json_records(path))
    else:
        with as_input_error(f"Cannot read {path} as JSON", "Correct it, or give plain text"):
            found = json.loads(read_text(path, "text"))
        entries = found if isinstance(found, list) else [found]
        entries = [{"messages": one} if isinstance(one, list) else one for one in entries]
        records = [{key.lower(): value for key, value in one.items()} for one in entries if isinstance(one, dict)]
    if records and all("role" in record for record in records):
        return [records]
    key = next((key for key in _CHAT_KEYS if any(key in record for record in records)), None)
    return None if key is None else [record.get(key) for record in records]


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key.lower(): value for key, value in given.items()}
    role = str(fields["role" if "role" in fields else "from"]).lower()
    content = fields.get("content", fields.get("value")) or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return fields | {"role": _ROLES.get(role, role), "content": content}


def _evenly(count: int, most: int) -> list[int]:
    return [at * count // min(count, most) for at in range(min(count, most))]

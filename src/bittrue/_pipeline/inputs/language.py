"""A GGUF model's samples: windows of the user's text, and of text that the model itself writes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np

from bittrue._data.decoders.tokenizer import encode
from bittrue._data.decoders.windows import Window, WindowReader
from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.samples.samples import Samples
from bittrue._data.samples.splits import Splits
from bittrue._data.sources.columns import Column
from bittrue._data.sources.finding import find_files, paths_in
from bittrue._data.sources.remarks import Remarks
from bittrue._execution.sampling import sample_texts
from bittrue._readers.gguf.graph import TOKENS, WINDOW
from bittrue._readers.source import LanguageModel, SourceModel
from bittrue._support.errors import InputError
from bittrue._support.extras import require
from bittrue._support.process.progress import Progress

# Numbers of windows. Those that calibrate have as many tokens as the step `rounding` draws.
_CALIBRATING, _GUARDING, _VERIFYING, _MOST_OF_EVAL = 39, 6, 12, 64
_FEWEST_GENERATED = 20
_FEWEST_VERIFYING, _HELD_OUT_SHARE = 6, 4
_GENERATED_PARTS = 4  # of a window; short texts in large batches take fewer passes over the weights
# Beginnings of many kinds of text. Calibrated on one kind alone, a model gets worse at the others.
_OPENINGS = (
    "import os\nimport sys\n\n\ndef ",
    "The history of the",
    "I bought this last month, and honestly",
    "Question: A train leaves at 9:15 and",
    "#include <stdio.h>\n\nstatic int",
    "Die Stadt liegt am",
    '"Where have you been?" she',
    "    def __init__(self,",
    "the film is a",
    "Abstract. We propose",
    "export async function",
    "今天的新闻：",  # noqa: RUF001 (Chinese punctuation)
    "User: Can you help me with something?\nAssistant:",
    '{"id": 1042, "name":',
    "Officials said on Tuesday that",
    "Theorem 2. Let $f",
    "        if not isinstance(",
    "La semaine dernière, nous",
    "## Installation\n\n",
    "lol i think",
    "Section 4. The parties agree",
    "SELECT customer_id,",
    "Ingredients:\n- 2 cups",
    "El gobierno anunció",
    "The patient, a 54-year-old",
    "public final class",
    "Dear team,\n\nFollowing up on",
    "Вчера вечером мы",
    "| Year | Revenue |",
    "It was late in the autumn of 1862 when",
)


def split_text(
    source: SourceModel, data: Any, evaluation: Any, seed: int, progress: Progress, *, calibrates: bool
) -> Splits:
    """The verdict is on held-out text of the user's, as far as there is enough."""
    language = source.language
    assert language is not None
    reader, rng = _window_reader(language), np.random.default_rng(seed)
    fitting = _CALIBRATING + _GUARDING if calibrates else 0
    most_own = max(fitting - _FEWEST_GENERATED, 0) + _VERIFYING * (evaluation is None)
    own, remarks = _read(reader, data, most_own) if most_own else ([], Remarks())
    own = [own[at] for at in rng.permutation(len(own))]
    if evaluation is None:
        count = min(len(own) // _HELD_OUT_SHARE, _VERIFYING) if calibrates else len(own)
        verifying, own = own[:count], own[count:]
        lacking = max((_FEWEST_VERIFYING if verifying else _VERIFYING) - count, 0)
    else:
        (verifying, more), lacking = _read(reader, evaluation, _MOST_OF_EVAL), 0
        remarks = remarks.merge(more)
    wanted = min(fitting - len(own), 2 * _FEWEST_GENERATED) + lacking
    with progress.stage("Generating text of other kinds"):
        generated = _generated(language, reader, wanted, seed) if wanted else []
    generated = [generated[at] for at in rng.permutation(len(generated))]
    verifying, mixed = verifying + generated[:lacking], own + generated[lacking:]
    mixed = [mixed[at] for at in rng.permutation(len(mixed))]
    notes = language.vocabulary.notes + (
        f"{lacking} of the {len(verifying)} windows for the verdict are text that the model generated, on which it can "
        "lose less than on yours. For a verdict on your own text, give it with --eval.",
    ) * bool(lacking)

    def samples(windows: Sequence[Window]) -> Samples:
        column = Column(len(windows), lambda row: windows[row].tokens, lambda row: windows[row].name, finite=True)
        found = Samples(model_inputs(source.model), {TOKENS: column}, None, Preprocessing(), {})
        found.remarks = remarks.merge(Remarks(notes=notes))
        return found

    if not calibrates:
        return Splits(None, samples(verifying), True)
    fitted, everything = {one.tokens.tobytes() for one in mixed}, samples(mixed)
    guard = everything.few(_GUARDING)
    splits = Splits(everything.without(guard.rows), samples(verifying), True, guard=guard, guard_held_out=True)
    return replace(splits, shared=sum(one.tokens.tobytes() in fitted for one in verifying), affordable=_GUARDING)


def _window_reader(language: LanguageModel) -> WindowReader:
    vocabulary = language.vocabulary
    tokenizer = require("tokenizers", "gguf", "Reading text").Tokenizer.from_str(vocabulary.description)
    return WindowReader(
        lambda texts: [one.ids for one in encode(tokenizer, texts)],
        min(WINDOW, language.context_length),
        vocabulary.opening,
        vocabulary.chat_template,
        vocabulary.special_tokens,
    )


def _read(reader: WindowReader, source: Any, most: int) -> tuple[list[Window], Remarks]:
    if source is None:
        return [], Remarks()
    if not (paths := paths_in(source)):
        raise InputError("A GGUF model's samples are text. Give the path of a text or chat file, or of a folder.")
    found = [find_files([path], texts=True, any_kind=True) for path in paths]
    passed_over = {file: reason for one in found for file, reason in one.passed_over.items()}
    return reader.read([file for one in found for file in one.files], most), Remarks(passed_over)


def _generated(language: LanguageModel, reader: WindowReader, count: int, seed: int) -> list[Window]:
    prompts = [[*reader.opening, *tokens] or [0] for tokens in reader.tokenize([one.rstrip(" ") for one in _OPENINGS])]
    prompts = [*islice(cycle(prompts), count * _GENERATED_PARTS)]
    texts = np.stack([*sample_texts(language.with_cache(), prompts, reader.length // _GENERATED_PARTS, seed)])
    return [Window(f"generated window {at}", tokens) for at, tokens in enumerate(texts.reshape(count, -1), start=1)]

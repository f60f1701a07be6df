"""Read the task, the token limit and the generation settings from a folder's configuration files."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._support.errors import as_input_error
from bittrue._support.hugging_face import offline_transformers


@dataclass(frozen=True)
class GenerationSettings:
    start: tuple[int, ...] = ()  # the tokens that the decoder of an encoder is started with
    languages: tuple[int, ...] = ()  # Whisper picks one of these after the first token
    after_language: tuple[int, ...] = ()
    ends: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()
    positions: int | None = None  # of the decoder
    suppressed_first: tuple[int, ...] = ()
    banned: tuple[tuple[int, ...], ...] = ()  # sequences that are never completed
    unrepeated: int = 0  # the length of the n-grams that appear only once
    repetition_penalty: float = 1.0
    least_length: int = 0  # with the start
    least_new: int = 0


def most_tokens(folder: ModelFolder) -> int | None:
    config = folder.settings("config.json")
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    limits = [
        config.get("max_position_embeddings"),
        config.get("n_positions"),
        folder.settings("tokenizer_config.json").get("model_max_length"),
        folder.settings("sentence_bert_config.json").get("max_seq_length"),
        folder.settings("genai_config.json").get("model", {}).get("context_length"),
    ]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def generation_settings(folder: ModelFolder) -> GenerationSettings:
    config = folder.settings("config.json")
    remedy = "Correct it, or record your own pipeline's inputs with bittrue.capture()"
    with as_input_error(f"Cannot understand generation_config.json in {folder.name}", remedy):
        stated = folder.settings("generation_config.json")
        config = {**_without_nulls(config.get("decoder") or {}), **_without_nulls(config), **_without_nulls(stated)}

        def tokens(*keys: str) -> tuple[int, ...]:
            return tuple(int(token) for key in keys if config.get(key) is not None for token in np.ravel(config[key]))

        start = (tokens("decoder_start_token_id") or tokens("bos_token_id")) + tokens("forced_bos_token_id")
        prompt = list(dict.fromkeys([*_forced_tokens(config), *tokens("no_timestamps_token_id")]))
        detects = prompt[:1] == [None]
        known = tuple(int(token) for token in prompt if token is not None)
        return GenerationSettings(
            start if detects else start + known,
            tuple(map(int, config["lang_to_id"].values())) if detects else (),
            known if detects else (),
            frozenset(tokens("eos_token_id")),
            tokens("suppress_tokens"),
            int(config.get("max_target_positions", 0)) or most_tokens(folder),
            tokens("begin_suppress_tokens"),
            tuple(tuple(map(int, words)) for words in config.get("bad_words_ids", ()) if words),
            int(config.get("no_repeat_ngram_size", 0)),
            float(config.get("repetition_penalty", 1)),
            int(config.get("min_length", 0)),
            int(config.get("min_new_tokens", 0)),
        )


def _forced_tokens(config: dict[str, Any]) -> list[int | None]:
    """Whisper's language and task, which follow the first token. None stands for a language that the model picks."""
    forced = [token for _, token in sorted(config.get("forced_decoder_ids", ()))]
    if not (languages := config.get("lang_to_id")):
        return [token for token in forced if token is not None]
    if forced and "language" not in config and "task" not in config:
        return forced
    language = config.get("language")
    if language is not None:
        with offline_transformers("Whisper's language") as library:
            code = library.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        language = languages[code if code in languages else f"<|{code}|>"]
    return [language, config["task_to_id"][config.get("task", "transcribe")]]


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}

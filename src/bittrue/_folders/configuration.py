"""What a folder's configuration says about its samples and its generation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue._folders.folder import ModelFolder
from bittrue._support.errors import InputError, one_line

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")
_PROCESSOR = "preprocessor_config.json"
_UNCROPPED_SIDE = 384  # from which ConvNeXt's processor, which ResNet shares, resizes without cropping


@dataclass(frozen=True)
class GenerationSettings:
    start: tuple[int, ...] = ()  # the tokens that the decoder of an encoder is started with
    languages: tuple[int, ...] = ()  # Whisper picks one of these after the first token
    after_language: tuple[int, ...] = ()
    ends: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()
    positions: int | None = None  # of the decoder


@dataclass(frozen=True)
class SoundSettings:
    rate: int
    normalized: bool  # to a mean of 0 and a variance of 1, for each clip
    mel: tuple[int, int, int, int] | None  # Whisper's samples, window, hop and bands


def has_tokenizer(folder: ModelFolder) -> bool:
    return any(name in folder.companions for name in _TOKENIZER_FILES)


def task(folder: ModelFolder) -> str | None:
    """Of the output `logits`, where the architecture tells what the graph alone may not."""
    config = folder.settings("config.json")
    architecture = str(config.get("architectures"))
    if "ForCTC" in architecture:
        return "transcription"
    classifies = "ForSequenceClassification" in architecture or "ForImageClassification" in architecture
    has_classes = len(config.get("id2label") or ()) != 1 and config.get("problem_type") in (
        None,
        "single_label_classification",
    )
    return "classification" if classifies and has_classes else None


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


def image_options(folder: ModelFolder) -> dict[str, Any]:
    """The preprocessing options that do what the folder's image processor does."""
    config, options = folder.settings(_PROCESSOR), dict[str, Any]()
    if not config:
        return options
    with _blaming(folder, _PROCESSOR):
        if config.get("do_resize", True) and config.get("size"):
            options["size"] = _sides(config["size"])
        if config.get("do_center_crop", True) and config.get("crop_size"):
            options["crop"] = _sides(config["crop_size"])
        if config.get("crop_pct") and isinstance(side := options.get("size"), int) and side < _UNCROPPED_SIDE:
            options |= {"size": int(side / config["crop_pct"]), "crop": side}
        if config.get("do_rescale", True):
            options["divisor"] = round(1 / config.get("rescale_factor", 1 / 255), 6)
        if config.get("do_normalize", True) and "image_mean" in config:
            options |= {"mean": config["image_mean"], "std": config["image_std"]}
        if config.get("do_flip_channel_order"):
            options["channels"] = "bgr"
    return options


def sound_settings(folder: ModelFolder) -> SoundSettings | None:
    """None unless the feature extractor is one of the two that are implemented here."""
    config = folder.settings(_PROCESSOR)
    with _blaming(folder, _PROCESSOR):
        rate = int(config.get("sampling_rate", 16000))
        if config.get("feature_extractor_type") == "WhisperFeatureExtractor":
            samples = rate * int(config.get("chunk_length", 30))
            window, hop = int(config.get("n_fft", 400)), int(config.get("hop_length", 160))
            return SoundSettings(rate, False, (samples, window, hop, int(config.get("feature_size", 80))))
        if config.get("feature_extractor_type") == "Wav2Vec2FeatureExtractor":
            return SoundSettings(rate, bool(config.get("do_normalize", True)), None)
    return None


def generation_settings(folder: ModelFolder) -> GenerationSettings:
    config = folder.settings("config.json")
    with _blaming(folder, "generation_config.json"):
        stated = folder.settings("generation_config.json")
        config = {**config.get("decoder", {}), **_without_nulls(config), **_without_nulls(stated)}

        def tokens(*keys: str) -> tuple[int, ...]:
            return tuple(int(token) for key in keys if config.get(key) is not None for token in np.ravel(config[key]))

        start = (tokens("decoder_start_token_id") or tokens("bos_token_id")) + tokens("forced_bos_token_id")
        languages = tuple(map(int, config.get("lang_to_id", {}).values()))
        task = (int(config["task_to_id"]["transcribe"]),) if languages else ()
        return GenerationSettings(
            start,
            languages,
            task + tokens("no_timestamps_token_id"),
            frozenset(tokens("eos_token_id")),
            tokens("suppress_tokens"),
            int(config.get("max_target_positions", 0)) or most_tokens(folder),
        )


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _sides(size: Any) -> int | tuple[int, ...]:
    if isinstance(size, dict):
        return (
            (size["height"], size["width"])
            if "height" in size
            else int(size.get("shortest_edge") or size["longest_edge"])
        )
    return tuple(size) if isinstance(size, list) else int(size)


@contextmanager
def _blaming(folder: ModelFolder, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot understand {name} in {folder.name} ({one_line(error)}). "
            "Correct it, or record your own pipeline's inputs with bittrue.capture()."
        ) from error

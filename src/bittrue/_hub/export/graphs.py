"""The graphs of a transformers model: their calls, their names, and inputs of several sizes for each."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.streams.decoder_feeds import ENCODED, ENCODER_MASK
from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._hub.samples.processors import feature_extractor, image_processor

Feeds = dict[str, torch.Tensor]

# The batch, the tokens and the cached tokens: to trace with, and then to check with. No two axes may look alike.
_SIZES = ((2, 7, 5), (1, 1, 11), (3, 13, 0))
_PICTURES, _SECONDS = ((96, 128), (160, 112), (120, 120)), (1.0, 1.7)
_HEAD_OUTPUTS = ("logits", "pred", "embeds", "reconstruction")


@dataclass(frozen=True)
class Graph:
    call: Callable[[Feeds], Feeds]
    feeds: Sequence[Feeds]  # the first is traced

    @cached_property
    def wanted(self) -> list[Feeds]:
        return [*map(self.call, self.feeds)]


def model_graphs(model: Any, folder: ModelFolder) -> dict[str, list[Graph]]:
    """By file name. A merged decoder has two: without a cache, and with one."""
    if model.can_generate() and model.config.is_encoder_decoder:
        encoder = _encoder(model.get_encoder(), folder, model.main_input_name)
        return {"encoder_model.onnx": [encoder], "decoder_model_merged.onnx": _seq2seq_decoders(model, encoder)}
    is_decoder = model.can_generate() and _cache_keyword(model) in _parameters(model)
    return {"model.onnx": [_decoder(model) if is_decoder else _encoder(model, folder, model.main_input_name)]}


def _encoder(model: Any, folder: ModelFolder, main_input: str) -> Graph:
    def call(feeds: Feeds) -> Feeds:
        found = {name: one for name, one in model(**feeds).items() if isinstance(one, torch.Tensor)}
        heads = {name: one for name, one in found.items() if any(word in name for word in _HEAD_OUTPUTS)}
        return heads or {"last_hidden_state": found["last_hidden_state"]}

    def feeds(at: int) -> Feeds:
        found = _text(model, _SIZES[at][0], _SIZES[at][1] + 2) if main_input == "input_ids" else {}
        if main_input != "input_ids" or "pixel_values" in _parameters(model):
            media = _media(folder, at, is_sound=main_input in ("input_values", "input_features"))
            found |= {name: one for name, one in media.items() if name in _parameters(model)}
        return found

    return Graph(call, [*map(feeds, range(len(_SIZES) if main_input == "input_ids" else len(_SECONDS)))])


def _decoder(model: Any) -> Graph:
    def call(feeds: Feeds) -> Feeds:
        plain = {name: one for name, one in feeds.items() if not name.startswith("past")}
        cache = _cache(feeds, "")
        return {
            "logits": model(**plain, **{_cache_keyword(model): cache}, use_cache=True).logits,
            **_presents(cache, ""),
        }

    def feeds(batch: int, count: int, cached: int) -> Feeds:
        tokens = _tokens(model, batch, cached + count)
        mask = _mask(batch, cached + count, padded=slice(1))
        found = {"input_ids": tokens[:, cached:], "attention_mask": mask}
        if "position_ids" in _parameters(model):
            found["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, cached:]
        presents = call({"input_ids": tokens, "attention_mask": mask})
        return found | {name: one[:, :, :cached] for name, one in _as_past(presents).items()}

    return Graph(call, [feeds(*sizes) for sizes in _SIZES])


def _seq2seq_decoders(model: Any, encoder: Graph) -> list[Graph]:
    def call(feeds: Feeds) -> Feeds:
        library: Any = transformers
        own, cross = _cache(feeds, ".decoder"), _cache(feeds, ".encoder")
        found = model(
            decoder_input_ids=feeds["input_ids"],
            encoder_outputs=library.modeling_outputs.BaseModelOutput(last_hidden_state=feeds[ENCODED]),
            use_cache=True,
            **{_cache_keyword(model): library.EncoderDecoderCache(own, cross)},
            **({"attention_mask": feeds[ENCODER_MASK]} if ENCODER_MASK in feeds else {}),
        )
        has_past = any(name.startswith("past") for name in feeds)
        presents = _presents(own, ".decoder") | ({} if has_past else _presents(cross, ".encoder"))
        return {"logits": found.logits} | dict(sorted(presents.items(), key=lambda item: int(item[0].split(".")[1])))

    feeds = []
    for given, found, (batch, count, _) in zip(encoder.feeds, encoder.wanted, _SIZES, strict=False):
        mask = {ENCODER_MASK: given["attention_mask"]} if "input_ids" in given else {}
        feeds.append({"input_ids": _tokens(model, batch, count), ENCODED: found["last_hidden_state"], **mask})
    first = Graph(call, feeds)
    pairs = zip(feeds, first.wanted, strict=True)
    later = [given | {"input_ids": given["input_ids"][:, :3]} | _as_past(found) for given, found in pairs]
    return [first, Graph(call, later)]


def _cache_keyword(model: Any) -> str:
    """transformers 5 is renaming it."""
    return "cache" if "cache" in _parameters(model) else "past_key_values"


def _parameters(model: Any) -> Mapping[str, object]:
    return inspect.signature(model.forward).parameters


def _tokens(model: Any, batch: int, count: int) -> torch.Tensor:
    """Without the first few, which are special ones."""
    words = min(model.config.get_text_config(decoder=True).vocab_size, 1000)
    return torch.from_numpy(np.random.default_rng(count).integers(min(5, words - 1), words, (batch, count)))


def _mask(batch: int, count: int, padded: slice) -> torch.Tensor:
    """With padding, so that the trace takes no shortcut for a full mask."""
    mask = torch.ones(batch, count, dtype=torch.int64)
    mask[1:2, padded] = 0
    return mask


def _text(model: Any, batch: int, count: int) -> Feeds:
    feeds = {"input_ids": _tokens(model, batch, count), "attention_mask": _mask(batch, count, padded=slice(-2, None))}
    if "token_type_ids" in _parameters(model) and getattr(model.config, "type_vocab_size", 0) > 1:
        feeds["token_type_ids"] = (torch.arange(count) > count // 2).long().repeat(batch, 1)
    return feeds


def _media(folder: ModelFolder, at: int, *, is_sound: bool) -> Feeds:
    """Noise, as the folder's processor prepares it. That shows which sizes vary."""
    rng, options = np.random.default_rng(at), Preprocessing()
    if is_sound:
        processor = feature_extractor(folder, options, with_mask=False)
        decoded = rng.normal(0, 0.1, round(_SECONDS[at] * processor.instance.sampling_rate)).astype(np.float32)
    elif (found := image_processor(folder, options)) is not None:
        processor, decoded = found, rng.integers(0, 256, (*_PICTURES[at], 3), np.uint8)
    else:
        raise ValueError("the folder has no preprocessor_config.json, which would give the size of its pictures")
    arrays = processor(decoded, "a test input")
    return {name: torch.from_numpy(np.stack([one] * _SIZES[at][0])) for name, one in arrays.items()}


def _cache(feeds: Feeds, part: str) -> Any:
    cache, layer = transformers.DynamicCache(), 0
    while (prefix := f"past_key_values.{layer}{part}") + ".key" in feeds:
        cache.update(feeds[f"{prefix}.key"], feeds[f"{prefix}.value"], layer)
        layer += 1
    return cache


def _presents(cache: Any, part: str) -> Feeds:
    def entries() -> Iterator[tuple[str, torch.Tensor]]:
        for at, layer in enumerate(cache.layers):
            yield from ((f"present.{at}{part}.key", layer.keys), (f"present.{at}{part}.value", layer.values))

    return dict(entries())


def _as_past(outputs: Feeds) -> Feeds:
    return {name.replace("present", "past_key_values"): one for name, one in outputs.items() if name != "logits"}

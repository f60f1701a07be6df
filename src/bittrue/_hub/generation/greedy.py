"""Greedy generation with a folder's encoder and decoders. Its calls are the decoders' calibration samples."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bittrue._data.samples.inputs import ModelInput
from bittrue._data.streams.decoder_feeds import (
    CACHE_SWITCH,
    ENCODED,
    ENCODER_MASK,
    filled_caches,
    token_feeds,
    token_input,
)
from bittrue._data.streams.state import empty_cache
from bittrue._execution.running import open_user_model
from bittrue._hub.folder.configuration import GenerationSettings
from bittrue._support.arrays import Array, Tensors
from bittrue._tasks.common.maps import softmax

Interfaces = Mapping[str, Sequence[ModelInput]]  # the inputs of each model of a folder

_MOST_NEW_TOKENS = 64  # bounds the time of a generation, and reaches the last of the recorded steps
_NEW_TOKENS_AFTER_TEXT = 5  # a text is its own calibration, and needs only some calls with a cache
_KEPT_TOKENS = 8  # of each step; all others count as impossible
_RECORDED_STEPS = (1, 4, 16, 48)  # few of each sample, with short caches and long ones


@dataclass(frozen=True)
class Roles:
    encoder: str | None
    decoders: tuple[str, ...]  # the first can start without a cache

    @property
    def fed_by_samples(self) -> str:
        return self.encoder or self.decoders[0]


@dataclass
class Generation:
    tokens: list[int]
    prompt: int  # how many of them were not chosen by the model
    context: Tensors  # from the encoder
    caches: dict[int, Tensors] = field(default_factory=dict)  # by the position of the token that is fed with them
    likeliest: list[dict[int, float]] = field(default_factory=list)  # at each step, probabilities by token
    seconds: float = 0.0  # of its thread, with the encoder
    end: int = -1  # the token that ended it


def find_roles(interfaces: Interfaces) -> Roles | None:
    """Which model is the encoder and which are decoders. None if samples can feed every model directly."""

    def takes(model: str, name: str) -> bool:
        return any(one.name == name for one in interfaces[model])

    decoders = [name for name in interfaces if "decoder" in Path(name).stem and token_input(interfaces[name])]
    decoders = decoders or [name for name in interfaces if takes(name, CACHE_SWITCH) and token_input(interfaces[name])]
    decoders.sort(key=lambda name: (not takes(name, CACHE_SWITCH), _has_cache(interfaces[name])))
    if not decoders:
        return None
    encoder = next((name for name in interfaces if "encoder" in Path(name).stem and name not in decoders), None)
    if takes(decoders[0], ENCODED):
        return Roles(encoder, tuple(decoders)) if encoder else None
    return Roles(None, tuple(decoders)) if len(decoders) > 1 or takes(decoders[0], CACHE_SWITCH) else None


class Generator:
    def __init__(
        self, roles: Roles, files: Mapping[str, Path], interfaces: Interfaces, settings: GenerationSettings
    ) -> None:
        self._roles, self._interfaces, self._settings = roles, interfaces, settings
        self._first = roles.decoders[0]
        self._cached = next((name for name in roles.decoders if _has_cache(interfaces[name])), None)
        needed = {roles.encoder, self._first, self._cached}
        self._runners = {name: open_user_model(files[name], name) for name in files if name in needed}

    def generate(self, feeds: Mapping[str, Array]) -> Generation:
        """`feeds` are one sample for the encoder or, without one, for the decoder."""
        started = time.thread_time()
        return replace(self._generated(feeds), seconds=time.thread_time() - started)

    def _generated(self, feeds: Mapping[str, Array]) -> Generation:
        settings = self._settings
        if self._roles.encoder is None:
            tokens = token_input(self._interfaces[self._first])
            assert tokens is not None
            text = feeds[tokens.name][0][: settings.positions and settings.positions - _NEW_TOKENS_AFTER_TEXT]
            return self._continued(Generation(text.tolist(), len(text), {}), _NEW_TOKENS_AFTER_TEXT)
        encoded = next(iter(self._runners[self._roles.encoder].run(feeds).values()))
        mask = feeds.get("attention_mask", np.ones(encoded.shape[:2], np.int64))
        run = Generation(list(settings.start or (0,)), 0, {ENCODED: encoded, ENCODER_MASK: mask})
        if settings.languages:
            scores = self._call(self._first, run, 0, {})[0]
            run.tokens.append(settings.languages[int(scores[list(settings.languages)].argmax())])
        run.tokens += settings.after_language
        run.prompt = len(run.tokens)
        return self._continued(run, _MOST_NEW_TOKENS)

    def calls(self, run: Generation, decoder: str) -> list[Tensors]:
        """The decoder's feeds from a generation: one call with all tokens if it can, and some with a cache."""
        inputs = self._interfaces[decoder]
        whole = decoder == self._first or not _has_cache(inputs)
        calls = [self._feeds(inputs, run, 0, len(run.tokens), {})] if whole else []
        steps = run.caches.items() if _has_cache(inputs) else ()
        return calls + [self._feeds(inputs, run, at, at + 1, caches) for at, caches in steps]

    def _continued(self, run: Generation, count: int) -> Generation:
        settings, caches = self._settings, Tensors()
        for step in range(min(count, (settings.positions or 1 << 30) - run.prompt)):
            uses_cache = step > 0 and self._cached is not None
            earlier = (len(run.tokens) - 1) * uses_cache
            if uses_cache and step in _RECORDED_STEPS:
                run.caches[earlier] = caches
            scores, outputs = self._call(self._cached if self._cached and step else self._first, run, earlier, caches)
            caches = caches | filled_caches(self._interfaces[self._cached or self._first], outputs)
            run.likeliest.append(_likeliest(scores))
            if (token := next_token(scores, run, settings)) in settings.ends:
                run.end = token
                break
            run.tokens.append(token)
        return run

    def _call(self, decoder: str, run: Generation, earlier: int, caches: Tensors) -> tuple[Array, Tensors]:
        """The scores of the next token, and all outputs."""
        outputs = self._runners[decoder].run(
            self._feeds(self._interfaces[decoder], run, earlier, len(run.tokens), caches)
        )
        return outputs.get("logits", next(iter(outputs.values())))[0, -1].astype(np.float32), outputs

    def _feeds(self, inputs: Sequence[ModelInput], run: Generation, start: int, end: int, caches: Tensors) -> Tensors:
        feeds = token_feeds(inputs, np.array([run.tokens[start:end]]), start)
        given = run.context | (caches if start else {})
        for one in inputs:
            if one.name in given:
                feeds[one.name] = given[one.name].astype(one.dtype, copy=False)
            elif one.is_cache:
                feeds[one.name] = empty_cache(one).read(0)
        return feeds


def next_token(scores: Array, run: Generation, settings: GenerationSettings) -> int:
    """The highest-scoring token that the settings allow, as in transformers' greedy search."""
    tokens, step, scores = run.tokens, len(run.tokens) - run.prompt, scores.copy()
    seen = [token for token in tokens if token < len(scores)]
    scores[seen] *= settings.repetition_penalty ** -np.sign(scores[seen])
    size = settings.unrepeated
    repeats = [tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)] if size else []
    barred = [*settings.suppressed, *(() if step else settings.suppressed_first)]
    for *before, last in (*settings.banned, *repeats):
        barred += [last] if tokens[len(tokens) - len(before) :] == before else []
    # An end at once would leave no call with a cache.
    if step < max(1, settings.least_new) or len(tokens) < settings.least_length:
        barred += settings.ends
    scores[[token for token in barred if 0 <= token < len(scores)]] = -np.inf
    return int(scores.argmax())


def _likeliest(scores: Array) -> dict[int, float]:
    tokens = np.argpartition(-scores, min(_KEPT_TOKENS, len(scores) - 1))[:_KEPT_TOKENS]
    return dict(zip(tokens.tolist(), softmax(scores)[tokens].tolist(), strict=True))


def _has_cache(inputs: Sequence[ModelInput]) -> bool:
    return any(one.is_cache for one in inputs)

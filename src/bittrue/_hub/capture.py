"""Record what the user's own code feeds to ONNX Runtime."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.sources.calls import RecordedCalls
from bittrue._execution.session import OWN_LOG_ID, runtime
from bittrue._support.errors import InputError, listing
from bittrue._support.files.checksums import sha256_of
from bittrue._support.files.output import StrPath
from bittrue._support.process.shared_change import SharedChange

_METHODS = ("run", "run_async", "run_with_ort_values")  # whose second argument has the inputs by name


class Capture:
    """The calls of each model. `capture[path]` is data for that file, and the whole is data for a folder."""

    __module__ = "bittrue"

    def __init__(self) -> None:
        self._calls: dict[Path | str, RecordedCalls] = {}  # by file, or by the digest of a model in memory
        self._keys: dict[Any, Path | str] = {}  # by what a session was made from
        self._lock = threading.Lock()

    def __getitem__(self, path: StrPath) -> RecordedCalls:
        if (calls := self._find(Path(path))) is None:
            raise InputError(f"No call of {path} was captured. {self._advice()}")
        return calls

    def __contains__(self, path: StrPath) -> bool:
        return self._find(Path(path)) is not None

    def __iter__(self) -> Iterator[Path]:
        """The files that were run."""
        return (key for key in list(self._calls) if isinstance(key, Path))

    def __repr__(self) -> str:
        return f"<bittrue.Capture of {', '.join(map(repr, self._calls.values())) or 'no calls'}>"

    def _advice(self) -> str:
        ran = f"These ran: {listing([*map(str, self)], 6)}. " if any(self) else ""
        return f"{ran}Run it inside the with block, in this process, by InferenceSession.run and without I/O binding."

    def _find(self, path: Path) -> RecordedCalls | None:
        """The calls of this file, or of a copy of it, since loaders move models to caches or read them into memory."""
        if not path.is_file() or (path := path.resolve()) in self._calls:
            return self._calls.get(path.resolve())
        digest, size = sha256_of(path), path.stat().st_size
        copies = (key for key in self if key.is_file() and key.stat().st_size == size and sha256_of(key) == digest)
        return self._calls.get(next(copies, digest))

    def _record(self, session: Any, feeds: Mapping[str, Any]) -> None:
        path = session._model_path
        source = (Path.cwd(), os.fspath(path)) if path else session._model_bytes
        with self._lock:
            if source not in self._keys:
                self._keys[source] = (
                    Path(*source).resolve() if path else hashlib.sha256(session._model_bytes).hexdigest()
                )
            if (key := self._keys[source]) not in self._calls:
                self._calls[key] = RecordedCalls(Path(path).name if path else "a model in memory")
        arrays = {name: one.numpy() if isinstance(one, runtime().OrtValue) else one for name, one in feeds.items()}
        tensors = [
            one.name for one in session.get_inputs() if one.type.startswith("tensor") and "string" not in one.type
        ]
        self._calls[key].add({name: np.asarray(arrays[name]) for name in tensors if name in arrays})


@contextmanager
def capture() -> Iterator[Capture]:
    """Record the inputs of every ONNX Runtime session that runs inside the block, on any thread.

    Of each model, up to 256 calls are drawn evenly from all, and kept in a temporary file. Blocks may overlap.

        with bittrue.capture() as calls:
            my_pipeline(some_inputs)
        bittrue.quantize("encoder.onnx", calls["encoder.onnx"])
    """
    calls = Capture()
    with _RECORDING:
        _OPEN.append(calls)
        try:
            yield calls
        finally:
            _OPEN.remove(calls)


@contextmanager
def _patched_sessions() -> Iterator[None]:
    sessions = runtime().InferenceSession

    def recording(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(session: Any, *arguments: Any, **keywords: Any) -> Any:
            result = method(session, *arguments, **keywords)  # a call that fails is no sample
            if session.get_session_options().logid != OWN_LOG_ID:
                named = keywords.get("input_feed", keywords.get("input_dict_ort_values"))
                for calls in list(_OPEN):
                    calls._record(session, arguments[1] if named is None else named)
            return result

        return run

    with ExitStack() as stack:
        for name in _METHODS:
            if name in vars(sessions):
                stack.callback(setattr, sessions, name, vars(sessions)[name])
            else:  # inherited
                stack.callback(delattr, sessions, name)
            setattr(sessions, name, recording(getattr(sessions, name)))
        yield


_OPEN: list[Capture] = []
_RECORDING = SharedChange(_patched_sessions)

"""Run a file on the HTP: Qualcomm's simulator on x86 Linux, from the package onnxruntime-qnn."""

import ctypes
import functools
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from bittrue._execution.session import RuntimeRefusalError, runtime
from bittrue._support.arrays import Array
from bittrue._support.errors import one_line
from bittrue._support.extras import has_module

_Value = TypeVar("_Value")


def is_installed() -> bool:
    return sys.platform == "linux" and has_module("onnxruntime_qnn")


def simulator_name() -> str:
    return f"the HTP simulator of onnxruntime-qnn {import_module('onnxruntime_qnn').__version__}"


class HtpSession:
    """A session without CPU fallback. If that fails to load, fallback is allowed and `cpu_operators` says why."""

    def __init__(self, path: Path) -> None:
        try:
            self._session = _on_its_thread(lambda: _load(path, cpu_fallback=False))
        except RuntimeRefusalError:
            self._session = _on_its_thread(lambda: _load(path, cpu_fallback=True))
        parts = self._session.get_provider_graph_assignment_info()
        left = Counter(node.op_type for part in parts if part.ep_name.startswith("CPU") for node in part.get_nodes())
        computing = {name: count for name, count in left.most_common() if not name.endswith("uantizeLinear")}
        self.cpu_operators = computing or dict(left)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        given = {port.name: feeds[port.name] for port in self._session.get_inputs()}
        results = _on_its_thread(lambda: self._session.run(None, given))
        return dict(zip((port.name for port in self._session.get_outputs()), results, strict=True))


@functools.cache
def _thread() -> ThreadPoolExecutor:
    """The one thread for all calls, since the simulator keeps the processor's state in thread-local storage."""
    return ThreadPoolExecutor(1)


def _on_its_thread(work: Callable[[], _Value]) -> _Value:
    try:
        return _thread().submit(work).result()
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise RuntimeRefusalError(one_line(error)) from error


def _load(path: Path, *, cpu_fallback: bool) -> Any:
    ort, plugin = runtime(), import_module("onnxruntime_qnn")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not cpu_fallback)))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with _without_output():
        if not any(device.ep_name == plugin.get_ep_name() for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
        settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        options.add_provider_for_devices(devices, settings)
        return ort.InferenceSession(str(path), options, enable_fallback=0)


@contextmanager
def _without_output() -> Iterator[None]:
    """Silence standard output, where the simulator's notes would corrupt --json."""
    saved = os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)

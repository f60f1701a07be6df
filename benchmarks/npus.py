"""The tables for NPUs: Qualcomm's HTP on its simulator, and Ethos-U by Vela's estimates."""

import csv
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers import qnn
from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_input_shape_fixed

import bittrue
from benchmarks import scoring
from benchmarks.devices import TINY, tiny_samples
from benchmarks.interpreters import Micro
from benchmarks.pages import Row
from benchmarks.peers import at_opset_13
from benchmarks.preparation import prepare
from benchmarks.subjects import CORPUS, Subject

HTP_MODELS = ["mobilenet-v1", "mobilenet-v2", "resnet18", "yolox"]
ACCELERATOR = "ethos-u55-128"
_SIMULATED_SAMPLES = 6  # the simulator takes up to seconds for each


@cache
def _htp() -> tuple[list, dict[str, str]]:
    import onnxruntime_qnn as plugin

    if not any(device.ep_name == plugin.get_ep_name() for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    return devices, {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}


def on_htp(path: Path, feeds: list[dict[str, np.ndarray]]) -> np.ndarray:
    """The first output of each sample. It fails if any operator would run on the CPU."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(*_htp())
    session = onnxruntime.InferenceSession(path, options, enable_fallback=0)
    return np.stack([session.run(None, feed)[0].ravel() for feed in feeds])


def _qnn_configuration(subject: Subject, output: Path) -> None:
    """ONNX Runtime's own preprocessing and configuration, with a scale for each channel."""
    model, feeds = at_opset_13(subject), subject.feeds(subject.calibration)
    for name, array in next(subject.feeds(subject.calibration)).items():
        make_input_shape_fixed(model.graph, name, array.shape)
    fix_output_shapes(model)
    onnx.save(model, source := output.with_suffix(".float.onnx"))
    qnn.qnn_preprocess_model(source, source)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize(source, output, qnn.get_qnn_qdq_config(source, Reader(), per_channel=True, **kinds))


def beside_qnn_configuration(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    subject = prepare(name)
    count = sum(1 for _ in subject.feeds(subject.evaluation))
    feeds = list(islice(subject.feeds(subject.evaluation), 0, None, max(count // _SIMULATED_SAMPLES, 1)))
    feeds, session = feeds[:_SIMULATED_SAMPLES], scoring.open_session(subject.model)
    wanted = np.stack([session.run(None, feed)[0].ravel() for feed in feeds])

    def score(path: Path) -> str:
        try:
            return f"{scoring.sqnr_db(wanted, on_htp(path, feeds)):.1f}"
        except Exception as error:  # a file may not run wholly on the HTP, and that is its result
            print(f"{path.name}: {error}", file=sys.stderr)
            return "not on the HTP"

    ours, theirs = folder / "bittrue.onnx", folder / "ort.onnx"
    # One sample for Bittrue's own verification, which would otherwise simulate many more.
    one = feeds[0] if subject.calibration.is_file() else next(subject.calibration.glob("*.jpg"))
    bittrue.quantize(subject.model, subject.calibration, eval=one, target="qnn", **subject.preprocessing).export(ours)
    _qnn_configuration(subject, theirs)
    yield {"Model": subject.title, "Bittrue, dB": score(ours), "ONNX Runtime's QNN configuration, dB": score(theirs)}


def _vela_estimates(path: Path, folder: Path) -> Row:
    command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config", ACCELERATOR, "--output-dir", folder]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    with next(folder.glob(f"{path.stem}_summary_*.csv")).open() as stream:
        (row,) = csv.DictReader(stream)
    return {
        "Cycles": f"{int(row['cycles_total']):,}",
        "SRAM KiB": f"{float(row['sram_memory_used']):.1f}",
        "Flash KiB": f"{float(row['off_chip_flash_memory_used']):.1f}",
        "CPU operators": log.split("CPU operators = ")[1].split()[0],
    }


def beside_mlperf(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    """All files come from the float model that MLPerf Tiny's was made from."""
    title, _, theirs, origin = TINY[name]
    source, (calibration, data, labels) = CORPUS / f"models/{origin}.tflite", tiny_samples(name)
    files = {"MLPerf Tiny's": CORPUS / f"models/{theirs}.tflite"}
    for bits in (8, 7, 6):
        files[f"Bittrue, {bits}-bit weights"] = path = folder / f"int{bits}.tflite"
        bittrue.quantize(source, calibration, target="ethos-u", weights=f"int{bits}").export(path)
    wanted = Micro(source).outputs(data)
    for at, (tool, path) in enumerate(files.items()):
        actual = Micro(path).outputs(data)
        top1, change, margin = scoring.accuracy_change(wanted, actual, labels)
        yield {
            "Model": "" if at else title,
            "File": tool,
            "SQNR dB": f"{scoring.sqnr_db(wanted, actual):.1f}",
            "Top-1 %": f"{top1:.1f} ({change:+.1f} ± {margin:.1f})",
            **_vela_estimates(path, folder / "vela"),
        }

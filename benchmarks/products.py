"""What lies around a network on a microcontroller: the front end, the RAM by rows, and the cost of 4-bit weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import soundfile

import bittrue
from benchmarks import scoring
from benchmarks.devices import TINY, tiny_samples
from benchmarks.interpreters import Compiled, LiteRt
from benchmarks.pages import Row
from benchmarks.subjects import CORPUS, SUBJECTS

BUDGETS = {"resnet8": ["24kB"], "mobilenet-96": ["36kB", "20kB"], "mobilenet-224": ["64kB"]}
_ON_AN_M4 = {"target": "tflite-micro", "cpu": "cortex-m4", "activations": "int8"}
_ST_CYCLES = {"resnet8": 19.8e6, "dscnn": 5.18e6}  # recorded: X-CUBE-AI in MLPerf Tiny 1.2


def from_pcm(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    model, speech = CORPUS / f"models/{TINY[name][1]}.tflite", CORPUS / "data/speech_commands"
    clips = np.load(speech / "wav_mfcc.npz")
    sounds = [soundfile.read(speech / "wav" / path, dtype="int16")[0] for path in clips["path"]]
    pcm = np.stack([np.pad(sound, (0, 16000 - len(sound))) for sound in sounds])
    scored = np.arange(len(pcm)) % 4 > 0
    result = bittrue.quantize(model, (pcm[~scored] / 32768).astype(np.float32), features="mlperf-kws", **_ON_AN_M4)
    result.export(source := folder / "net.c")
    compiled, cost = Compiled(source), result.summary.footprint
    actual = np.stack([compiled.run(one).copy() for one in pcm[scored]])
    top1, change, margin = scoring.accuracy_change(
        LiteRt(model).outputs(clips["x"][scored]), actual, clips["y"][scored]
    )
    front_end = sum(layer.instructions for layer in cost.layers if layer.name == "front end")
    yield {
        "Model": TINY[name][0],
        "Top-1 %": f"{top1:.1f} ({change:+.1f} ± {margin:.1f})",
        "Million instructions": f"{cost.instructions / 1e6:.2f}",
        "Of these in the front end": f"{front_end / 1e6:.2f}",
        "Flash kB": f"{(cost.flash_bytes + cost.code_bytes) / 1e3:.1f}",
        "Arena kB, with the PCM": f"{cost.arena_bytes / 1e3:.1f}",
    }


def cycles(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    title, stem, *_ = TINY[name]
    eight, four = (
        _footprint(CORPUS / f"models/{stem}.tflite", tiny_samples(name)[0], weights=weights)
        for weights in ("int8", "int4")
    )
    yield {
        "Model": title,
        "Million instructions": f"{eight.instructions / 1e6:.3g}",
        "Million cycles, estimated": f"{eight.cycles / 1e6:.3g}",
        "X-CUBE-AI, on a board": f"{_ST_CYCLES[name] / 1e6:.3g}",
        "Instructions with int4": f"{four.instructions / eight.instructions - 1:+.0%}",
    }


def ram_by_rows(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    if name in TINY:
        title, model, samples = TINY[name][0], CORPUS / f"models/{TINY[name][1]}.tflite", tiny_samples(name)[0][:32]
    else:
        size, model = int(name.partition("-")[2]), onnx.load(SUBJECTS["mobilenet-v1"].model)
        for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            axis.dim_value = size
        del model.graph.value_info[:]
        # Memory and instructions do not depend on the pictures.
        samples = np.random.default_rng(0).uniform(-1, 1, (16, 3, size, size)).astype(np.float32)
        title = f"MobileNetV1-0.25 at {size}"
    whole = _footprint(model, samples)
    for budget in BUDGETS[name]:
        cost = _footprint(model, samples, max_ram=budget)
        yield {
            "Model": title,
            "Arena kB": f"{whole.arena_bytes / 1e3:.1f}",
            "--max-ram": budget,
            "Arena kB with it": f"{cost.arena_bytes / 1e3:.1f}",
            "Operations by rows": str(cost.by_rows),
            "Input": "in the arena" if cost.holds_input else "fed by rows",
            "Instructions": f"{cost.instructions / whole.instructions - 1:+.1%}",
        }


def _footprint(model: Any, samples: np.ndarray, **options: Any) -> Any:
    summary = bittrue.quantize(model, samples, effort="fast", **_ON_AN_M4, **options).summary
    assert summary.verified_by == "file", summary.warnings
    return summary.footprint

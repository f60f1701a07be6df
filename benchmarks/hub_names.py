"""From a name on the Hub to a folder, in one command, beside ONNX Runtime's dynamic quantizer on the same export."""

import csv
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import soxr
from PIL import Image

from benchmarks.pages import Row
from benchmarks.processes import measure
from benchmarks.scoring import open_session
from benchmarks.subjects import CACHE, IMAGES
from benchmarks.verdicts import text_data

Feeds = dict[str, np.ndarray]
_GIVEN, _SCORED = 100, 32  # samples
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PEERS = {
    "ORT dynamic": {},
    "ORT dynamic, 7-bit": {
        "op_types_to_quantize": ["MatMul", "Gemm", "Gather"],
        "per_channel": True,
        "reduce_range": True,
    },
}


def _sentences() -> list[str]:
    return text_data.sentences("test.txt")[: _GIVEN + _SCORED]


def _texts(texts: list[str], scratch: Path, name: str) -> tuple[Path, list[Feeds]]:
    (data := scratch / "texts.txt").write_text("\n".join(texts[:_GIVEN]), encoding="utf-8")
    return data, [dict(_processor(name)(text, return_tensors="np")) for text in texts[_GIVEN:][:_SCORED]]


def _pairs(scratch: Path, name: str) -> tuple[Path, list[Feeds]]:
    """Each query with its own passage and those of its three neighbours."""
    found = text_data.sections("test.txt")
    pairs = [(found[at].query, found[at + other].passage) for at in range(0, 160, 4) for other in range(4)]
    with (data := scratch / "pairs.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("query", "passage"), *pairs[:_GIVEN]])
    return data, [dict(_processor(name)([one], return_tensors="np")) for one in pairs[_GIVEN:][:_SCORED]]


def _pictures(scratch: Path, name: str) -> tuple[Path, list[Feeds]]:
    pictures = [Image.open(file).convert("RGB") for file in sorted(IMAGES.glob("eval/*.jpg"))[::30][:_SCORED]]
    return IMAGES / "calib", [dict(_processor(name)(images=one, return_tensors="np")) for one in pictures]


def _speech(scratch: Path, name: str) -> tuple[Path, list[Feeds]]:
    """A Piper voice reads the sentences, over noise."""
    folder, rate = CACHE / "spoken", 16000
    if not (folder / "done").exists():
        import huggingface_hub
        import piper

        files = [huggingface_hub.hf_hub_download("rhasspy/piper-voices", one) for one in (_VOICE, f"{_VOICE}.json")]
        voice = piper.PiperVoice.load(*files)
        for at, text in enumerate(_sentences()):
            wave = np.concatenate([one.audio_float_array for one in voice.synthesize(text)])
            wave = soxr.resample(wave, voice.config.sample_rate, rate) / 2
            (part := folder / ("given" if at < _GIVEN else "scored")).mkdir(parents=True, exist_ok=True)
            soundfile.write(part / f"{at}.wav", wave + np.random.default_rng(at).normal(0, 0.02, len(wave)), rate)
        (folder / "done").touch()
    clips = [soundfile.read(file)[0] for file in sorted(folder.glob("scored/*"))[: _SCORED // 2]]
    return folder / "given", [dict(_processor(name)(one, sampling_rate=rate, return_tensors="np")) for one in clips]


@cache
def _processor(name: str) -> Callable:
    import transformers

    return transformers.AutoProcessor.from_pretrained(name)


MODELS: dict[str, Callable[[Path, str], tuple[Path, list[Feeds]]]] = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": _pairs,
    "intfloat/e5-small-v2": lambda *given: _texts([f"query: {one}" for one in _sentences()], *given),
    "dslim/bert-base-NER": lambda *given: _texts(_sentences(), *given),
    "facebook/dinov2-small": _pictures,
    "distilbert/distilgpt2": lambda *given: _texts(text_data.paragraphs("test.txt", 40), *given),
    "google-t5/t5-small": lambda *given: _texts([f"translate English to German: {s}" for s in _sentences()], *given),
    "openai/whisper-tiny": _speech,
}


class _Pipeline:
    """Runs a folder as its libraries do: one model, or an encoder and then its decoder for each token."""

    def __init__(self, folder: Path) -> None:
        self._sessions = [open_session(path) for path in sorted(folder.glob("onnx/*.onnx"), reverse=True)]

    def run(self, feeds: Feeds, tokens: list[int]) -> np.ndarray:
        """The first output. A decoder is fed `tokens` whatever it answers."""
        count = feeds["input_ids"].shape[1] if "input_ids" in feeds else 0
        found = self._call(0, feeds | {"position_ids": np.arange(count)[None]})
        if len(self._sessions) == 1:
            return next(iter(found.values()))
        known = {
            "encoder_hidden_states": found["last_hidden_state"],
            "encoder_attention_mask": feeds.get("attention_mask"),
        }
        scores = []
        for at, token in enumerate(tokens):
            found = self._call(1, known | {"input_ids": np.array([[token]]), "use_cache_branch": np.array([at > 0])})
            known |= {name.replace("present", "past_key_values"): one for name, one in found.items() if one.size}
            scores.append(found["logits"])
        return np.concatenate(scores, axis=1)

    def _call(self, at: int, known: Feeds) -> Feeds:
        session = self._sessions[at]
        feeds = {
            one.name: known[one.name] if one.name in known else np.zeros((1, one.shape[1], 0, one.shape[3]), "f")
            for one in session.get_inputs()
        }
        return dict(zip((one.name for one in session.get_outputs()), session.run(None, feeds), strict=True))


def _generated(name: str, samples: list[Feeds]) -> list[list[int]]:
    """What the PyTorch model generates, from its first token on."""
    import torch
    import transformers

    if not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder:
        return [[] for _ in samples]
    is_speech = "input_features" in samples[0]
    kind = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    model, options = kind.from_pretrained(name), {"max_new_tokens": 32, "return_dict_in_generate": True}
    tensors = ({key: torch.from_numpy(one) for key, one in feeds.items()} for feeds in samples)
    return [model.generate(**one, **options)["sequences"][0, :-1].tolist() for one in tensors]


def _exported(name: str) -> Path:
    from bittrue._hub.export.exporter import export_folder
    from bittrue._hub.folder.model_folder import open_folder
    from bittrue._support.process.progress import Progress

    if not (folder := CACHE / "exports" / name).exists():
        export_folder(opened := open_folder(name, Progress()), opened.scratch, Progress())
        shutil.copytree(opened.scratch, folder)
    return folder


def beside_dynamic_quantizer(name: str, scratch: Path, repeats: int) -> Iterator[Row]:
    from onnxruntime.quantization import quantize_dynamic

    (data, samples), folders = MODELS[name](scratch, name), {"float": _exported(name), "Bittrue": scratch / "ours"}
    cost = measure(
        [sys.executable, "-m", "bittrue", "quantize", name, "--data", str(data), "-o", str(scratch / "ours")]
    )
    for tool, settings in _PEERS.items():
        (scratch / tool / "onnx").mkdir(parents=True)
        for path in folders["float"].glob("onnx/*.onnx"):
            quantize_dynamic(
                path, scratch / tool / "onnx" / path.name, extra_options={"EnableSubgraph": True}, **settings
            )
        folders[tool] = scratch / tool
    pipelines = {tool: _Pipeline(folder) for tool, folder in folders.items()}
    seconds, energies = dict.fromkeys(folders, 0.0), dict.fromkeys(folders, 0.0)
    for number, (feeds, tokens) in enumerate(zip(samples, _generated(name, samples), strict=True)):
        wanted = 0
        for tool, pipeline in pipelines.items():
            started, found = time.thread_time(), pipeline.run(feeds, tokens)
            seconds[tool] += (time.thread_time() - started) * (number > 0)  # the first only warms it
            found = found - found.mean(axis=-1, keepdims=True) * (found.shape[-1] > 10_000)  # as softmax would
            energies[tool] += np.square(found - wanted, dtype=np.float64).sum()
            wanted = found if tool == "float" else wanted
    for tool, folder in folders.items():
        row = {"Model": name * (tool == "float"), "Tool": tool}
        row["Error"] = "" if tool == "float" else f"{np.sqrt(energies[tool] / energies['float']):.1%}"
        speedup, latency = seconds["float"] / seconds[tool], 1000 * seconds[tool] / (len(samples) - 1)
        row["Speed"] = f"{latency:.3g} ms" if tool == "float" else f"{speedup:.2f}x"
        row["MB"] = f"{sum(path.stat().st_size for path in folder.glob('onnx/*')) / 1e6:.0f}"
        if tool == "Bittrue":
            row["Verdict"] = json.loads((folder / "bittrue.json").read_text())["verdict"]
            row |= {"Tool CPU s": f"{cost.cpu_seconds:.0f}", "Tool peak MB": f"{cost.peak_mb:.0f}"}
        yield row

"""Hugging Face folders: all-MiniLM-L6-v2, Whisper-tiny's encoder and SmolLM2-135M, beside the peers."""

import csv
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.pages import Row
from benchmarks.peers import BLOCK_PEERS, TRANSFORMER_PEERS
from benchmarks.scoring import open_session
from benchmarks.subjects import CACHE, CORPUS, ROOT

Feeds = dict[str, np.ndarray]
_INT8_PEERS = {name: peer for name, peer in TRANSFORMER_PEERS.items() if name != "ORT dynamic"}


@dataclass(frozen=True)
class HubSubject:
    title: str
    model: Path
    data: Path  # as Bittrue is given it
    calibration: list[Feeds]  # the same samples, for the peers
    evaluation: list[Feeds]
    timed: dict[str, Feeds]
    quality: Callable[[list[np.ndarray], list[np.ndarray]], str]  # from what `reduced` keeps of float's and a file's
    reduced: Callable[[Feeds, np.ndarray], np.ndarray]
    peers: Mapping[str, Callable[..., None]]
    options: Mapping[str, str]

    @staticmethod
    def feeds(source: list[Feeds]) -> list[Feeds]:
        return source


def _fetched(repository: str, folder: Path, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=list(patterns), local_dir=folder))


def _cosine(wanted: list[np.ndarray], actual: list[np.ndarray]) -> str:
    ours, theirs = np.concatenate(wanted), np.concatenate(actual)
    return f"cosine {np.mean(np.vecdot(ours, theirs) / np.sqrt(np.vecdot(ours, ours) * np.vecdot(theirs, theirs))):.4f}"


def minilm(scratch: Path) -> HubSubject:
    from tokenizers import Tokenizer

    folder = _fetched("Xenova/all-MiniLM-L6-v2", CACHE / "minilm", "*.json", "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()

    def sentences(name: str) -> list[str]:
        with (CORPUS / "data/sst2" / name).open(encoding="utf-8") as stream:
            return [row["sentence"] for row in csv.DictReader(stream, delimiter="\t")]

    def feeds(*texts: str) -> Feeds:
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        encoded = tokenizer.encode_batch(texts)
        return {name: np.array([getattr(one, field) for one in encoded]) for name, field in fields.items()}

    def pooled(feed: Feeds, states: np.ndarray) -> np.ndarray:
        return (states * feed["attention_mask"][..., None]).sum(axis=1)

    def quality(wanted: list[np.ndarray], actual: list[np.ndarray]) -> str:
        return f"{_cosine(wanted[1:], actual[1:])}; in a batch of 32, {_cosine(wanted[:1], actual[:1]).split()[1]}"

    some, others = sentences("calib.tsv")[:100], sentences("dev.tsv")[:128]
    (data := scratch / "sentences.txt").write_text("\n".join(some), encoding="utf-8")
    timed = {"batch 1": feeds(others[7]), "batch 32": feeds(*others[:32])}
    calibration, evaluation = [*map(feeds, some)], [timed["batch 32"], *map(feeds, others)]
    model = folder / "onnx/model.onnx"
    return HubSubject("all-MiniLM-L6-v2", model, data, calibration, evaluation, timed, quality, pooled, _INT8_PEERS, {})


def whisper(scratch: Path) -> HubSubject:
    """Each clip is eight words of Speech Commands."""
    import soundfile
    from transformers import WhisperFeatureExtractor

    folder = _fetched("openai/whisper-tiny", CACHE / "whisper-encoder", "preprocessor_config.json")
    if not (model := folder / "encoder_model.onnx").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.transformer_exports", "whisper", model], check=True, cwd=ROOT)
    extractor, words = (
        WhisperFeatureExtractor.from_pretrained(folder),
        sorted((CORPUS / "data").glob("speech_*/wav/*/*.wav")),
    )
    picks = np.random.default_rng(0).permutation(len(words))[:56].reshape(7, 8)
    clips = [np.concatenate([soundfile.read(words[at])[0] for at in row]) for row in picks]
    (data := scratch / "clips").mkdir()
    for number, clip in enumerate(clips[:4]):
        soundfile.write(data / f"{number}.wav", clip, 16000)
    feeds = [dict(extractor(clip, sampling_rate=16000, return_tensors="np")) for clip in clips]
    return HubSubject(
        "Whisper-tiny's encoder",
        model,
        data,
        feeds[:4],
        feeds[4:],
        {"30 s": feeds[4]},
        _cosine,
        lambda _, states: states[0],
        _INT8_PEERS,
        {},
    )


def smollm(scratch: Path) -> HubSubject:
    from tokenizers import Tokenizer

    if not (folder := CACHE / "smollm").exists():
        builder = "-m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p fp32 -e cpu"
        subprocess.run(
            [sys.executable, *builder.split(), "-o", folder, "-c", scratch, "--extra_options", "hf_token=false"],
            check=True,
        )
    texts = CORPUS / "data/wikitext2"
    words = (texts / "valid_head.txt").read_text(encoding="utf-8").split()
    (data := scratch / "paragraphs.txt").write_text(
        "\n".join(" ".join(words[at : at + 100]) for at in range(0, 8000, 200)), "utf-8"
    )
    tokens = (
        Tokenizer.from_file(str(folder / "tokenizer.json"))
        .encode((texts / "test.txt").read_text("utf-8")[:200_000])
        .ids
    )

    def feeds(start: int, count: int, cached: int = 0) -> Feeds:
        caches = {
            f"past_key_values.{at}.{kind}": np.zeros((1, 3, cached, 64), "f")
            for at in range(30)
            for kind in ("key", "value")
        }
        return {
            "input_ids": np.array([tokens[start : start + count]]),
            "attention_mask": np.ones((1, cached + count), np.int64),
            **caches,
        }

    def log_probabilities(_: Feeds, logits: np.ndarray) -> np.ndarray:
        scores = logits[0, :-1] - logits[0, :-1].max(axis=1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))

    def quality(wanted: list[np.ndarray], actual: list[np.ndarray]) -> str:
        losses = [
            -one[np.arange(len(one)), feed["input_ids"][0, 1:]] for one, feed in zip(actual, windows, strict=True)
        ]
        divergence = np.mean(
            [np.vecdot(np.exp(ours), ours - theirs) for ours, theirs in zip(wanted, actual, strict=True)]
        )
        return f"perplexity {np.exp(np.mean(losses)):.2f}, KL {divergence:.3f}"

    windows = [feeds(start, 256) for start in range(0, 40_000, 5000)]
    timed = {"prefill": feeds(0, 128), "decoding": feeds(128, 1, 128)}
    peers = {name: peer for name, peer in BLOCK_PEERS.items() if "asymmetric" in name}
    options = {"weights": "int4", "activations": "float"}
    return HubSubject(
        "SmolLM2-135M, int4",
        folder / "model.onnx",
        data,
        [],
        windows,
        timed,
        quality,
        log_probabilities,
        peers,
        options,
    )


SUBJECTS = {"minilm": minilm, "whisper": whisper, "smollm": smollm}


def beside_peers(name: str, folder: Path, repeats: int, patterns: tuple[str, ...] = ()) -> Iterator[Row]:
    subject, files = SUBJECTS[name](folder), {}
    for number, (tool, write) in enumerate({"Bittrue": _bittrue, **subject.peers}.items()):
        if not patterns or any(fnmatchcase(tool, pattern) for pattern in patterns):
            (place := folder / str(number)).mkdir()
            try:
                write(subject, str(place / "model.onnx"))
                open_session(place / "model.onnx")
                files[tool] = place / "model.onnx"
            except Exception as error:  # a peer's failure is a result
                print(f"{tool} failed: {error}"[:600], file=sys.stderr)
                shutil.rmtree(place)
                files[tool] = None
    return scored(subject, files)


def _bittrue(subject: HubSubject, output: str) -> None:
    import bittrue

    folder = subject.model.parent.parent if subject.model.parent.name == "onnx" else subject.model.parent
    bittrue.quantize(folder, subject.data, **subject.options).export(output)


def scored(subject: HubSubject, files: Mapping[str, Path | None]) -> Iterator[Row]:
    paths = {"float": subject.model} | {tool: path for tool, path in files.items() if path}
    sessions = {tool: open_session(path) for tool, path in paths.items()}
    speeds = {what: _speedups(sessions, feed) for what, feed in subject.timed.items()}
    wanted: list[np.ndarray] = []
    for tool, session in sessions.items():
        actual = [subject.reduced(feed, session.run(None, feed)[0]) for feed in subject.evaluation]
        wanted = wanted or actual
        size = sum(file.stat().st_size for file in paths[tool].parent.glob(f"{paths[tool].name}*"))
        yield {
            "Model": subject.title * (tool == "float"),
            "Tool": tool,
            "Quality": subject.quality(wanted, actual) if tool != "float" or subject.options else "",
            "Speed": "; ".join(f"{what}: {found[tool]}" for what, found in speeds.items()),
            "MB": f"{size / 1e6:.1f}",
        }
    yield from ({"Tool": tool, "Quality": "no working file"} for tool, path in files.items() if path is None)


def _speedups(
    sessions: Mapping[str, onnxruntime.InferenceSession], feed: Feeds, seconds: float = 3.0
) -> dict[str, str]:
    """By CPU time on one thread, with the files run in turn. The first round only warms them."""
    times: dict[str, list[float]] = {tool: [] for tool in sessions}
    while len(times["float"]) < 4 or sum(map(sum, times.values())) < seconds:
        for tool, session in sessions.items():
            start = time.thread_time()
            session.run(None, feed)
            times[tool].append(time.thread_time() - start)
    medians = {tool: np.median(found[1:]) for tool, found in times.items()}
    return {tool: f"{medians['float'] / one:.2f}x" for tool, one in medians.items()} | {
        "float": f"{1000 * medians['float']:.3g} ms"
    }

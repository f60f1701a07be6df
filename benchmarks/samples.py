"""Calibration and evaluation arrays for the models that have no data set of their own. Row i is one whole feed."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw, ImageFont

from benchmarks.scoring import open_session
from benchmarks.subjects import CORPUS, IMAGES, STANDARDIZED, SUBJECTS

Pair = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]


def _mnist() -> Pair:
    train, test = (np.load(CORPUS / "data/mnist" / name) for name in ("train_6000.npz", "test_2000.npz"))

    def scaled(pixels: np.ndarray) -> np.ndarray:
        return pixels.reshape(-1, 1, 1, 28, 28) / np.float32(255)

    return {"Input3": scaled(train["x"][::48])}, {"Input3": scaled(test["x"]), "y": test["y"]}


def _photographs(name: str, convert: Callable[[Image.Image], np.ndarray]) -> Pair:
    def read(folder: str, step: int) -> dict[str, np.ndarray]:
        files = sorted((IMAGES / folder).glob("*.jpg"))[::step]
        return {name: np.stack([convert(Image.open(file).convert("RGB"))[None] for file in files]) / np.float32(255)}

    return read("calib", 1), read("eval", 5)


def _bgr_352(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((352, 352), Image.Resampling.BILINEAR)).transpose(2, 0, 1)[::-1]


def _yolox() -> Pair:
    """Stretched to 416 by 416, BGR, 0 to 255. Few photographs hold an object, so 200 are scored."""

    def read(folder: str) -> dict[str, np.ndarray]:
        images = (Image.open(file).convert("RGB") for file in sorted((IMAGES / folder).glob("*.jpg"))[:200])
        pixels = np.stack([np.asarray(image.resize((416, 416), Image.Resampling.BILINEAR)) for image in images])
        return {"images": pixels.transpose(0, 3, 1, 2)[:, None, ::-1].astype(np.float32, order="C")}

    return read("calib"), read("eval")


def _people(name: str, size: tuple[int, int], convert: Callable[[np.ndarray], np.ndarray]) -> Pair:
    """COCO's 200 tallest people, cut out. Half of them calibrate."""
    crops = []
    for labels in sorted(CORPUS.glob("data/coco/labels/*.txt")):
        picture = Image.open(labels.parents[1] / "images" / f"{labels.stem}.jpg").convert("RGB")
        for _, *box in (row for row in np.loadtxt(labels, ndmin=2) if row[0] == 0):
            centre, sides = np.reshape(box, (2, 2)) * picture.size
            half = 0.6 * max(sides / size) * np.array(size)
            crops.append((-sides[1], len(crops), picture.crop((*centre - half, *centre + half)).resize(size)))
    pixels = np.stack([np.asarray(crop, np.float32) for *_, crop in sorted(crops)[:200]])
    feeds = convert(pixels).transpose(0, 3, 1, 2)[:, None].astype(np.float32, order="C")
    key = open_session(SUBJECTS[name].model).get_inputs()[0].name
    return {key: feeds[::2]}, {key: feeds[1::2]}


def _luma_112(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L").resize((112, 112), Image.Resampling.BICUBIC))[None]


def _rendered_text(width: int, height: int, lines: int, sizes: tuple[int, int]) -> Pair:
    """SST-2 sentences on faded photographs."""
    rng = np.random.default_rng(0)
    rows = (CORPUS / "data/sst2/calib.tsv").read_text(encoding="utf-8").splitlines()[1:]
    sentences = [max(row.split("\t"), key=len) for row in rows]

    def page(background: Path) -> np.ndarray:
        paper = Image.new("RGB", (width, height), "white")
        image = Image.blend(paper, Image.open(background).convert("RGB").resize(paper.size), rng.uniform(0, 0.4))
        for line in range(lines):
            size, ink = int(rng.integers(*sizes)), tuple(rng.integers(0, 90, 3).tolist())
            place = (rng.integers(2, width // 8), (line + 0.5) * height / lines)
            words = " ".join(rng.choice(sentences).split()[: rng.integers(2, 7)])
            ImageDraw.Draw(image).text(place, words, ink, ImageFont.load_default(size), anchor="lm")
        return np.asarray(image, np.float32).transpose(2, 0, 1)[None] / np.float32(127.5) - 1

    backgrounds = sorted((IMAGES / "calib").glob("*.jpg")), sorted((IMAGES / "eval").glob("*.jpg"))[::5]
    return tuple({"x": np.stack([page(file) for file in files])} for files in backgrounds)


def _speech() -> tuple[np.ndarray, np.ndarray]:
    """Each is a half of the noisy recording, then eight spoken keywords."""
    noisy = soundfile.read(CORPUS / "data/audio/noisy_speech.wav", dtype="float32")[0]
    clips = sorted((CORPUS / "data/speech_commands/wav").glob("*/*.wav"))
    words = [[soundfile.read(clip, dtype="float32")[0] for clip in clips[start::66]] for start in (0, 33)]
    return tuple(np.concatenate([half, *spoken]) for half, spoken in zip(np.array_split(noisy, 2), words, strict=True))


def _with_state(name: str, frames: dict[str, np.ndarray], first: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Add the float model's state at each frame, since the peers cannot carry it themselves."""
    subject = SUBJECTS[name]
    session, states = open_session(subject.model), [{key: np.zeros(shape, np.float32) for key, shape in first.items()}]
    for row in range(max(len(array) for array in frames.values() if array.ndim) - 1):
        feed = {key: array[row] if array.ndim else array for key, array in frames.items()}
        states.append(
            dict(zip(subject.state.values(), session.run(list(subject.state), feed | states[-1]), strict=True))
        )
    return frames | {key: np.stack([state[key] for state in states]) for key in first}


def _gtcrn() -> Pair:
    caches = {"conv_cache": (2, 1, 16, 16, 33), "tra_cache": (2, 3, 1, 1, 16), "inter_cache": (2, 1, 33, 16)}

    def spectra(sound: np.ndarray) -> np.ndarray:
        bins = np.fft.rfft(sliding_window_view(sound, 512)[::256] * np.sqrt(np.hanning(513)[:-1]))
        return np.stack([bins.real, bins.imag], axis=-1).astype(np.float32).reshape(-1, 1, 257, 1, 2)

    return tuple(_with_state("gtcrn", {"mix": spectra(sound)}, caches) for sound in _speech())


def _silero() -> Pair:
    """A frame is 512 new samples after 64 of context."""
    frames = [sliding_window_view(sound, 576)[::512, None] for sound in _speech()]
    return tuple(_with_state("silero", {"input": x, "sr": np.array(16000)}, {"state": (2, 1, 128)}) for x in frames)


def _tokenizer(name: str) -> Callable:
    from transformers import AutoTokenizer

    from benchmarks.transformer_exports import NAMES

    return AutoTokenizer.from_pretrained(NAMES[name])


def _sst2() -> Pair:
    def read(file: str, count: int | None) -> dict[str, np.ndarray]:
        lines = (CORPUS / "data/sst2" / file).read_text(encoding="utf-8").splitlines()
        rows = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))[:count]
        tokens = _tokenizer("distilbert")(
            [row["sentence"] for row in rows], padding="max_length", max_length=64, truncation=True
        )
        arrays = {key: np.array(tokens[key])[:, None] for key in ("input_ids", "attention_mask")}
        return arrays | ({} if count else {"y": np.array([int(row["label"]) for row in rows])})

    return read("calib.tsv", 128), read("dev.tsv", None)


def _vit() -> Pair:
    def read(folder: str) -> dict[str, np.ndarray]:
        files = sorted((IMAGES / folder).glob("*.jpg"))[::2]
        pixels = np.stack([np.asarray(Image.open(file).convert("RGB")).transpose(2, 0, 1)[None] for file in files])
        labels = {"y": np.array([int(file.name[:3]) for file in files])} if folder == "eval" else {}
        return {"input": pixels / np.float32(127.5) - 1} | labels

    return read("calib"), read("eval")


def _wikitext() -> Pair:
    def read(file: str, windows: int, length: int) -> dict[str, np.ndarray]:
        text = (CORPUS / "data/wikitext2" / file).read_text(encoding="utf-8")
        tokens = np.reshape(_tokenizer("gpt2")(text)["input_ids"][: windows * length], (windows, 1, length))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}

    return read("valid_head.txt", 64, 128), read("test.txt", 40, 512)


MAKERS: dict[str, Callable[[], Pair]] = {
    "mnist": _mnist,
    "fastestdet": lambda: _photographs("input.1", _bgr_352),
    "yolox": _yolox,
    "sinet": lambda: _people("sinet", (224, 224), lambda rgb: (rgb[..., ::-1] - 118) / 66 / 255),
    "simplepose": lambda: _people(
        "simplepose", (192, 256), lambda rgb: (rgb / 255 - STANDARDIZED["mean"]) / STANDARDIZED["std"]
    ),
    "super-resolution": lambda: _photographs("input", _luma_112),
    "gtcrn": _gtcrn,
    "ocr-detection": lambda: _rendered_text(320, 320, 5, (14, 34)),
    "ocr-recognition": lambda: _rendered_text(320, 48, 1, (24, 38)),
    "silero": _silero,
    "distilbert": _sst2,
    "vit": _vit,
    "gpt2": _wikitext,
}

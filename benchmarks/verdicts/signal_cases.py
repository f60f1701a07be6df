"""Cases for regression, pictures, anomalies, transcription and speech enhancement."""

import io
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.preparation import prepare
from benchmarks.scoring import open_session
from benchmarks.subjects import CORPUS, IMAGES
from benchmarks.verdicts.case import DEFAULT_RUN, Case, networks, outputs, runs_of
from benchmarks.verdicts.drawn_pictures import pages

_SAMPLES = 100
_SIDE = 96  # of the true pictures
_COCO = CORPUS / "data/coco/images"
_WINDOW, _HOP = 512, 256  # of GTCRN's spectra


# Regression


def _regression(name: str, folder: Path) -> Case:
    from sklearn.datasets import load_diabetes, make_friedman1
    from sklearn.metrics import r2_score

    x, y = load_diabetes(return_X_y=True) if name == "diabetes" else make_friedman1(4000, noise=1, random_state=0)
    x, y = (np.float32((one - one.mean(axis=0)) / one.std(axis=0)) for one in (x, y[:, None]))
    half, nets = len(x) // 2, networks()
    steps = 150 if name == "diabetes" else 1500
    model = nets.trained(name, lambda: nets.dense(10, 32, 32, 1), lambda: (x[:half], y[:half]), steps, batch=64)

    def score(path: Path) -> float:
        return r2_score(y[half:], outputs(path, x[half:]))

    runs = runs_of("int8 int8", "int5 float", "int4 float", "int3 float")
    return Case(f"MLP, {name}", model, x[:_SAMPLES], score, "R2", runs)


# Pictures


def _photographs(folder: Path, mode: str, side: int, count: int) -> list[Image.Image]:
    pictures = [Image.open(file).convert(mode) for file in sorted(folder.rglob("*.jpg"))[:count]]
    corners = [((one.width - side) // 2, (one.height - side) // 2) for one in pictures]
    return [one.crop((x, y, x + side, y + side)) for one, (x, y) in zip(pictures, corners, strict=True)]


def _planes(pictures: list[Image.Image]) -> np.ndarray:
    return np.stack([np.atleast_3d(np.asarray(one, np.float32) / 255).transpose(2, 0, 1) for one in pictures])


def _shrunk(scale: int, pictures: list[Image.Image]) -> np.ndarray:
    return _planes([one.resize((one.width // scale,) * 2, Image.Resampling.BICUBIC) for one in pictures])


def _blurred(pictures: list[Image.Image]) -> np.ndarray:
    return _planes([one.resize((one.width // 2,) * 2).resize(one.size) for one in pictures])


def _noisy(sigma: float, pictures: list[Image.Image]) -> np.ndarray:
    clean = _planes(pictures)
    return clean + np.random.default_rng(0).normal(0, sigma / 255, clean.shape).astype(np.float32)


def _compressed(pictures: list[Image.Image]) -> np.ndarray:
    files = [io.BytesIO() for _ in pictures]
    for picture, file in zip(pictures, files, strict=True):
        picture.save(file, "JPEG", quality=15)
    return _planes([*map(Image.open, files)])


# The title, the pictures' mode, the scale, how they are degraded, and whether the estimate was fitted on it.
RESTORERS: dict[str, tuple[str, str, int, Callable[[list[Image.Image]], np.ndarray], bool]] = {
    "espcn": ("ESPCN x3, ImageNet", "L", 3, partial(_shrunk, 3), True),
    "espcn-coco": ("ESPCN x3, COCO", "L", 3, partial(_shrunk, 3), False),
    "enlarge-2": ("Residual CNN x2", "RGB", 2, partial(_shrunk, 2), True),
    "enlarge-4": ("Residual CNN x4", "RGB", 4, partial(_shrunk, 4), False),
    "denoise-25": ("Denoiser, sigma 25", "L", 1, partial(_noisy, 25), True),
    "denoise-8": ("Denoiser, sigma 8", "RGB", 1, partial(_noisy, 8), True),
    "denoise-50": ("Denoiser, sigma 50", "RGB", 1, partial(_noisy, 50), False),
    "deblur": ("Deblurring CNN", "L", 1, _blurred, True),
    "deblock": ("JPEG deblocking CNN", "L", 1, _compressed, False),
}


def picture_pairs(name: str, folder: Path, side: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    _, mode, _, degrade, _ = RESTORERS[name]
    pictures = _photographs(folder, mode, side, count)
    return degrade(pictures), _planes(pictures)


def _restorer(name: str, folder: Path) -> Case:
    title, _, scale, _, was_fitted = RESTORERS[name]
    x, truth = picture_pairs(name, _COCO if name == "espcn-coco" else IMAGES / "eval", _SIDE, 200)
    runs = runs_of("int8 int8", "int8 float", "int5 float")
    if name.startswith("espcn"):
        model, runs = CORPUS / "models/onnx/super_resolution.onnx", (*runs, DEFAULT_RUN)
    else:
        nets, pairs = networks(), partial(picture_pairs, name, IMAGES / "eval", 16 * max(scale, 2), 500)
        model = nets.trained(name, partial(nets.Restorer, x.shape[1], scale), pairs, 500, batch=8, example=x[:1])

    def score(path: Path) -> float:
        return float(np.mean(-10 * np.log10(np.square(outputs(path, x).clip(0, 1) - truth).mean(axis=(1, 2, 3)))))

    data = picture_pairs(name, _COCO if name == "espcn-coco" else IMAGES / "calib", _SIDE, _SAMPLES)[0]
    return Case(title, model, data, score, "PSNR", runs, in_decibels=True, was_fitted=was_fitted)


# Anomalies


def _mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    arrays = np.load(CORPUS / f"data/mnist/{part}.npz")
    return arrays["x"].astype(np.float32).reshape(-1, 28, 28) / 255, arrays["y"]


def _vibrations(count: int, seed: int, fault: float = 0.0) -> np.ndarray:
    """Windows of a shaft's two harmonics. A fault adds a tone between them."""
    rng, time = np.random.default_rng(seed), np.arange(48) * 2 * np.pi / 48
    tones = [(2, 1.0), (6, 0.4), (4.5, fault)]
    waves = [
        level * rng.uniform(0.7, 1.3, (count, 1)) * np.sin(pitch * time + rng.uniform(0, 7, (count, 1)))
        for pitch, level in tones
    ]
    return np.float32(sum(waves) + rng.normal(0, 0.02, (count, 48)))


def _anomaly(name: str, folder: Path) -> Case:
    """The score is the AUC times the share of normal samples that pass at the float model's threshold."""
    from sklearn.metrics import roc_auc_score

    if name == "digits":
        (train, kinds), (test, digits) = _mnist("train_6000"), _mnist("test_2000")
        train, x, is_anomaly = train[kinds != 2].reshape(-1, 784), test.reshape(-1, 784), digits == 2
    else:
        train, x = _vibrations(4000, 0), np.concatenate([_vibrations(2000, 1), _vibrations(500, 2, 0.025)])
        is_anomaly = np.arange(len(x)) >= 2000
    nets, width, has_score = networks(), x.shape[1], name == "score"
    options = {"wrap": nets.ErrorScore} if has_score else {}
    build = partial(nets.dense, width, 64, 24, 64, width)
    model = nets.trained(f"anomaly-{name}", build, lambda: (train[_SAMPLES:],) * 2, 2000, batch=64, **options)

    def errors(path: Path) -> np.ndarray:
        return outputs(path, x)[:, 0] if has_score else np.square(outputs(path, x) - x).mean(axis=1)

    threshold = np.quantile(errors(model)[~is_anomaly], 0.99)

    def score(path: Path) -> float:
        found = errors(path)
        return roc_auc_score(is_anomaly, found) * np.mean(found[~is_anomaly] <= threshold)

    title = {"digits": "Autoencoder, MNIST", "vibration": "Autoencoder, vibration", "score": "Error score, vibration"}
    runs = (*runs_of("int8 int8", "int8 float", "int6 float", "int4 float"), DEFAULT_RUN)
    return Case(title[name], model, train[:_SAMPLES], score, "AUC x specificity", runs)


# Transcription


def _edits(wanted: list, actual: list) -> int:
    costs = list(range(len(actual) + 1))
    for symbol in wanted:
        before, costs = costs, [costs[0] + 1]
        for at, other in enumerate(actual):
            costs.append(min(costs[-1] + 1, before[at + 1] + 1, before[at] + (symbol != other)))
    return costs[-1]


def character_accuracy(lines: np.ndarray, truth: list, alphabet: list, model: Path) -> float:
    session = open_session(model)
    best = (session.run(None, {session.get_inputs()[0].name: one[None]})[0][0].argmax(axis=-1) for one in lines)
    read = [[alphabet[symbol - 1] for symbol, _ in itertools.groupby(row) if symbol] for row in best]
    return 1 - sum(map(_edits, truth, read)) / sum(map(len, truth))


def _ocr(folder: Path) -> Case:
    model, (lines, texts, _) = prepare("ocr-recognition").model, zip(*pages(_SAMPLES + 200, 1, 192), strict=True)
    alphabet = [*open_session(model).get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
    score = partial(character_accuracy, np.stack(lines[_SAMPLES:]), texts[_SAMPLES:], alphabet)
    runs = runs_of("int8 int8", "int8 float", "int5 float")
    return Case("PP-OCRv4 recognition", model, np.stack(lines[:_SAMPLES]), score, "character accuracy", runs)


def _strips(part: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Five digits side by side, and their symbols."""
    pictures, digits = _mnist(part)
    picks = np.random.default_rng(0).integers(len(digits), size=(count, 5))
    return pictures[picks].transpose(0, 2, 1, 3).reshape(count, 1, 28, -1), digits[picks].astype(np.int64) + 1


def _digit_strips(folder: Path) -> Case:
    nets, (lines, symbols) = networks(), _strips("test_2000", _SAMPLES + 800)
    model = nets.trained("strips", nets.LineReader, partial(_strips, "train_6000", 4000), 600, loss=nets.ctc_loss)
    score = partial(character_accuracy, lines[_SAMPLES:], symbols[_SAMPLES:].tolist(), [*range(1, 11)])
    runs = runs_of("int8 int8", "int4 float", "int3 float", "int2 float")
    return Case("CTC net, MNIST strips", model, lines[:_SAMPLES], score, "character accuracy", runs)


# Speech enhancement


def noisy_words(seed: int, count: int, lowest_db: float, highest_db: float) -> tuple[np.ndarray, np.ndarray]:
    """The loudest half second of spoken words, with and without noise of a random colour."""
    import soundfile

    rng, length = np.random.default_rng(seed), 8192
    files, words = sorted((CORPUS / "data/speech_commands/wav").glob("*/*.wav")), []
    for at in rng.permutation(len(files))[:count]:
        sound = np.pad(soundfile.read(files[at])[0], length // 2)
        start = np.argmax(np.diff(np.cumsum(sound**2)[np.arange(len(sound) - length)[:, None] + [0, length]]))
        words.append(0.1 * (word := sound[start : start + length]) / word.std())
    clean = np.array(words)
    slopes = np.arange(20, length // 2 + 21) ** -rng.uniform(0, 0.7, (count, 1))
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=clean.shape)) * slopes)
    noise *= 0.1 * 10 ** (-rng.uniform(lowest_db, highest_db, (count, 1)) / 20) / noise.std(axis=1, keepdims=True)
    return np.float32(clean + noise)[:, None], np.float32(clean)[:, None]


def si_sdr(clean: np.ndarray, found: np.ndarray) -> float:
    target = clean * (np.vecdot(clean, found) / np.vecdot(clean, clean))[..., None]
    return float(np.mean(10 * np.log10(np.vecdot(target, target) / np.vecdot(found - target, found - target))))


def _masker(lowest_db: float, folder: Path) -> Case:
    nets, (noisy, clean) = networks(), noisy_words(1, _SAMPLES + 200, lowest_db, lowest_db + 10)

    def pieces() -> tuple[np.ndarray, ...]:
        return tuple(one.reshape(-1, 1, 2048) for one in noisy_words(0, 500, -5, 15))

    model = nets.trained("masker", nets.Masker, pieces, 900, example=noisy[:1])
    title, runs = (
        f"Masking net, SNR from {lowest_db} dB",
        runs_of("int8 int8", "int8 float", "int5 float", "int4 float"),
    )

    def score(path: Path) -> float:
        return si_sdr(clean[_SAMPLES:], outputs(path, noisy[_SAMPLES:]))

    return Case(title, model, noisy[:_SAMPLES], score, "SI-SDR", runs, was_fitted=True)


def spectra(sound: np.ndarray) -> np.ndarray:
    """[frame, bin, 1, real and imaginary]."""
    frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), _WINDOW)[::_HOP]
    found = np.fft.rfft(frames * np.sqrt(np.hanning(_WINDOW + 1)[:-1]))
    return np.float32(np.stack([found.real, found.imag], axis=-1)[:, :, None])


def enhanced(model: Path, frames: np.ndarray) -> np.ndarray:
    session, found = open_session(model), []
    caches = {one.name: np.zeros(one.shape, np.float32) for one in session.get_inputs()[1:]}
    for frame in frames:
        first, *carried = session.run(None, {"mix": frame[None], **caches})
        caches = dict(zip(caches, carried, strict=True))
        found.append(first)
    return np.concatenate(found)


def _gtcrn(folder: Path) -> Case:
    """The SI-SDR is that of the spectra, which by Parseval's theorem is close to the waveform's."""
    noisy, clean = map(spectra, noisy_words(2, 41, 0, 10))
    state = {f"{name}_cache_out": f"{name}_cache" for name in ("conv", "tra", "inter")}

    def score(path: Path) -> float:
        return si_sdr(*(one[:1280].reshape(40, -1) for one in (clean, enhanced(path, noisy))))

    data, runs = {"mix": spectra(noisy_words(3, 8, 0, 10)[0])}, runs_of("int8 int8", "int8 float", "int5 float")
    return Case(
        "GTCRN",
        CORPUS / "models/onnx/gtcrn_stream.onnx",
        data,
        score,
        "SI-SDR",
        runs,
        {"state": state},
        was_fitted=True,
    )


CASES = {
    **{f"regression-{name}": partial(_regression, name) for name in ("diabetes", "friedman")},
    **{name: partial(_restorer, name) for name in RESTORERS},
    **{f"anomaly-{name}": partial(_anomaly, name) for name in ("digits", "vibration", "score")},
    "ocr-recognition": _ocr,
    "digit-strips": _digit_strips,
    "masker-loud": partial(_masker, -5),
    "masker-quiet": partial(_masker, 10),
    "gtcrn": _gtcrn,
}

"""Front ends match the libraries that they are named after, and the C computes them from PCM."""

import numpy as np
import pytest
import torch
from devices import as_c, header_values, needs_compiler, run_with
from support import build, outputs, sqnr, weights
from transformers import audio_utils

import bittrue
from bittrue._plan.device.feature_settings import front_end_for, read_features

SMALL = {"frame": 120, "hop": 80, "fft": 128, "bands": 12, "low": 100, "high": 7000}


def sounds(count, samples, seed=0):
    """Chirps in noise, from loud to 50 dB quieter, as whole PCM values."""
    rng, time = np.random.default_rng(seed), np.arange(samples)
    start, slope, level = rng.uniform([[0.02], [0], [-2.5]], [[1.2], [1.5 / samples], [0]], (3, count))[..., None]
    waves = 10**level * (0.6 * np.sin((start + slope * time / 2) * time) + rng.normal(0, 0.03, (count, samples)))
    return (np.rint(waves * 32768) / 32768).astype(np.float32)


def pcm_of(signals):
    return np.rint(signals * 32768).astype(np.int16)


def features(settings, shape, signal):
    return front_end_for(read_features(settings), shape).features(signal)


def dense(frames, width):
    text = f"(float[1,{frames},{width}] x) => (float[1,24] y) {{ f = Flatten(x) y = Gemm(f, w) }}"
    return build(text, w=weights(frames * width, 24))


def real_outputs_of_c(source, signals):
    values = header_values(source)
    return (as_c(source, [pcm_of(signals)])[0] - values["OUTPUT_ZERO_POINT"]) * values["OUTPUT_SCALE"]


@pytest.mark.parametrize(
    ("name", "fft", "hop", "rate", "scale", "padding"),
    [("librosa", 2048, 512, 22050, "slaney", "constant"), ("torchaudio", 400, 200, 16000, "htk", "reflect")],
)
@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_log_mel_equals_that_of_torch_and_transformers(name, fft, hop, rate, scale, padding):
    (signal,), norm = sounds(1, 10 * hop), scale if scale == "slaney" else None
    window = torch.hann_window(fft, dtype=torch.float64)
    spectra = torch.stft(torch.tensor(signal).double(), fft, hop, window=window, pad_mode=padding, return_complex=True)
    mel = audio_utils.mel_filter_bank(fft // 2 + 1, 128, 0, rate / 2, rate, norm, scale).T @ spectra.abs().numpy() ** 2
    assert np.abs(features(name, (128, 11), signal) - audio_utils.power_to_db(mel, db_range=80)).max() < 1e-3


def test_mfcc_equals_that_of_tensorflow():
    """The numbers are from tf.signal, of TensorFlow 2.22."""
    signal = np.sin(np.arange(800) ** 2 / 900) / 2
    found = features({"like": "tensorflow", "coefficients": 4}, (2, 4), signal)
    assert found.ravel() == pytest.approx([10.102, 4.082, -14.787, 5.584, -31.94, -31.266, 7.706, 0.404], abs=2e-3)


def test_gain_control_is_near_that_of_tflite_micro():
    """The numbers are from TensorFlow 2.22's audio_microfrontend, times 10 / 256 as in its speech example."""
    pcm = (np.arange(1440) ** 2 * 7919 % 20011 - 10005) // 2
    found = features({"like": "tflite-micro", "bands": 8}, (4, 8), pcm / 32768)
    assert found[[0, 3], ::2].ravel() == pytest.approx([25.62, 25.59, 25.78, 25.78, 22.34, 22.54, 22.3, 22.34], abs=0.1)


CASES = {
    "mfcc": (SMALL | {"like": "mlperf-kws", "samples": 790, "coefficients": 6}, 6),
    "micro": (SMALL | {"like": "tflite-micro"}, 12),
    "reflected": (SMALL | {"like": "torchaudio", "fft": 120}, 12),
    "zeros": (SMALL | {"like": "librosa", "coefficients": 5}, 5),
    "linear": ({"frame": 28, "hop": 40, "log": "none", "power": 1, "window": "hamming"}, 15),
}


@needs_compiler
@pytest.mark.parametrize(("settings", "width"), CASES.values(), ids=CASES)
def test_the_c_takes_pcm_and_follows_the_float_features(settings, width, tmp_path):
    model, front_end = dense(9, width), front_end_for(read_features(settings), (1, 9, width))
    signals = sounds(48, front_end.samples)
    result = bittrue.quantize(model, signals, target="tflite-micro", features=settings, effort="fast", max_drop="90%")
    result.save(tmp_path / "run.bittrue")
    bittrue.load(tmp_path / "run.bittrue").export(source := tmp_path / "net.c")
    assert result.summary.verified_by == "file"
    wanted = outputs(model, np.concatenate([*map(front_end.features, signals)]).astype(np.float32))[0]
    assert sqnr(wanted, real_outputs_of_c(source, signals)) > 27


@needs_compiler
def test_pushing_hops_gives_the_bits_of_a_whole_run(tmp_path, builds_own_c):
    signals, settings = sounds(24, 760), SMALL | {"like": "tensorflow"}
    result = bittrue.quantize(dense(9, 12), signals, target="tflite-micro", features=settings, effort="fast")
    result.export(source := tmp_path / "net.c")
    stream = np.concatenate(pcm_of(signals[:2]))
    body = """int main(void) { static net_stream stream; int16_t hop[NET_HOP]; int8_t scores[NET_OUTPUT_SIZE];
        net_stream_reset(&stream);
        while (fread(hop, sizeof hop, 1, stdin)) net_stream_push(&stream, hop, arena);
        net_stream_run(&stream, scores, arena);
        return !fwrite(scores, sizeof scores, 1, stdout); }"""
    assert run_with(source, body, stream.tobytes()) == as_c(source, [stream[None, -760:]])[0].tobytes()


@needs_compiler
@pytest.mark.parametrize(
    "spectrum",
    [
        "u = Unsqueeze(x, two) s = STFT(u, hop, window) p = ReduceSumSquare<axes=[3], keepdims=0>(s)",
        "u = Unsqueeze(x, one) a = Conv<strides=[32]>(u, cosines) b = Conv<strides=[32]>(u, sines) c = Mul(a, a) "
        "d = Mul(b, b) e = Add(c, d) p = Transpose<perm=[0,2,1]>(e)",
    ],
    ids=["stft", "convolution"],
)
def test_a_front_end_in_the_graph_keeps_its_quiet_sounds(spectrum, tmp_path):
    window, angles = np.hanning(65)[:-1], np.outer(np.arange(33), np.arange(64))[:, None] * np.pi / 32
    constants = {"two": [2], "hop": 32, "window": window, "one": [1]}
    constants |= {"cosines": np.cos(angles) * window, "sines": np.sin(angles) * window}
    model = build(
        f"""(float[1,320] x) => (float[1,24] y) {{ {spectrum}
        m = MatMul(p, mel) n = Add(m, floor) l = Log(n) f = Flatten(l) y = Gemm(f, w) }}""",
        mel=np.maximum(1 - np.abs(np.arange(33)[:, None] - np.arange(4, 32, 4)) / 4, 0),
        floor=1e-6,
        w=weights(63, 24),
        **{name: value for name, value in constants.items() if f" {name}" in spectrum},
    )
    signals = sounds(48, 320)
    result = bittrue.quantize(model, signals, target="tflite-micro", effort="fast")
    result.export(source := tmp_path / "net.c")
    with pytest.raises(bittrue.InputError, match="front end"):
        result.export(tmp_path / "net.tflite")
    assert sqnr(outputs(model, signals)[0], real_outputs_of_c(source, signals)) > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "libros"}, "no front end 'libros'.*librosa"),
        ({"features": SMALL | {"like": "tensorflow", "bands": 7}}, "7 values for each frame"),
        ({"features": SMALL | {"like": "tensorflow", "samples": 2000}}, "set samples to between 760 and 839"),
        ({"features": SMALL | {"like": "tensorflow", "fft": 134}}, "no prime factor"),
        ({"features": SMALL | {"like": "tensorflow", "full_scale": 1e-3}}, "full scale"),
        ({"features": SMALL | {"like": "tensorflow"}, "target": "onnxruntime"}, "features"),
    ],
)
def test_settings_that_do_not_fit_are_refused(options, message):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.quantize(dense(9, 12), sounds(8, 760), **{"target": "tflite-micro"} | options)

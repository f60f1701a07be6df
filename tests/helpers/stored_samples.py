"""Make a sample of each stored format with the code at hand: `python tests/helpers/stored_samples.py FOLDER`."""

import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import torch
from ai_edge_litert import schema_py_generated as schema
from support import build, normal, small_cnn, twenty_layers, weights
from tflite_nets import DATA, IMAGE, Net, averager, lstm
from torch import nn

import bittrue
import bittrue.torch

IMAGES = normal(40, 3, 8, 8)
TOKENS = normal(40, 6, 32) * np.float32([1, 1, 1, 1, 1, 200])[:, None]  # no static range suits the last token
PRODUCTS = build(
    "(float[N,T,32] x) => (float[N,T,8] y) { [up] h = MatMul(x, w0) r = Relu(h) [down] y = MatMul(r, w1) }",
    w0=weights(32, 32),
    w1=weights(32, 8),
)
RUNS = {
    "dynamic": (PRODUCTS, TOKENS, {}),
    "blocks": (PRODUCTS, TOKENS, {"weights": "int4", "activations": "float"}),
    "tensorrt": (small_cnn(), IMAGES, {"target": "tensorrt", "effort": "fast"}),
    "tflite-micro": (small_cnn(), IMAGES, {"target": "tflite-micro", "effort": "fast"}),
    "pow2": (small_cnn(), IMAGES, {"target": "pow2", "effort": "fast", "min_qsnr": 40}),
}
TRAINING = {
    "default": {},
    "learned": {
        "target": "tflite-micro",
        "weight_range": "lsq",
        "activation_range": "range_abs_max",
        "window": 3,
        "activation_preprocess": bittrue.torch.Pact,
    },
}


def _with_extras(path):
    """A TFLite file with a signature, metadata, a packed file, and an operator that stays float."""
    net = Net()
    result = net.op("REVERSE_V2", [net.x, [1]], IMAGE)
    net.model.signatureDefs = [
        schema.SignatureDefT([schema.TensorMapT("image", 0)], [schema.TensorMapT("features", result)], "embed")
    ]
    net.model.buffers.append(schema.BufferT([0, 255, 254]))
    net.model.metadata = [schema.MetadataT("own", len(net.model.buffers) - 1)]
    with zipfile.ZipFile(net.save(path), "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    return path


def _device_runs(scratch):
    """Between them they have every annotation. The key is the name of the file that the run exports."""
    switched = build(
        """(float[1,16] x, int64 mode) => (float[1,16] y) {
            is_one = Equal(mode, one)
            h = If(is_one) <then_branch = t () => (float[1,16] a) { a = MatMul(x, w) },
                            else_branch = e () => (float[1,16] b) { b = Identity(x) }>
            y = LayerNormalization(h, gain) }""",
        one=1,
        w=weights(16, 16),
        gain=np.linspace(0.5, 1.5, 16),
    )
    any_size = build("(float[N,3,H,W] x) => (float[N,4,H,W] y) { y = Conv(x, w) }", w=weights(4, 3, 1, 1))
    feeds = [{"x": row[None], "mode": np.array(1)} for row in normal(40, 16)]
    pixels = np.random.default_rng(0).integers(0, 256, IMAGES.shape).astype(np.uint8)
    raw_pixels = {"input_type": "uint8", "divisor": 255, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
    micro, ethos = {"target": "tflite-micro"}, {"target": "ethos-u", "accelerator": "ethos-u55-64"}
    extras = _with_extras(scratch / "extras.tflite")
    return {
        "extras.tflite": (extras, DATA, {"target": "litert", "output_type": "int8"}),
        "any-size.tflite": (any_size, IMAGES, {"target": "litert"}),
        "lstm.tflite": (lstm(7).save(scratch / "lstm.tflite"), DATA, micro),
        "variables.tflite": (variables := averager(2.0).save(scratch / "variables.tflite"), DATA, micro),
        "from-tflite.onnx": (variables, DATA, {}),
        "switch.tflite": (switched, feeds, micro),
        "ethos-u.tflite": (small_cnn(), pixels, ethos | raw_pixels),
        "qnn.onnx": (small_cnn(), IMAGES, {"target": "qnn"}),
    }


def save_device_runs(folder):
    """Each run file, and beside it what it exports."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model, data, options) in _device_runs(Path(scratch)).items():
            run = (folder / name).with_suffix(".bittrue")
            bittrue.quantize(model, data, effort="fast", **options).save(run)
            bittrue.load(run).export(written := Path(scratch, f"out-{name}"))
            (folder / name).write_bytes(written.read_bytes())


def tune(folder, workdir, **options):
    model, data, evaluation = (folder / name for name in ("tuned.onnx", "tuned-data.npy", "tuned-eval.npy"))
    return bittrue.tune(model, data, evaluation, effort="fast", workdir=workdir, **{"max_drop": "22dB"} | options)


def prepared(options):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)]
    return bittrue.torch.prepare_qat(nn.Sequential(*layers), torch.tensor(IMAGES[:16]), **options)


def _train(module):
    optimizer = torch.optim.Adam(module.parameter_groups(), 0.05)
    for step in range(8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(torch.tensor(IMAGES) * (1 + step / 8)), torch.arange(40) % 5).backward()
        optimizer.step()
    module.freeze_batch_norm()


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir(exist_ok=True)
    for name, (model, data, options) in RUNS.items():
        result = bittrue.quantize(model, data, **options)
        result.save(folder / f"{name}.bittrue")
        expected[name] = bittrue.run(result, data[:4])["y"]
    save_device_runs(folder / "exports")
    onnx.save(twenty_layers(), folder / "tuned.onnx")
    np.save(folder / "tuned-data.npy", normal(80, 24))
    np.save(folder / "tuned-eval.npy", normal(60, 24, seed=1))
    (expected["tuned"],) = bittrue.run(tune(folder, folder / "history"), normal(4, 24)).values()
    for name, options in TRAINING.items():
        _train(module := prepared(options))
        np.savez(folder / f"qat-{name}.npz", **{key: value.numpy() for key, value in module.state_dict().items()})
        expected[f"qat-{name}"] = module.eval()(torch.tensor(IMAGES[:4])).detach().numpy()
    np.savez(folder / "outputs.npz", **expected)

"""Make a sample of each stored format with the code at hand: `python tests/helpers/stored_samples.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from support import build, normal, small_cnn, twenty_layers, weights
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
    onnx.save(twenty_layers(), folder / "tuned.onnx")
    np.save(folder / "tuned-data.npy", normal(80, 24))
    np.save(folder / "tuned-eval.npy", normal(60, 24, seed=1))
    (expected["tuned"],) = bittrue.run(tune(folder, folder / "history"), normal(4, 24)).values()
    for name, options in TRAINING.items():
        _train(module := prepared(options))
        np.savez(folder / f"qat-{name}.npz", **{key: value.numpy() for key, value in module.state_dict().items()})
        expected[f"qat-{name}"] = module.eval()(torch.tensor(IMAGES[:4])).detach().numpy()
    np.savez(folder / "outputs.npz", **expected)

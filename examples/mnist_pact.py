"""Train a small MobileNet on MNIST, fine-tune it with a PACT of one's own, and export it.

    python examples/mnist_pact.py TRAIN.npz TEST.npz [BITS]

Each file has 28x28 pixels of 0 to 255 as `x`, and digits as `y`.
"""

import sys

import numpy as np
import torch
from torch import nn

import bittrue
import bittrue.torch


class Pact(nn.Module):
    """Clips an activation at a learned limit, before its quantizer."""

    def __init__(self, site: bittrue.torch.Site) -> None:
        super().__init__()
        self.limit = nn.Parameter(torch.tensor(max(site.high, -site.low)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x - torch.relu(x - self.limit) + torch.relu(-self.limit - x)


def mobilenet() -> nn.Module:
    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = unit(1, 32, 3, 2)
    for inputs, outputs, stride in ((32, 64, 2), (64, 128, 1), (128, 256, 2), (256, 256, 1)):
        layers += unit(inputs, inputs, 3, stride, inputs) + unit(inputs, outputs, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def load(path: str) -> tuple[torch.Tensor, torch.Tensor]:
    data = np.load(path)
    return torch.tensor(data["x"]).reshape(-1, 1, 28, 28) / 255, torch.tensor(data["y"]).long()


def train(model: nn.Module, data: tuple, optimizers: list[torch.optim.Optimizer], epochs: int) -> None:
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(data[0])).split(64)]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches)) for optimizer in optimizers]
    model.train()
    for rows in batches:
        model.zero_grad()
        nn.functional.cross_entropy(model(data[0][rows]), data[1][rows]).backward()
        for part in (*optimizers, *schedules):
            part.step()


def report(title: str, scores: np.ndarray, labels: torch.Tensor) -> None:
    hits = np.argsort(-scores, axis=1)[:, :5] == labels.numpy()[:, None]
    print(f"{title}: top-1 {hits[:, 0].mean():.2%}, top-5 {hits.any(axis=1).mean():.2%}")


def main(training_file: str, test_file: str, bits: str = "8") -> None:
    torch.manual_seed(0)
    training, (images, labels), model = load(training_file), load(test_file), mobilenet()
    train(model, training, [torch.optim.Adam(model.parameters(), 3e-3)], epochs=6)
    report("float", model.eval()(images).detach().numpy(), labels)

    formats = {"weights": f"int{bits}", "activations": f"int{bits}"}
    untrained = bittrue.quantize(model, training[0][:256], **formats)
    report("without training", bittrue.run(untrained, images)["output"], labels)

    prepared = bittrue.torch.prepare_qat(
        model, training[0][:256], target="onnxruntime", activation_preprocess=Pact, **formats
    )
    for rate, epochs in ((1e-3, 3), (2e-4, 1)):
        weights = torch.optim.Adam(prepared.model_parameters(), rate)
        limits = torch.optim.SGD(prepared.hook_parameters(), 10 * rate, momentum=0.9, weight_decay=1e-2)
        train(prepared, training, [weights, limits], epochs)
        prepared.freeze_batch_norm()
        prepared.freeze_ranges()

    result = bittrue.torch.convert(prepared, images, labels=labels)
    report("trained and exported", bittrue.run(result, images)["output"], labels)
    size = result.summary.size
    print(f"agreement with the prepared module: {result.summary.outputs['output'].top1_agreement:.2%}")
    print(f"file size: {size.quantized_bytes / size.float_bytes:.1%} of float")
    result.export(f"mnist.int{bits}.onnx")


if __name__ == "__main__":
    main(*sys.argv[1:])

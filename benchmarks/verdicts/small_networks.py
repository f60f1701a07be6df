"""Small networks that are trained in seconds and cached, for cases that have no published model."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.subjects import CACHE

Pairs = tuple[np.ndarray, np.ndarray]


def trained(
    name: str,
    build: Callable[[], nn.Module],
    pairs: Callable[[], Pairs],
    steps: int,
    *,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = nn.functional.mse_loss,
    batch: int = 16,
    example: np.ndarray | None = None,
    wrap: Callable[[nn.Module], nn.Module] = lambda network: network,
) -> Path:
    """The ONNX file of `wrap(network)`, with the shape of `example`, or else of one training sample."""
    if (path := CACHE / f"verdict-{name.lower().replace(' ', '-')}.onnx").exists():
        return path
    torch.manual_seed(0)
    network, (inputs, targets) = build(), map(torch.as_tensor, pairs())
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for rows in torch.randint(len(inputs), (steps, batch)):
        optimizer.zero_grad()
        loss(network(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        schedule.step()
    CACHE.mkdir(exist_ok=True)
    sample = inputs[:1] if example is None else torch.as_tensor(example)
    torch.onnx.export(wrap(network).eval(), (sample,), path, input_names=["x"], output_names=["y"], dynamo=False)
    return path


def _rectified(layers: list[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def dense(*widths: int) -> nn.Sequential:
    return _rectified([*map(nn.Linear, widths, widths[1:])])


def convolutions(*widths: int) -> nn.Sequential:
    return _rectified([nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths)])


class Restorer(nn.Module):
    """Adds a correction to the picture, which is enlarged by `scale`."""

    def __init__(self, channels: int, scale: int = 1) -> None:
        super().__init__()
        self.body, self.scale = convolutions(channels, 16, 16, 16, channels * scale**2), scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        correction = self.body(x - 0.5)
        if self.scale == 1:
            return x + correction
        enlarged = nn.functional.interpolate(x, scale_factor=self.scale, mode="bilinear")
        return enlarged + nn.functional.pixel_shuffle(correction, self.scale)


class ErrorScore(nn.Module):
    def __init__(self, autoencoder: nn.Module) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.autoencoder(x) - x).abs().mean(dim=1, keepdim=True)


class LineReader(nn.Module):
    """[sample, 1, 28, width] to [sample, frame, 11] of logits, with the blank first."""

    def __init__(self) -> None:
        super().__init__()
        self.columns = nn.Sequential(
            nn.Conv2d(1, 12, 5, 2, 2), nn.ReLU(), nn.Conv2d(12, 24, 3, 2, 1), nn.ReLU(), nn.Flatten(1, 2)
        )
        self.frames = nn.Sequential(nn.Conv1d(24 * 7, 48, 5, padding=2), nn.ReLU())
        self.symbols = nn.Linear(48, 11)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.symbols(self.frames(self.columns(x)).transpose(1, 2))


def ctc_loss(logits: torch.Tensor, symbols: torch.Tensor) -> torch.Tensor:
    lengths = [(len(symbols[0]) if one is symbols else logits.shape[1],) * len(one) for one in (logits, symbols)]
    return nn.functional.ctc_loss(logits.log_softmax(-1).transpose(0, 1), symbols, *lengths)


class Masker(nn.Module):
    """Masks a waveform in a learned basis, as Conv-TasNet does."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(1, 64, 64, 32, bias=False), nn.ConvTranspose1d(64, 1, 64, 32, bias=False)
        self.mask = _rectified([nn.Conv1d(*pair, 5, padding=2) for pair in ((64, 24), (24, 24), (24, 64))])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        basis = self.encoder(x)
        return self.decoder(basis * self.mask(basis.abs()).sigmoid())


def _strided(*widths: int, strides: tuple[int, ...]) -> nn.Sequential:
    layers = [
        nn.Conv2d(one, other, 3, stride, 1) for one, other, stride in zip(widths, widths[1:], strides, strict=False)
    ]
    return nn.Sequential(*[part for one in layers for part in (one, nn.BatchNorm2d(one.out_channels), nn.SiLU())])


def map_network(channels: int) -> nn.Sequential:
    """Gives maps at a stride of two."""
    body = _strided(1, 12, 24, 32, 32, 32, strides=(2, 2, 1, 2, 1))
    return nn.Sequential(
        body, nn.Upsample(scale_factor=4), _strided(32, 12, strides=(1,)), nn.Conv2d(12, channels, 3, 1, 1)
    )


def point_network(points: int) -> nn.Sequential:
    body = _strided(1, 12, 24, 32, 32, strides=(2, 2, 2, 2))
    return nn.Sequential(body, nn.Flatten(), dense(512, 96, 2 * points), nn.Unflatten(1, (points, 2)))


class SmallYolo(nn.Module):
    """For 64 pixels. Gives [sample, box + 10 logits + 8 coefficients, cell], and the masks' prototypes."""

    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = _strided(1, 12, 16, strides=(2, 1)), _strided(16, 32, 48, 48, 48, strides=(2, 2, 1, 1))
        self.head, self.prototypes = nn.Conv2d(48, 22, 1), nn.Conv2d(16, 8, 3, 1, 1)
        nn.init.constant_(self.head.bias[4:14], -4)
        self.register_buffer("cells", torch.cartesian_prod(*[torch.arange(8.0)] * 2).flip(1).T + 0.5)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        raw = self.head(self.coarse(fine := self.fine(x))).flatten(2)
        return torch.cat([8 * (raw[:, :2] + self.cells), 16 * raw[:, 2:4].exp(), raw[:, 4:]], 1), self.prototypes(fine)


def yolo_loss(outputs: tuple[torch.Tensor, torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
    """A target is [cell, centre and size + class + mask of 32 x 32], with the class -1 for the background."""
    rows, is_object = outputs[0].transpose(1, 2), targets[..., 4] >= 0
    classes = nn.functional.one_hot(targets[..., 4].long() + 1, 11)[..., 1:].float()
    found, truth = rows[is_object], targets[is_object].float()
    masks = torch.einsum("ok,okp->op", found[:, 14:], outputs[1].flatten(2)[is_object.nonzero()[:, 0]])
    pixels = 2 * torch.cartesian_prod(*[torch.arange(32.0)] * 2).flip(1) + 1
    inside = ((pixels - truth[:, None, :2]).abs() <= truth[:, None, 2:4] / 2).all(dim=2)
    entropy = nn.functional.binary_cross_entropy_with_logits
    scores = entropy(rows[..., 4:14], classes, reduction="sum") / len(found)
    return scores + (found[:, :4] - truth[:, :4]).abs().mean() / 2 + entropy(masks[inside], truth[:, 5:][inside])


class YoloExport(nn.Module):
    """The outputs as YOLOv8's export has them."""

    def __init__(self, network: SmallYolo, *, with_masks: bool) -> None:
        super().__init__()
        self.network, self.with_masks = network, with_masks

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows, prototypes = self.network(x)
        parts = [rows[:, :4], rows[:, 4:14].sigmoid()]
        return (torch.cat([*parts, rows[:, 14:]], 1), prototypes) if self.with_masks else (torch.cat(parts, 1),)

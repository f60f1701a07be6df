"""Quantization-aware training on MNIST: the plain loop with no option, and a tuned one beside torchao's."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import bittrue
import bittrue.torch
from benchmarks.pages import Row
from benchmarks.subjects import CORPUS

SETTINGS = {"w2a8": (2, 8), "w4a4": (4, 4)}  # the bits of weights and activations, in all layers
SEEDS = (0, 1, 2)
BATCH, CALIBRATION = 64, 256
FLOAT_EPOCHS, FLOAT_RATE = 6, 1e-2
EPOCHS, RATE = 3, 5e-3
TIMED_STEPS = 24
PLAIN_SEEDS, PLAIN_EPOCHS, PLAIN_RATE = (0, 1, 2, 3), 4, 1e-3


@functools.cache
def digits(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    data = np.load(CORPUS / f"data/mnist/{name}.npz")
    return torch.tensor(data["x"]).reshape(-1, 1, 28, 28) / 255, torch.tensor(data["y"]).long()


def network() -> nn.Module:
    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = unit(1, 16, 3, 2)
    for inputs, outputs, stride in ((16, 32, 2), (32, 32, 1), (32, 64, 2)):
        layers += unit(inputs, inputs, 3, stride, inputs) + unit(inputs, outputs, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Transformer(nn.Module):
    """Two blocks, on sixteen patches of seven pixels a side."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, width, 7, 7), nn.Parameter(0.1 * torch.randn(16, width))
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.blocks(tokens)).mean(1))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.feed(x)


NETWORKS = {"depthwise CNN": network, "transformer": Transformer}


def step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: torch.Tensor) -> None:
    images, labels = digits("train_6000")
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
    optimizer.step()


def batches(epochs: int) -> list[torch.Tensor]:
    return [rows for _ in range(epochs) for rows in torch.randperm(6000).split(BATCH) if len(rows) == BATCH]


def train(model: nn.Module, epochs: int, rate: float, before_last_epoch: Callable[[], None] = lambda: None) -> None:
    optimizer, all_rows = torch.optim.Adam(model.parameters(), rate), batches(epochs)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(all_rows))
    for at, rows in enumerate(all_rows):
        if at == len(all_rows) // epochs * (epochs - 1):
            before_last_epoch()
        step(model, optimizer, rows)
        schedule.step()


@functools.cache
def float_model(seed: int, kind: str = "depthwise CNN") -> nn.Module:
    torch.manual_seed(seed)
    train(model := NETWORKS[kind](), FLOAT_EPOCHS, FLOAT_RATE)
    return model.eval()


def top1(scores: np.ndarray) -> float:
    return 100 * float(np.mean(scores.argmax(1) == digits("test_2000")[1].numpy()))


@torch.no_grad()
def module_top1(model: nn.Module) -> float:
    return top1(torch.cat([model(part) for part in digits("test_2000")[0].split(250)]).numpy())


def file_top1(prepared: nn.Module) -> float:
    return top1(bittrue.run(bittrue.torch.convert(prepared), digits("test_2000")[0])["output"])


def with_bittrue(model: nn.Module, weights: int, activations: int) -> tuple[float, float, nn.Module]:
    """Top-1 of the converted file before and after training, and the module as it trained."""
    images = digits("train_6000")[0]
    formats = {"weights": f"int{weights}", "activations": f"int{activations}"}
    prepared = bittrue.torch.prepare_qat(model, images[:CALIBRATION], target="onnxruntime", **formats)
    before, untrained = file_top1(prepared), copy.deepcopy(prepared).train()
    train(prepared.train(), EPOCHS, RATE)
    prepared.estimate_batch_norm(images[rows] for rows in batches(1)[:30])
    return before, file_top1(prepared), untrained


def with_torchao(model: nn.Module, weights: int, activations: int) -> tuple[float, float, nn.Module]:
    """Its PT2E flow, with ranges and batch norms frozen for the last epoch, as its tutorial advises."""
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationConfig, QuantizationSpec, x86_inductor_quantizer

    fake = pt2e.FusedMovingAvgObsFakeQuantize
    activation = QuantizationSpec(
        torch.uint8, fake.with_args(eps=2**-12), 0, 2**activations - 1, qscheme=torch.per_tensor_affine
    )
    weight = QuantizationSpec(
        torch.int8,
        fake.with_args(observer=pt2e.MovingAveragePerChannelMinMaxObserver, eps=2**-12),
        -(2 ** (weights - 1)),
        2 ** (weights - 1) - 1,
        qscheme=torch.per_channel_symmetric,
        ch_axis=0,
    )
    quantizer = x86_inductor_quantizer.X86InductorQuantizer()
    quantizer.set_global(QuantizationConfig(activation, activation, weight, None, is_qat=True))
    images = digits("train_6000")[0]
    shapes = [{0: torch.export.Dim.AUTO}]
    exported = torch.export.export(copy.deepcopy(model).train(), (images[:BATCH],), dynamic_shapes=shapes).module()
    prepared = quantize_pt2e.prepare_qat_pt2e(exported, quantizer)

    def converted_top1() -> float:
        return module_top1(pt2e.move_exported_model_to_eval(quantize_pt2e.convert_pt2e(copy.deepcopy(prepared))))

    def freeze() -> None:
        prepared.apply(pt2e.disable_observer)
        pt2e.move_exported_model_to_eval(prepared)

    with torch.no_grad():
        pt2e.move_exported_model_to_eval(prepared)(images[:CALIBRATION])
    before, untrained = converted_top1(), copy.deepcopy(pt2e.move_exported_model_to_train(prepared))
    train(prepared, EPOCHS, RATE, freeze)
    return before, converted_top1(), untrained


def step_seconds(models: list[nn.Module]) -> list[float]:
    """The median CPU time of each model's training step, taken in turns."""
    optimizers, times = [torch.optim.Adam(model.parameters(), RATE) for model in models], [[] for _ in models]
    for rows in batches(1)[:TIMED_STEPS]:
        for model, optimizer, own in zip(models, optimizers, times, strict=True):
            started = time.thread_time()
            step(model, optimizer, rows)
            own.append(time.thread_time() - started)
    return [*map(statistics.median, times)]


def beside_torchao(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    torch.set_num_threads(1)
    weights, activations = SETTINGS[name]
    tools, runs, floats, costs = {"Bittrue": with_bittrue, "torchao": with_torchao}, [], [], []
    for seed in SEEDS:
        model, results = float_model(seed), []
        for run in tools.values():
            torch.manual_seed(seed)
            results.append(run(model, weights, activations))
        plain, *simulated = step_seconds([copy.deepcopy(model).train(), *(result[2] for result in results)])
        runs.append(results)
        floats.append(module_top1(model))
        costs.append([seconds / plain for seconds in simulated])
    for at, tool in enumerate(tools):
        before, after = ([results[at][column] for results in runs] for column in (0, 1))
        yield {
            "Weights, activations": f"{weights}, {activations}" * (at == 0),
            "Float": _listed(floats) * (at == 0),
            "Tool": tool,
            "Calibrated": _listed(before),
            "Trained": _listed(after),
            "Loss won back": f"{(sum(after) - sum(before)) / (sum(floats) - sum(before)):.0%}",
            "Step over float's": f"{statistics.median(cost[at] for cost in costs):.2f}",
        }


def plain_loop(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    torch.set_num_threads(1)
    images, figures, costs = digits("train_6000")[0], [], []
    for seed in PLAIN_SEEDS:
        model = float_model(seed, name)
        prepared = bittrue.torch.prepare_qat(model, images[:CALIBRATION], target="onnxruntime", weights="int2")
        before = file_top1(prepared)
        torch.manual_seed(seed)
        train(prepared.train(), PLAIN_EPOCHS, PLAIN_RATE)
        figures.append((module_top1(model), before, file_top1(prepared)))
        plain, simulated = step_seconds([copy.deepcopy(model).train(), prepared])
        costs.append(simulated / plain)
    floats, calibrated, trained = map(list, zip(*figures, strict=True))
    yield {
        "Model": name,
        "Float": _listed(floats),
        "Calibrated": _listed(calibrated),
        "Trained": _listed(trained),
        "Loss won back": f"{(sum(trained) - sum(calibrated)) / (sum(floats) - sum(calibrated)):.0%}",
        "Step over float's": f"{statistics.median(costs):.2f}",
    }


def _listed(figures: list[float]) -> str:
    return ", ".join(f"{figure:.1f}" for figure in figures)

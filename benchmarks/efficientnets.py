"""Export timm's MobileNetV3 and EfficientNet-B0 to ONNX. The layers' sizes follow from the weights."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

NAMES = {"mobilenet-v3": "timm/mobilenetv3_large_100.ra_in1k", "efficientnet": "timm/efficientnet_b0.ra_in1k"}
_STRIDES = (1, 2, 2, 2, 1, 2, 1)  # of each stage's first block, in both networks
_RELU_STAGES = 3  # of MobileNetV3


class Network(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.weights, self.is_v3 = load_file(hf_hub_download(NAMES[name], "model.safetensors")), name == "mobilenet-v3"

    def convolve(self, x: torch.Tensor, name: str, norm: str = "", stride: int = 1) -> torch.Tensor:
        kernel, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        outputs, inputs, side, _ = map(int, kernel.shape)
        x = functional.conv2d(x, kernel, bias, stride, side // 2, groups=outputs if inputs == 1 else 1)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(self.weights[f"{norm}.{part}"] for part in parts)) if norm else x

    def block(self, x: torch.Tensor, name: str, stride: int, activation: Callable) -> torch.Tensor:
        if f"{name}.conv.weight" in self.weights:
            return activation(self.convolve(x, f"{name}.conv", f"{name}.bn1"))
        expands, norms = f"{name}.conv_pwl.weight" in self.weights, (f"{name}.bn{number}" for number in (1, 2, 3))
        y = activation(self.convolve(x, f"{name}.conv_pw", next(norms))) if expands else x
        y = activation(self.convolve(y, f"{name}.conv_dw", next(norms), stride))
        if f"{name}.se.conv_reduce.weight" in self.weights:
            inner, gate = (functional.relu, functional.hardsigmoid) if self.is_v3 else (functional.silu, torch.sigmoid)
            squeezed = inner(self.convolve(y.mean((2, 3), keepdim=True), f"{name}.se.conv_reduce"))
            y = y * gate(self.convolve(squeezed, f"{name}.se.conv_expand"))
        y = self.convolve(y, f"{name}.conv_pw{'l' * expands}", next(norms))
        return y + x if y.shape == x.shape else y

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        smooth = functional.hardswish if self.is_v3 else functional.silu
        x = smooth(self.convolve(x, "conv_stem", "bn1", 2))
        for stage, index in sorted({(*key.split(".")[1:3],) for key in self.weights if key.startswith("blocks")}):
            activation = functional.relu if self.is_v3 and int(stage) < _RELU_STAGES else smooth
            x = self.block(x, f"blocks.{stage}.{index}", _STRIDES[int(stage)] if index == "0" else 1, activation)
        if self.is_v3:
            x = smooth(self.convolve(functional.adaptive_avg_pool2d(x, 1), "conv_head"))
        else:
            x = functional.adaptive_avg_pool2d(smooth(self.convolve(x, "conv_head", "bn2")), 1)
        return functional.linear(x.flatten(1), self.weights["classifier.weight"], self.weights["classifier.bias"])


if __name__ == "__main__":
    names = {"input_names": ["input"], "output_names": ["logits"]}
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(Network(sys.argv[1]).eval(), example, Path(sys.argv[2]), **names, opset_version=17, dynamo=False)

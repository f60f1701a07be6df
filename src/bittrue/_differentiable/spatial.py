"""Convolution, pooling, resizing and padding, with ONNX's semantics."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_SAMPLINGS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def covers(op_type: str, attributes: Mapping[str, Any]) -> bool:
    """Whether the functions here implement these attributes."""
    if op_type == "Resize":
        plain = not attributes.get("antialias") and attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        sampling = attributes.get("coordinate_transformation_mode", "half_pixel")
        return plain and sampling in _SAMPLINGS and attributes.get("mode") != "cubic"
    if op_type == "ConvTranspose":
        return "output_shape" not in attributes and attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return op_type != "AveragePool" or max(attributes.get("dilations", [1])) == 1


def _sides(x: Tensor, kernel: Sequence[int], attributes: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    rank, mode = len(kernel), attributes.get("auto_pad", "NOTSET")
    pads = attributes.get("pads") or [0] * 2 * rank
    if not mode.startswith("SAME"):
        return list(zip(pads[:rank], pads[rank:], strict=True))
    totals = [
        max(0, (-(-size // stride) - 1) * stride + reach - size) for size, stride, reach in _axes(x, kernel, attributes)
    ]
    return [(total // 2, total - total // 2)[:: 1 if mode == "SAME_UPPER" else -1] for total in totals]  # type: ignore[misc]


def _axes(x: Tensor, kernel: Sequence[int], attributes: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    """The size, the stride and the kernel's reach on each spatial axis."""
    strides, dilations = (attributes.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    return [(x.shape[2 + axis], strides[axis], (size - 1) * dilations[axis] + 1) for axis, size in enumerate(kernel)]


def _padded(x: Tensor, sides: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    flat = [side for pair in reversed(sides) for side in pair]
    for part in ([max(side, 0) for side in flat], [min(side, 0) for side in flat]):  # a crop may reach into the padding
        x = functional.pad(x, part, value=value) if any(part) else x
    return x


def convolution(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any) -> Tensor:
    sides = _sides(x, weights.shape[2:], attributes)
    even = [min(pair) for pair in sides]
    x = _padded(x, [(before - both, after - both) for (before, after), both in zip(sides, even, strict=True)])
    run = getattr(functional, f"conv{len(sides)}d")
    return run(x, weights, bias, attributes.get("strides", 1), even, attributes.get("dilations", 1), group)  # type: ignore[no-any-return]


def transposed_convolution(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any
) -> Tensor:
    sides, run = _sides(x, weights.shape[2:], attributes), getattr(functional, f"conv_transpose{x.ndim - 2}d")
    strides, dilations = attributes.get("strides", 1), attributes.get("dilations", 1)
    whole = run(x, weights, bias, strides, 0, attributes.get("output_padding") or 0, group, dilations)
    return _padded(whole, [(-before, -after) for before, after in sides])


def _overhang(x: Tensor, sides: Sequence[tuple[int, int]], attributes: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The extra padding for `ceil_mode`. The last window must still start before the padding at the end."""
    extra = []
    for (size, stride, reach), (before, after) in zip(
        _axes(x, attributes["kernel_shape"], attributes), sides, strict=True
    ):
        missing = -(size + before + after - reach) % stride if attributes.get("ceil_mode") else 0
        extra.append((0, missing if after + missing < reach else 0))
    return extra


def max_pool(x: Tensor, **attributes: Any) -> Tensor:
    kernel = attributes["kernel_shape"]
    sides, run = _sides(x, kernel, attributes), getattr(functional, f"max_pool{len(kernel)}d")
    padded = _padded(_padded(x, sides, -torch.inf), _overhang(x, sides, attributes), -torch.inf)
    return run(padded, kernel, attributes.get("strides", 1), 0, attributes.get("dilations", 1))  # type: ignore[no-any-return]


def average_pool(x: Tensor, **attributes: Any) -> Tensor:
    kernel = attributes["kernel_shape"]
    sides, run = _sides(x, kernel, attributes), getattr(functional, f"avg_pool{len(kernel)}d")

    def pooled(images: Tensor, fill: float) -> Any:
        return run(
            _padded(_padded(images, sides, fill), _overhang(x, sides, attributes)), kernel, attributes.get("strides", 1)
        )

    ones = torch.ones((1, 1, *x.shape[2:]), dtype=x.dtype, device=x.device)
    return pooled(x, 0) / pooled(ones, attributes.get("count_include_pad", 0))  # type: ignore[no-any-return]


def resize(
    x: Tensor, _: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None, **attributes: Any
) -> Tensor:
    sampling = attributes.get("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get("nearest_mode", "round_prefer_floor")
    for at, axis in enumerate(attributes.get("axes") or range(x.ndim)):
        old = x.shape[axis]
        if sizes is not None and sizes.numel():
            new, scale = int(sizes[at]), int(sizes[at]) / old
        else:
            assert scales is not None
            new, scale = int(old * scales[at]), float(scales[at])
        if scale == 1:
            continue
        places = torch.arange(new, device=x.device, dtype=torch.float32)
        if sampling == "align_corners":
            places = places * (old - 1) / max(new - 1, 1)
        elif sampling == "asymmetric":
            places = places / scale
        elif new > 1 or sampling == "half_pixel":
            places = (places + 0.5) / scale - 0.5
        places = places.clamp(0, old - 1)
        if attributes.get("mode", "nearest") == "nearest":
            places = places + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
            x = x.index_select(
                axis, (places.floor() if rounding in ("floor", "round_prefer_ceil") else places.ceil()).long()
            )
        else:
            lower, upper = (x.index_select(axis, index.long()) for index in (places.floor(), places.ceil()))
            x = torch.lerp(lower, upper, places.frac().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)))
    return x


def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    sides = [(0, 0)] * x.ndim
    for axis, (before, after) in zip(
        range(x.ndim) if axes is None else axes.tolist(), pads.reshape(2, -1).T.tolist(), strict=True
    ):
        sides[axis] = (before, after)
    if mode == "constant":
        return _padded(x, sides, 0 if value is None else value.item())
    for axis, pair in enumerate(sides):
        places = torch.arange(x.shape[axis], device=x.device, dtype=torch.float32)[None]
        x = x.index_select(axis, functional.pad(places, pair, _PAD_MODES[mode])[0].long())
    return x


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)  # type: ignore[no-untyped-call]
    return functional.pixel_shuffle(x, blocksize)

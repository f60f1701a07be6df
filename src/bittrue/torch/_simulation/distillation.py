"""Knowledge distillation, with the float module as the teacher."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bittrue._differentiable.fake import widened
from bittrue._readers.pytorch.module import leaves_with_paths
from bittrue._support.errors import InputError


@dataclass
class Distillation:
    """The loss is the outputs' noise-to-signal ratio, which suits any task and needs no temperature."""

    teacher: nn.Module
    weight: float
    loss: Tensor | None = None  # of the latest call in training mode

    def __post_init__(self) -> None:
        self.teacher.requires_grad_(False).eval()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loss": None}  # a tensor within a graph cannot be copied

    def compare(self, outputs: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Compute `loss` against the teacher. It is added to a loss that the model returns, as Hugging Face's do."""
        with torch.no_grad():
            wanted = _by_path(self.teacher(*arguments, **keywords))
        found = _by_path(outputs)
        if found and wanted and found.keys().isdisjoint(wanted):  # training has added auxiliary outputs
            found = dict(zip(wanted, found.values(), strict=False))
        pairs = [(found[path], one) for path, one in wanted.items() if path in found and found[path].shape == one.shape]
        if not pairs:
            raise InputError("The module has no output in training that it also has in eval mode. Drop distill.")
        self.loss = self.weight / len(pairs) * sum(_noise_ratio(*pair) for pair in pairs)  # type: ignore[assignment]
        if isinstance(outputs, MutableMapping) and outputs.get("loss") is not None:
            outputs["loss"] = outputs["loss"] + self.loss


def _by_path(outputs: Any) -> dict[Any, Tensor]:
    leaves = leaves_with_paths(outputs)
    return {path: one for path, one in leaves if isinstance(one, Tensor) and one.is_floating_point() and one.ndim}


def _noise_ratio(found: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = widened(found), widened(wanted)
    signal = wanted.var(correction=0) if wanted.numel() > 1 else wanted.square().sum()
    return (found - wanted).square().mean() / signal.clamp(min=torch.finfo(signal.dtype).eps)

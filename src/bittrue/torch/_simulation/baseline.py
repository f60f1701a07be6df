"""The float model and the calibrated one that training began with, against which `convert` checks its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import onnx
import onnx_ir as ir
import torch

from bittrue._backends.backend import Backend
from bittrue._execution.session import Session
from bittrue._graph.core.protos import from_proto
from bittrue._graph.core.serial import is_huge, to_bytes
from bittrue._plan.plan import State

_LEAST_COSINE = 0.5  # unrelated weights have about none, and fine-tuned ones nearly one


@dataclass(frozen=True)
class Baseline:
    """Deep copies of the module share it."""

    float_graph: bytes = field(repr=False)
    calibrated_graph: bytes = field(repr=False)

    @staticmethod
    def of(source: ir.Model, state: State, backend: Backend) -> "Baseline | None":
        return None if is_huge(source) else Baseline(to_bytes(source), to_bytes(backend.lower(state)))

    def __deepcopy__(self, _: object) -> Self:
        return self

    def open(self) -> tuple[Session, Session]:
        in_float, calibrated = (
            Session(from_proto(onnx.load_from_string(graph)), "float")
            for graph in (self.float_graph, self.calibrated_graph)
        )
        return in_float, calibrated


@torch.no_grad()
def is_of_another_model(module: torch.nn.Module, checkpoint: Mapping[str, torch.Tensor], prefix: str) -> bool:
    """To resume, people prepare a module with random weights. What that began with says nothing of the training."""
    cosines = [
        float(torch.cosine_similarity(own.flatten().float(), other.to(own.device).flatten().float(), dim=0))
        for name, own in module.named_parameters()
        if (other := checkpoint.get(prefix + name)) is not None
        if own.ndim > 1 and own.shape == other.shape and not own.is_meta and not other.is_meta
    ]
    return bool(cosines) and sum(cosines) / len(cosines) < _LEAST_COSINE

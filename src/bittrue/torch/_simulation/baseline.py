"""The float model and the calibrated one that training began with, against which `convert` checks its result."""

from dataclasses import dataclass, field
from typing import Self

import onnx
import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._execution.session import Session
from bittrue._graph.core.serial import is_huge, to_bytes
from bittrue._plan.plan import State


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
            Session(ir.serde.deserialize_model(onnx.load_from_string(graph)), "float")
            for graph in (self.float_graph, self.calibrated_graph)
        )
        return in_float, calibrated

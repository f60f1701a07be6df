"""The calls that a module makes, and the nodes of the graph that each became."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from bittrue.torch._calls.scopes import Scope

_COPIES = ("clone", "contiguous", "detach", "float", "to", "type_as")


@dataclass
class TracedCall:
    """One call of a PyTorch function."""

    function: str
    path: str  # of the module that makes it
    # For each tensor among its arguments: the number of the call that made it, the name of the model's input that it
    # is, or None if it does not depend on the inputs.
    sources: list[int | str | None]
    gives_one_tensor: bool
    nodes: list[str] = field(default_factory=list)
    result: str | None = None  # its name in the graph

    @property
    def is_identity(self) -> bool:
        """Whether its result, in eval mode, is its first argument."""
        return "dropout" in self.function or self.function in _COPIES


@dataclass(frozen=True)
class Trace:
    calls: list[TracedCall]
    scopes: dict[str, list[Scope]]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]

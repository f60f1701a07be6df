"""Record the outputs of a module's layers with forward hooks."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.utils import _pytree

from bittrue._support.errors import InputError, suggest
from bittrue.torch._assembly.registry import QuantizerContainer
from bittrue.torch._quantizers.quantizer import Quantizer


class Recording(Mapping[str, list[Any]]):
    """Outputs by dotted layer name, oldest first. They are detached copies on the CPU. `record` makes one."""

    __module__ = "bittrue.torch"

    def __init__(self, layers: Mapping[str, nn.Module], max_calls: int | None, max_bytes: int | None) -> None:
        self._records: dict[str, list[Any]] = {name: [] for name in layers}
        self._max_calls, self._max_bytes, self._bytes = max_calls, max_bytes, 0
        self._handles = [layer.register_forward_hook(partial(self._keep, name)) for name, layer in layers.items()]

    def __getitem__(self, name: str) -> list[Any]:
        return self._records[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @property
    def full(self) -> bool:
        """Whether `max_bytes` has stopped the recording."""
        return self._max_bytes is not None and self._bytes > self._max_bytes

    def reset(self) -> None:
        """Forget all records, and go on recording."""
        self._records, self._bytes = {name: [] for name in self._records}, 0

    def remove(self) -> None:
        """Take the hooks off the module. The records stay."""
        for handle in self._handles:
            handle.remove()

    def _keep(self, name: str, _: nn.Module, __: object, output: Any) -> None:
        if len(self._records[name]) == self._max_calls:
            return
        self._bytes += sum(leaf.nbytes for leaf in _pytree.tree_leaves(output) if isinstance(leaf, Tensor))
        if not self.full:
            self._records[name].append(
                _pytree.tree_map_only(Tensor, lambda one: one.detach().to("cpu", copy=True), output)
            )


def record(
    module: nn.Module,
    layers: str | Sequence[str] | None = None,
    *,
    max_calls: int | None = None,
    max_bytes: int | None = None,
) -> Recording:
    """Start to record outputs. In a `with` block, the hooks are removed at its end.

    Args:
        module: A float or a prepared module.
        layers: Name patterns, which may also match containers. By default, every module without children.
        max_calls: Keep only the first so many outputs of each layer.
        max_bytes: Stop when all records together would pass this size.
    """
    if min(max_calls or 0, max_bytes or 0) < 0:
        raise InputError("A limit cannot be negative. Give None for no limit.")
    added = {
        inner
        for part in module.modules()
        if isinstance(part, Quantizer | QuantizerContainer)
        for inner in part.modules()
    }
    known = {name: part for name, part in module.named_modules() if part not in added}
    leaves = {name: part for name, part in known.items() if added.issuperset(part.children())}
    chosen = {} if layers is not None else leaves
    for pattern in [layers] if isinstance(layers, str) else layers or ():
        if not (matches := {name: part for name, part in known.items() if fnmatchcase(name, pattern)}):
            raise InputError(f"No layer matches {pattern!r}. {suggest(pattern, known)}")
        chosen |= matches
    return Recording(chosen, max_calls, max_bytes)

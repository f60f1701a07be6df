"""The summary's rows on the model as C."""

from collections.abc import Iterator

from bittrue._reports.text import bytes_text
from bittrue._writers.c.files import Footprint

_MOST_LAYERS = 16


def footprint_rows(cost: Footprint) -> Iterator[tuple[str, str]]:
    memory = f"{bytes_text(cost.ram_bytes)} of RAM (the arena, with inputs and outputs)"
    yield "As C", f"{bytes_text(cost.flash_bytes)} of flash for constants, {memory}"
    yield "As C", f"{cost.macs:,} multiply-accumulates"
    if cost.instructions is None:
        return
    sizes = f"{bytes_text(cost.code_bytes or 0)} of code, {bytes_text(cost.stack_bytes or 0)} of stack"
    yield "As C", f"on {cost.cpu}: {cost.instructions:,} instructions (not cycles), {sizes}"
    costliest = sorted(enumerate(cost.layers), key=lambda entry: -entry[1].instructions)[:_MOST_LAYERS]
    width = max((len(layer.operator) for _, layer in costliest), default=0)
    yield "Layers", f"{'':<{width + 4}} {'instructions':>12} {'code':>8} {'flash':>8} {'RAM':>8}"
    for number, layer in sorted(costliest, key=lambda entry: entry[0]):
        sizes = " ".join(f"{bytes_text(size):>8}" for size in (layer.code_bytes, layer.flash_bytes, layer.ram_bytes))
        yield "Layers", f"{number:>3} {layer.operator:<{width}} {layer.instructions:>12,} {sizes}"
    if len(cost.layers) > _MOST_LAYERS:
        yield "Layers", f"and {len(cost.layers) - _MOST_LAYERS} with fewer instructions (see --json)"

"""The list of targets."""

from typing import Any

from bittrue._backends.registry import BACKENDS


def targets() -> list[dict[str, Any]]:
    """The runtimes that Bittrue writes for, with their file types, widths and integer operators."""
    return [
        {
            "name": target.name,
            "description": target.description,
            "suffixes": list(target.suffixes),
            "widest_bits": target.widest_bits,
            "kernel_bits": target.kernel_bits,
            "integer_operators": sorted(target.integer_ops),
        }
        for target in (backend.target for backend in BACKENDS.values())
    ]

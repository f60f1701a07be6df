"""The oldest release of LiteRT or TFLite Micro that was seen to run each form of operator in a file.

`make runtime-check ARGS=--survey` measures releases.json on real wheels.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bittrue._support.extras import tflite_schema

TABLE = Path(__file__).with_name("releases.json")


def operator_names(content: bytes) -> list[str]:
    """The name of each operator in a file, builtin or custom."""
    return [name for name, _ in _operators(content)]


def operator_forms(content: bytes) -> set[str]:
    """Each operator with its version, the types of its first inputs, and whether its weights have several scales."""
    return {f"{name} {details}" for name, details in _operators(content)}


def _operators(content: bytes) -> Iterator[tuple[str, str]]:
    schema = tflite_schema()
    model = schema.Model.GetRootAs(content)
    operators, types = (
        {number: name for name, number in vars(table).items() if name.isupper()}
        for table in (schema.BuiltinOperator, schema.TensorType)
    )

    def described(tensor: Any) -> str:
        by_channel = tensor.Quantization() is not None and tensor.Quantization().ScaleLength() > 1
        return f"{types[tensor.Type()].lower()}{'-per-channel' * by_channel}"

    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            code = model.OperatorCodes(operator.OpcodeIndex())
            places = [operator.Inputs(at) for at in range(min(operator.InputsLength(), 2))]
            inputs = [described(graph.Tensors(place)) for place in places if place >= 0]
            builtin = operators.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "UNKNOWN")
            yield (
                (code.CustomCode() or b"").decode(errors="replace") or builtin,
                " ".join([f"v{code.Version()}", *inputs]),
            )


def oldest_release(content: bytes, runtime: str) -> str | None:
    """The oldest release that runs all of the file's operators. An unsurveyed form needs the newest."""
    by_release: dict[str, list[str]] = json.loads(TABLE.read_text(encoding="utf-8")).get(runtime, {})
    missing = operator_forms(content)
    for release, forms in by_release.items():
        missing -= set(forms)
        if not missing:
            return release
    return next(reversed(by_release), None)

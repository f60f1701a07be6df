"""The names that the source, the header and the self-test share."""

import re
from collections.abc import Sequence

from bittrue._device.program.program import Port, Program
from bittrue._writers.c.syntax import type_name


class Interface:
    def __init__(self, program: Program, stem: str) -> None:
        name = re.sub(r"[^A-Za-z0-9_]", "_", stem)
        self.program, self.include = program, f'#include "{stem}.h"'
        self.name = name if name[0].isalpha() else f"model_{name}"
        self.prefix = self.name.upper()
        self.inputs, self.outputs = _labelled("input", program.inputs), _labelled("output", program.outputs)
        self.ports = self.inputs | self.outputs
        parameters = [
            f"{'const ' * (label in self.inputs)}{type_name(port.tensor.dtype)} *{label}"
            for label, port in self.ports.items()
        ]
        self.run_signature = f"void {self.name}_run({', '.join(parameters)}, void *arena)"
        self.reset_signature = f"void {self.name}_reset(void *arena)"


def _labelled(side: str, ports: Sequence[Port]) -> dict[str, Port]:
    return {side if len(ports) == 1 else f"{side}{at}": port for at, port in enumerate(ports)}

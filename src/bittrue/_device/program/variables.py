"""Turn the inputs and outputs that stand for a model's variables into variables of the program."""

from dataclasses import replace

import onnx_ir as ir

from bittrue._device.ops.variables import AssignVariable, ReadVariable
from bittrue._device.program.program import Program
from bittrue._graph.core.access import name_of
from bittrue._graph.core.variables import initial_value, variable_name, variable_state_map


def with_variables(program: Program, graph: ir.Graph) -> Program:
    """Read each variable as late, and assign it as early, as possible, which keeps its copies short-lived."""
    ports = {port.name: port for port in (*program.inputs, *program.outputs)}
    state_map, ops = variable_state_map(port.name for port in program.outputs), list(program.ops)
    initial_values = {name_of(value): initial_value(value) for value in graph.inputs}
    for output, name in state_map.items():
        current, following, initial = ports[name].tensor, ports[output].tensor, initial_values[name]
        read_at = next((at for at, op in enumerate(ops) if current in op.inputs), None)
        if read_at is None:  # its operator holds the state itself
            continue
        variable = replace(current, name=variable_name(name), variable=True)
        codes = None if initial is None else current.qparams.quantize(ports[name].to_device(initial))
        ops.insert(read_at, ReadVariable(name, (variable,), (current,), codes))
        naming = next(op for op in ops if following in op.outputs)
        ready_at = max(at for at, op in enumerate(ops) if at == read_at or naming.inputs[0] in op.outputs)
        ops.insert(ready_at + 1, AssignVariable(output, (naming.inputs[0], variable), (), codes))
    inputs = tuple(port for port in program.inputs if port.name not in state_map.values())
    outputs = tuple(port for port in program.outputs if port.name not in state_map)
    return replace(program, inputs=inputs, outputs=outputs, ops=tuple(ops))

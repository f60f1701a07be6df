"""Oracles for the integer targets: the real interpreters, and the C compiled by the real compiler."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITIZED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def litert(content, reference_kernels=False):
    kernels = OpResolverType.BUILTIN_REF if reference_kernels else OpResolverType.AUTO
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    return interpreter


def on_litert(content, inputs, reference_kernels=False):
    """Inputs and outputs are lists of arrays, with samples along axis 0."""
    interpreter, rows = litert(content, reference_kernels), []
    for sample in zip(*inputs, strict=True):
        for details, array in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(details["index"], array.reshape(details["shape"]))
        interpreter.invoke()
        rows.append([interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()])
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def real_outputs(content, inputs, shape=None):
    """As `on_litert`, with real values in and out. `shape` resizes the one input."""
    interpreter, rows = litert(content), []
    if shape:
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape, strict=True)
        interpreter.allocate_tensors()
    for sample in zip(*inputs, strict=True):
        for port, array in zip(interpreter.get_input_details(), sample, strict=True):
            if scale := port["quantization"][0]:
                ends = np.iinfo(port["dtype"])
                array = np.clip(np.rint(array / scale) + port["quantization"][1], ends.min, ends.max)
            interpreter.set_tensor(port["index"], array.astype(port["dtype"]).reshape(port["shape"]))
        interpreter.invoke()
        found = [
            (interpreter.get_tensor(port["index"]), *port["quantization"]) for port in interpreter.get_output_details()
        ]
        rows.append([(codes.astype(float) - zero_point) * (scale or 1) for codes, scale, zero_point in found])
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def tflite_bytes(result):
    with tempfile.TemporaryDirectory() as folder:
        result.export(path := Path(folder, "model.tflite"))
        return path.read_bytes()


def tflite_kinds(content):
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    names = {number: name for name, number in vars(schema.BuiltinOperator).items()}
    return [names[model.operatorCodes[op.opcodeIndex].builtinCode] for op in model.subgraphs[0].operators]


def micro(content):
    return pytest.importorskip("tflite_micro.python.tflite_micro.runtime").Interpreter.from_bytes(
        content, arena_size=1 << 23
    )


def on_micro(content, inputs, outputs=1):
    interpreter, rows = micro(content), []
    for sample in zip(*inputs, strict=True):
        for index, array in enumerate(sample):
            interpreter.set_input(array.reshape(interpreter.get_input_details(index)["shape"]), index)
        interpreter.invoke()
        rows.append([interpreter.get_output(index).copy() for index in range(outputs)])
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def header_values(source):
    text = source.with_suffix(".h").read_text()
    return {
        name: float(value) for name, value in re.findall(r"#define [A-Z]+_(\w+) ([-+.e\d]+)f?$", text, re.MULTILINE)
    }


def as_c(source, inputs, flags=SANITIZED):
    """Every array is a heap block of just its size, so that the sanitizer sees any overrun."""
    name, header = source.stem, source.with_suffix(".h").read_text()
    ports = re.findall(r"(const )?(int\d+)_t \*(\w+)", re.search(rf"void {name}_run\(.*", header)[0])
    sizes = {port: f"{name.upper()}_{port.upper()}_SIZE" for *_, port in ports}
    blocks = "".join(f"{kind}_t *{port} = malloc(sizeof *{port} * {sizes[port]});" for _, kind, port in ports)
    reads = " && ".join(f"fread({port}, sizeof *{port}, {sizes[port]}, stdin)" for const, _, port in ports if const)
    writes = "".join(f"fwrite({port}, sizeof *{port}, {sizes[port]}, stdout);" for const, _, port in ports if not const)
    reset = f"{name}_reset(arena);" if f"{name}_reset(" in header else ""
    driver, program = source.with_name("driver.c"), source.with_name("driver")
    driver.write_text(
        f"""#include <stdio.h>\n#include <stdlib.h>\n#include "{name}.h"
        int main(void) {{ {blocks} void *arena = malloc({name.upper()}_ARENA_BYTES); {reset}
        while ({reads}) {{ {name}_run({", ".join(sizes)}, arena); {writes} }}
        {"".join(f"free({port});" for port in sizes)} free(arena); return 0; }}\n"""
    )
    call(["cc", *STRICT, *flags, driver, source, "-o", program])
    raw = call([program], b"".join(array.tobytes() for sample in zip(*inputs, strict=True) for array in sample))
    counts = header_values(source)
    record = [(port, kind, (int(counts[f"{port.upper()}_SIZE"]),)) for const, kind, port in ports if not const]
    return [np.frombuffer(raw, record)[port] for port, *_ in record]


def call(command, given=None):
    done = subprocess.run(command, input=given, capture_output=True, timeout=240)
    assert done.returncode == 0, (done.stdout[-300:], done.stderr.decode()[:3000])
    return done.stdout


def differing(first, second):
    return sum(int(np.count_nonzero(a.ravel() != b.ravel())) for a, b in zip(first, second, strict=True))


def program_of(result):
    return result._backend.runtime.program(result._state)


def run_with(source, body, given=b""):
    """Compile `body` as a main function that has an arena, and return what it writes."""
    driver, program = source.with_name("own.c"), source.with_name("own")
    driver.write_text(
        f"""#include <stdio.h>\n#include <stdlib.h>\n#include "{source.stem}.h"
        static NET_DEFINE_ARENA(arena);
        {body}\n"""
    )
    call(["cc", *STRICT, *SANITIZED, driver, source, "-o", program])
    return call([program], given)

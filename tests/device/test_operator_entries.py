"""An operator that is added only by entries reaches the executor, TFLite and C, also with several outputs or state."""

import copy
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from devices import SANITIZED, STRICT, as_c, call, differing, needs_compiler, on_micro, program_of
from support import build, normal, sqnr, weights

import bittrue
from bittrue._backends.device_common.formats import lowered_operators
from bittrue._backends.registry import BACKENDS
from bittrue._device.ops import LOWERINGS
from bittrue._device.ops import elementwise as integer_family
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.builder import OpLowering
from bittrue._device.program.executor import Executor, execute
from bittrue._device.program.layout import View, permuted
from bittrue._device.program.operation import Computation, Op, Requantize, Tensor
from bittrue._device.program.program import Port, Program
from bittrue._device.program.support import PROGRAM_OPS
from bittrue._graph.core.access import name_of, static_shape
from bittrue._numerics.fixed_point import Scaling
from bittrue._numerics.formats import Format, QParams
from bittrue._writers.c.files import write_c
from bittrue._writers.c.ops import KERNELS
from bittrue._writers.c.ops import elementwise as c_family
from bittrue._writers.c.syntax import loop
from bittrue._writers.tflite import tflite_bytes
from bittrue._writers.tflite.ops import WRITERS
from bittrue._writers.tflite.ops import elementwise as tflite_family
from bittrue._writers.tflite.writer import Entry

GUIDE = Path(__file__).parents[2] / "docs/contributing/add-an-operator.md"


def add_entries(monkeypatch, lowerings, writers, kernels):
    for table, entries in ((LOWERINGS, lowerings), (WRITERS, writers), (KERNELS, kernels)):
        for key, entry in entries.items():
            monkeypatch.setitem(table, key, entry)
    backend = BACKENDS["tflite-micro"]
    target = copy.copy(backend.target)  # its operators were listed on import
    vars(target)["integer_ops"] = lowered_operators(target.suffixes)
    for part in (backend, backend.runtime):
        monkeypatch.setattr(part, "target", target)


def guide_entries():
    """Each block of the guide runs with the names of the file that it belongs in."""
    blocks, found = re.findall("```python\n(.*?)```", GUIDE.read_text(), re.DOTALL), [{}]
    for block, family in zip(blocks, (integer_family, tflite_family, c_family), strict=True):
        found.append(vars(family) | found[-1])
        exec(block, found[-1])
    return found[-1]["LOWERINGS"], found[-1]["WRITERS"], found[-1]["KERNELS"]


def random_codes(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, np.int8)


def run_sequence(executor, codes):
    rows = [executor.run({"x": sample[None]}).values() for sample in codes]
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def check_files(model, data, folder):
    """The result, once its three forms have given the same bits."""
    result = bittrue.quantize(model, data, target="tflite-micro", effort="fast")
    program = program_of(result)
    codes = random_codes(16, *program.inputs[0].tensor.shape[1:])
    ours = run_sequence(Executor(program), codes)
    for name in ("model.tflite", "model.c"):
        result.export(folder / name)
    assert differing(ours, on_micro((folder / "model.tflite").read_bytes(), [codes], len(ours))) == 0
    assert differing(ours, as_c(folder / "model.c", [codes])) == 0
    return result


def real_outputs(result, data):
    found = bittrue.run(result, data)
    return [port.tensor.qparams.dequantize(found[port.name]) for port in program_of(result).outputs]


def test_every_lowering_has_its_entries_in_both_writers():
    assert lowered_operators([".tflite", ".c"]) == PROGRAM_OPS


def test_a_target_takes_an_operator_once_each_of_its_writers_has_it(monkeypatch):
    lowerings, _, kernels = guide_entries()
    add_entries(monkeypatch, lowerings, {}, kernels)
    assert "Abs" in lowered_operators([".c"])
    with pytest.raises(bittrue.InputError, match="no integer kernel for Abs"):
        bittrue.quantize(build("(float[1,8] x) => (float[1,8] y) { y = Abs(x) }"), normal(8, 8), target="tflite-micro")


@needs_compiler
def test_the_example_in_the_guide(monkeypatch, tmp_path):
    add_entries(monkeypatch, *guide_entries())
    data, matrix = normal(32, 8), weights(8, 6)
    model = build("(float[1,8] x) => (float[1,6] y) { a = Gemm(x, w) y = Abs(a) }", w=matrix)
    (found,) = real_outputs(check_files(model, data, tmp_path), data)
    assert sqnr(np.abs(data @ matrix), found) > 25


@dataclass(frozen=True, eq=False)
class Split(Op):
    """A row into equal parts."""

    def run(self, codes):
        return tuple(np.split(codes, len(self.outputs), 1))


def lower_split(builder, node):
    view, shape = builder.read(node), static_shape(node.outputs[0])
    source = builder.memory.arranged(view, view.order)
    parts = tuple(builder.moved(source, value, permuted(shape, view.order)) for value in node.outputs)
    builder.memory.emit(Split(name_of(node), (source,), parts))
    return [View(part, shape, view.order) for part in parts]


def split_as_tflite(writer, op):
    inputs = [writer.flat.numbers(1), *op.inputs]
    writer.flat.add("SPLIT", inputs, op.outputs, "Split", (2, 4), numSplits=len(op.outputs))


def split_as_c(kernel, op):
    size = op.outputs[0].size
    return "\n".join(loop("i", size, f"{part}[i] = x[i + {at * size}];") for at, part in enumerate(kernel.outputs))


@needs_compiler
def test_an_operation_with_several_outputs(monkeypatch, tmp_path):
    """One part is an output, one is read at once, one is read later, and one is never read."""
    lowering = OpLowering(lower_split, (Split,), keeps_scale=True)
    add_entries(monkeypatch, {"Split": lowering}, {Split: Entry(split_as_tflite)}, {Split: split_as_c})
    data, matrix = normal(32, 8), weights(8, 32)
    model = build(
        """(float[1,8] x) => (float[1,8] y, float[1,8] z) {
            a = Gemm(x, w)
            late, y, soon, never = Split<axis=1>(a)
            t = Tanh(soon)
            z = Add(t, late)
        }""",
        w=matrix,
    )
    result = check_files(model, data, tmp_path)
    assert [len(op.outputs) for op in program_of(result).ops if isinstance(op, Split)] == [4]
    late, second, soon, _ = np.split(data @ matrix, 4, 1)
    for wanted, found in zip((second, np.tanh(soon) + late), real_outputs(result, data), strict=True):
        assert sqnr(wanted, found) > 25


@dataclass(frozen=True, eq=False)
class Svdf(Computation):
    """TFLite's SVDF of rank one. Its inputs are values, feature weights, time weights, a bias and the state."""

    to_state: Scaling
    scaling: Scaling

    def run(self, codes, features, times, bias, state):
        history = state.reshape(times.shape)
        history[:, :-1] = history[:, 1:]
        history[:, -1] = self.to_state.apply(features @ self.inputs[0].centered(codes[0])).clip(-32768, 32767)
        return self.scaling.apply((history.astype(np.int64) * times).sum(axis=1) + bias) + self.output.zero_point


def svdf_as_tflite(writer, op):
    writer.flat.add("SVDF", op.inputs, op.output, "SVDF", (3, 3), rank=1, fusedActivationFunction=1)


def svdf_as_c(kernel, op):
    (filters, depth), memory = op.inputs[1].shape, op.inputs[2].shape[1]
    _, features, times, bias, state = kernel.inputs
    lines = [
        f"int16_t *history = {state} + f * {memory};\nint32_t feature = 0, sum = {bias}[f];",
        loop("c", depth, f"feature += ({kernel.centered(0, 'c')}) * {features}[f * {depth} + c];"),
        loop("t", memory - 1, "history[t] = history[t + 1];"),
        f"history[{memory - 1}] = (int16_t)clamp({kernel.scaled(op.to_state, 'feature')}, -32768, 32767);",
        loop("t", memory, f"sum += history[t] * {times}[f * {memory} + t];"),
        f"y[f] = {kernel.clamped(kernel.scaled(op.scaling, 'sum'))};",
    ]
    return loop("f", filters, "\n".join(lines))


def tensor(name, shape, bits, exponent, zero_point=0):
    form = Format(bits, symmetric=not zero_point)
    return Tensor(name, shape, QParams(form, np.asarray(2.0**exponent, np.float32), np.asarray(zero_point, form.dtype)))


def streaming_program():
    """The operations around the SVDF need scratch memory, which must not overlap the state."""

    def constant(name, shape, bits, exponent):
        empty = tensor(name, shape, bits, exponent)
        return replace(empty, codes=random_codes(*shape).astype(empty.dtype))

    def halved(source, name):
        result = tensor(name, source.shape, 8, np.log2(source.scale) + 1, 3)
        return Requantize(name, (source,), (result,), (-128, 127), Tflite().scaling(0.5))

    before = halved(tensor("x", (1, 6), 8, -5, -7), "halved")
    parameters = constant("features", (4, 6), 8, -7), constant("times", (4, 5), 16, -7), constant("bias", (4,), 32, -15)
    state, filtered = replace(tensor("state", (1, 20), 16, -8), variable=True), tensor("filtered", (1, 4), 8, -3, 5)
    scalings = Tflite().scaling(2.0 ** (-4 - 7 + 8)), Tflite().scaling(2.0 ** (-8 - 7 + 3))
    svdf = Svdf("svdf", (before.output, *parameters, state), (filtered,), (-128, 127), *scalings)
    after = halved(filtered, "y")
    return Program((Port("x", before.inputs[0], (0, 1)),), (Port("y", after.output, (0, 1)),), (before, svdf, after))


@pytest.fixture
def streaming(monkeypatch):
    add_entries(monkeypatch, {}, {Svdf: Entry(svdf_as_tflite)}, {Svdf: svdf_as_c})
    return streaming_program()


def test_state_is_carried_as_tflite_micro_carries_it(streaming):
    codes, executor = random_codes(40, 6), Executor(streaming)
    ours = run_sequence(executor, codes)
    content = tflite_bytes(streaming, ir.Model(ir.Graph([], [], nodes=[]), ir_version=10))
    assert differing(ours, on_micro(content, [codes])) == 0

    assert differing(ours, [np.concatenate([execute(streaming, {"x": row[None]})["y"] for row in codes])]) > 100
    executor.reset()
    assert differing(ours, run_sequence(executor, codes)) == 0


@needs_compiler
def test_state_is_carried_in_c(streaming, tmp_path):
    codes = random_codes(40, 6)
    write_c(streaming, [{"x": row[None]} for row in codes[:3]], tmp_path / "model.c")
    assert differing(run_sequence(Executor(streaming), codes), as_c(tmp_path / "model.c", [codes])) == 0
    call(["cc", *STRICT, *SANITIZED, tmp_path / "model.c", tmp_path / "model_test.c", "-o", tmp_path / "self_test"])
    assert b"passed" in call([tmp_path / "self_test"])

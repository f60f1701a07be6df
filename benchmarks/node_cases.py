"""ONNX's own node tests, each with a layer with weights before its operator and another after it.

`python -m benchmarks.node_cases` quantizes all that ONNX Runtime runs, and lists the failures.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import bittrue

_SAMPLES = 6
_WIDEST = 256
_FLOAT_DB = 60


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    model: onnx.ModelProto
    samples: list[dict[str, np.ndarray]]


def node_tests() -> list:
    """Those of a single operator that reads a float tensor."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    tests = [test for test in tests if "training_dropout" not in test.name]  # whose seed gives each run another mask
    return [test for test in tests if len(test.model.graph.node) == 1 and any(map(_is_fit, test.data_sets[0][0]))]


def between_layers(test, opsets: Sequence[int | None] = (None, 21, 17)) -> Case | None:
    """The other inputs become constants. It has the first of `opsets` that ONNX Runtime runs; None is its own."""
    rng, model = np.random.default_rng(0), onnx.ModelProto()
    model.CopyFrom(test.model)
    graph, (inputs, outputs) = model.graph, test.data_sets[0]
    at = next(index for index, array in enumerate(inputs) if _is_fit(array))
    for index, (value, array) in enumerate(zip(graph.input, inputs, strict=False)):
        if isinstance(array, list | dict | None):
            return None
        if index != at:
            tensor = graph.initializer.add()
            tensor.CopyFrom(
                array if isinstance(array, onnx.TensorProto) else numpy_helper.from_array(np.asarray(array))
            )
            tensor.name = value.name
    fed = graph.input[at].name
    graph.ClearField("input")
    graph.input.append(helper.make_tensor_value_info("sample", onnx.TensorProto.FLOAT, inputs[at].shape))
    graph.node.insert(0, _layer(graph, "sample", fed, inputs[at].shape, rng))
    if _is_fit(outputs[0]):
        graph.node.append(_layer(graph, graph.output[0].name, "result", outputs[0].shape, rng))
        graph.output[0].name = "result"
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.add(domain="", version=17)
    jitter = 1 - rng.uniform(0, 0.02, (_SAMPLES, *inputs[at].shape))
    samples = [{"sample": (inputs[at] * factors).astype(np.float32)} for factors in jitter]
    standard = next(entry for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    for version in [standard.version if opset is None else opset for opset in opsets]:
        standard.version = version
        model.ir_version = max(4, helper.find_min_ir_version_for([standard]))
        with suppress(Exception):  # the runtime's exceptions share no narrower base
            session = _session(model.SerializeToString())
            if all(session.run(None, feeds) for feeds in samples):
                return Case(test.name, test.model.graph.node[0].op_type, model, samples)
    return None


def faults(case: Case, effort: str) -> Iterator[str]:
    """Noise is not judged, since many operators jump or blow up. The float graph and the interface are."""
    result = bittrue.quantize(case.model, case.samples, effort=effort)
    yield from (warning for warning in result.summary.warnings if "already differs" in warning)
    with tempfile.TemporaryDirectory() as folder:
        result.export(path := Path(folder, "model.onnx"), force=True)
        written, actual = onnx.load(path), _session(str(path)).run(None, case.samples[0])
    if (written.graph.input, written.graph.output) != (case.model.graph.input, case.model.graph.output):
        yield "the interface changed"
    wanted = _session(case.model.SerializeToString()).run(None, case.samples[0])
    if [getattr(one, "dtype", None) for one in actual] != [getattr(one, "dtype", None) for one in wanted]:
        yield "an output has another type"
    first = {tensor.name for tensor in written.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    if "sample_weights" in first and not result.summary.left_in_float:
        yield "the layer stayed float, and the summary does not say so"


def litert_faults(case: Case) -> Iterator[str]:
    """In float, the TFLite file must give ONNX Runtime's results. With integers it must be written and run."""
    result = bittrue.quantize(case.model, eval=case.samples, target="litert", weights="float", activations="float")
    for name, output in result.summary.outputs.items():
        if output.sqnr_db is None or output.sqnr_db < _FLOAT_DB:
            yield f"{name} has {output.sqnr_db} dB in float"
    bittrue.quantize(case.model, case.samples, target="litert", effort="fast")


def _is_fit(array) -> bool:
    is_float = isinstance(array, np.ndarray) and array.dtype == np.float32 and array.ndim > 0 and array.size > 0
    return is_float and max(array.shape) <= _WIDEST and bool(np.isfinite(array).all())


def _layer(graph: onnx.GraphProto, source: str, result: str, shape: tuple[int, ...], rng) -> onnx.NodeProto:
    """Close to the identity, so that the operator gets values in its domain."""
    width, convolves = shape[1 if len(shape) > 3 else -1], len(shape) > 3
    weights = (0.98 * np.eye(width) + rng.uniform(0, 0.01 / width, (width, width))).astype(np.float32)
    weights = weights.reshape(width, width, *[1] * (len(shape) - 2) * convolves)
    graph.initializer.append(numpy_helper.from_array(weights, f"{source}_weights"))
    return helper.make_node("Conv" if convolves else "MatMul", [source, f"{source}_weights"], [result])


def _session(model: bytes | str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--litert", action="store_true", help="for that target, in place of ONNX Runtime")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the tests' names")
    parser.add_argument("--opsets", nargs="+", type=int, default=[None, 21, 17], help="in place of each test's own")
    options = parser.parse_args()
    tests = [test for test in node_tests() if any(part in test.name for part in options.only)]
    cases, failed = [case for test in tests if (case := between_layers(test, options.opsets))], 0
    for case in cases:
        try:
            found = list(litert_faults(case) if options.litert else faults(case, options.effort))
        except Exception as error:
            found = [f"{type(error).__name__}: {error}"]
        if found:
            failed += 1
            print(f"{case.name}: {'; '.join(found)}", flush=True)
    operators = len({case.operator for case in cases})
    print(f"{len(cases) - failed} of {len(cases)} models with {operators} operators pass")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

"""Check on real wheels that a file runs on the oldest release that its summary names.

With --survey, try each case on every listed release instead. For TFLite that rewrites `litert/releases.json`.
"""

import json
import sys
import tempfile
from collections import Counter, defaultdict
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
from old_runtimes import requirement_for, run_on

sys.path.extend(str(Path(__file__).parents[1] / "tests" / name) for name in ("helpers", "backends", "device"))
import operator_cases
import support
import test_fast_transformers
import test_more_operators
import test_tensorrt

import bittrue
from bittrue._backends.litert import releases

_SURVEYED = {
    "onnxruntime": [f"ONNX Runtime 1.{number}" for number in range(18, 26)],
    "litert": ["TensorFlow Lite 2.14", *(f"LiteRT {version}" for version in ("1.0", "1.2", "1.4", "2.1", "2.4"))],
    "tflite-micro": [
        f"TFLite Micro of {month}" for month in ("2023-12", "2024-06", "2025-01", "2025-07", "2026-02", "2026-10")
    ],
}


def onnx_cases():
    for title, model, data in (
        ("cnn", support.small_cnn(), test_tensorrt.IMAGES),
        ("text", test_tensorrt.text_model(), test_tensorrt.TOKENS),
    ):
        for weights in ("int8", "int4"):
            for activations in ("int8", "int16", "dynamic", "float"):
                yield f"{title}-{weights}-{activations}", model, data, {"weights": weights, "activations": activations}
        blocks = {"activations": "float", "recipe": {"weights": {"block": 32}}}
        yield f"{title}-blocks", model, data, blocks
    tokens = {"x": support.normal(20, 6, 128), "other": support.normal(20, 6, 128), "mask": support.normal(20, 1, 1, 6)}
    for activations in ("int8", "dynamic"):
        yield f"attention-{activations}", test_fast_transformers.attention(), tokens, {"activations": activations}
    for opset in range(22, 27):
        text = "(float[N,8] x) => (float[N,4] y) { p = Gemm(x, w) y = Tanh(p) }"
        newest = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        yield f"opset{opset}", support.build(text, opset, newest, w=support.weights(8, 4)), support.normal(20, 8), {}


def tflite_cases():
    """Each operator that the tests hold bit-exact, at both widths."""
    more = test_more_operators.BODIES | test_more_operators.BYTE_ONLY
    for module, bodies in ((operator_cases, operator_cases.BODIES), (test_more_operators, more)):
        for title, body in bodies.items():
            for activations in ("int8", "int16"):
                options = {"activations": activations}
                yield f"{title}-{activations}", module.model_of(body), support.normal(20, 4, 7, 6), options
    for port in ("float32", "uint8"):
        yield port, support.small_cnn(), test_tensorrt.IMAGES, {"input_type": port, "output_type": port}


def write_case(folder, target, title, model, data, options):
    """The file, with one sample and what the installed runtime makes of it. None if the target refuses the case."""
    try:
        result = bittrue.quantize(model, data, target=target, effort="fast", **options)
    except bittrue.InputError:
        return None
    result.export(path := folder / f"{target}-{title}.{'onnx' if target == 'onnxruntime' else 'tflite'}")
    if target == "onnxruntime":
        inputs = [array[:1] for array in (data.values() if isinstance(data, dict) else [data])]
        runner = support.session(str(path))
        outputs = runner.run(None, dict(zip((port.name for port in runner.get_inputs()), inputs, strict=True)))
    else:
        from ai_edge_litert import interpreter
        from run_on_old_runtime import PACKAGES

        (port,) = interpreter.Interpreter(str(path)).get_input_details()
        reach = 20_000 if port["dtype"] == np.int16 else 100
        inputs = [np.random.default_rng(0).integers(-reach, reach, port["shape"]).astype(port["dtype"])]
        name, run = PACKAGES["ai-edge-litert" if target == "litert" else target]
        np.savez(path.with_suffix(".npz"), *inputs, *result.summary.outputs)  # TFLite Micro does not count its outputs
        outputs = run(import_module(name), path, inputs)
    sides = {"in": inputs, "out": outputs}
    np.savez(path.with_suffix(".npz"), **{f"{side}{at}": one for side in sides for at, one in enumerate(sides[side])})
    return path, result.summary.minimum_runtime


def check(claims):
    by_release, failed = defaultdict(list), False
    for path, claim in claims.items():
        by_release[claim].append(path)
    for release, paths in sorted(by_release.items()):
        faults = {path: fault for path, fault in run_on(requirement_for(release), paths).items() if fault}
        print(f"{release}: {len(paths) - len(faults)} of {len(paths)} files run", flush=True)
        for path, fault in faults.items():
            print(f"    {path.stem}: {fault}")
        failed |= bool(faults)
    return failed


def survey(target, claims):
    """Each file's place is that of the release from which on all run it."""
    listed, places = _SURVEYED[target], dict.fromkeys(claims, 0)
    for at, release in enumerate(listed[:-1]):
        places |= {path: at + 1 for path, fault in run_on(requirement_for(release), list(claims)).items() if fault}
    for path, place in places.items():
        if listed[place] != claims[path]:
            print(f"{path.stem} runs from {listed[place]}, and was said to need {claims[path]}")
    if target == "onnxruntime":
        return
    forms = {path: releases.operator_forms(path.read_bytes()) for path in claims}
    counts = Counter(form for own in forms.values() for form in own)
    needs = {form: min(places[path] for path in forms if form in forms[path]) for form in counts}
    for path, own in forms.items():  # where only an option is new, the file's rarest form takes the blame
        if own and max(map(needs.get, own)) < places[path]:
            needs[min(sorted(own), key=counts.get)] = places[path]
    table = json.loads(releases.TABLE.read_text(encoding="utf-8"))
    table[target] = {name: sorted(form for form in needs if needs[form] == at) for at, name in enumerate(listed)}
    releases.TABLE.write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")


def main():
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for target in [name for name in sys.argv[1:] if name in _SURVEYED] or _SURVEYED:
            cases = onnx_cases() if target == "onnxruntime" else tflite_cases()
            claims = dict(filter(None, (write_case(Path(folder), target, *case) for case in cases)))
            failed |= bool(survey(target, claims) if "--survey" in sys.argv else check(claims))
    return failed


if __name__ == "__main__":
    sys.exit(main())

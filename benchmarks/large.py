"""A generated model of 3 GB: python -m benchmarks.large FOLDER writes it, with its samples."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks import scoring
from benchmarks.pages import Row
from benchmarks.processes import measure

WIDTH, HIDDEN, BLOCKS, TOKENS = 2048, 8192, 23, 8
OPTIONS = {
    "standard": [],
    "fast": ["--effort", "fast"],
    "dynamic": ["--activations", "dynamic", "--effort", "fast"],
    "int8 weights only": ["--activations", "float", "--effort", "fast"],
    "int4 weights only": ["--activations", "float", "--weights", "int4", "--effort", "fast"],
}


def generate(folder: Path, width: int = WIDTH, hidden: int = HIDDEN, blocks: int = BLOCKS) -> None:
    """Residual blocks as in a transformer, without the attention."""
    rng, nodes, tensors = np.random.default_rng(0), [], []
    with (folder / "model.onnx.data").open("wb") as side:

        def store(name: str, array: np.ndarray) -> str:
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=1, data_location=onnx.TensorProto.EXTERNAL)
            for key, value in (("location", "model.onnx.data"), ("offset", side.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            side.write(array.data)
            tensors.append(tensor)
            return name

        def matrix(name: str, rows: int, columns: int) -> str:
            return store(name, rng.standard_normal((rows, columns), np.float32) / np.float32(np.sqrt(rows)))

        for at in range(blocks):
            nodes += [
                helper.make_node("LayerNormalization", [f"x{at}", store(f"g{at}", np.ones(width, "f"))], [f"n{at}"]),
                helper.make_node("MatMul", [f"n{at}", matrix(f"up{at}", width, hidden)], [f"h{at}"]),
                helper.make_node("Gelu", [f"h{at}"], [f"a{at}"]),
                helper.make_node("MatMul", [f"a{at}", matrix(f"down{at}", hidden, width)], [f"d{at}"]),
                helper.make_node("Add", [f"x{at}", f"d{at}"], [f"x{at + 1}"]),
            ]
    ports = ([helper.make_tensor_value_info(f"x{at}", 1, ["batch", "length", width])] for at in (0, blocks))
    graph = helper.make_graph(nodes, "large", *ports, tensors)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), folder / "model.onnx"
    )
    for name, count in (("data", 32), ("eval", 4)):
        np.save(folder / f"{name}.npy", rng.standard_normal((count, TOKENS, width), np.float32))


def three_gigabytes(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    generate(folder)
    model, written, feed = folder / "model.onnx", folder / "small.onnx", {"x0": np.load(folder / "eval.npy")}
    size, (wanted,) = (folder / "model.onnx.data").stat().st_size / 1e6, scoring.open_session(model).run(None, feed)
    for title, options in OPTIONS.items():
        command = [sys.executable, "-m", "bittrue", "quantize", model, "--data", folder / "data.npy", "-o", written]
        cost = measure([*map(str, command), *options])
        yield {
            "Options": title,
            "SQNR dB": f"{scoring.sqnr_db(wanted, scoring.open_session(written).run(None, feed)[0]):.1f}",
            "MB": f"{sum(file.stat().st_size for file in folder.glob('small.*')) / 1e6:.0f}",
            "Tool s": f"{cost.seconds:.0f}",
            "Tool peak MB": f"{cost.peak_mb:.0f}",
            "Peak over the model's size": f"{cost.peak_mb / size:.2f}",
        }


if __name__ == "__main__":
    generate(Path(sys.argv[1]))

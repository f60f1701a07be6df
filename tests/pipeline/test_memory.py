import sys

import numpy as np
import onnx
import pytest
from support import build, weights

from benchmarks.processes import measure

GENERATE = """
import sys, numpy as np, bittrue
samples = (np.random.default_rng(index).random((8, 64, 64), np.float32) for index in range(int(sys.argv[2])))
bittrue.quantize(sys.argv[1], samples, effort="fast")
"""


@pytest.mark.parametrize("source", ["npz", "generator"])
def test_peak_memory_does_not_grow_with_the_number_of_samples(source, tmp_path, rng):
    model = build("(float[N,8,64,64] x) => (float[N,8,62,62] y) { y = Conv(x, w) }", w=weights(8, 8, 3, 3))
    onnx.save(model, path := str(tmp_path / "model.onnx"))

    def peak(count):
        command = ["-c", GENERATE, path, str(count)]
        if source == "npz":
            np.savez(tmp_path / "data.npz", x=rng.random((count, 8, 64, 64), np.float32))
            command = ["-m", "bittrue", "quantize", path, "--data", f"{tmp_path}/data.npz", "-o", f"{tmp_path}/q.onnx"]
        cost = measure([sys.executable, *command])
        assert cost.succeeded
        return cost.peak_mb

    assert peak(1500) < 1.1 * peak(150)  # the samples alone would add 177 MB

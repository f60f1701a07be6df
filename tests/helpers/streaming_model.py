"""A model with state."""

import numpy as np
from support import build, weights


def integrator():
    """Its state grows to many times any frame, so calibrating with zeros would clip it."""
    return build(
        """(float[1,16] x, float[N,8] h) => (float[1,4] y, float[N,8] next) {
            a = Gemm(x, w0) b = Gemm(h, decay) next = Add(a, b) y = Gemm(next, w1)
        }""",
        w0=weights(16, 8),
        decay=np.eye(8) * 0.9,
        w1=weights(8, 4),
    )

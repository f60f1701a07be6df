"""A model whose If depends on the data."""

from support import build, weights

BRANCHES = """(float[1,16] x) => (float[1,8] y) {
    h = Gemm(x, w0) top = ReduceMax<keepdims=0>(x) loud = Greater(top, limit)
    y = If(loud) <
        then_branch = t () => (float[1,8] p) { [loud_layer] a = Gemm(h, w1) r = Relu(a) p = Gemm(r, w2) },
        else_branch = e () => (float[1,8] q) { q = Gemm(h, w2) }>
}"""


def branching(limit):
    return build(BRANCHES, w0=weights(16, 16), w1=weights(16, 16, seed=1), w2=weights(16, 8), limit=limit)

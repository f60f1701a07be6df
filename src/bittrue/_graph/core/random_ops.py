"""Give random operators fixed noise, so that two models can be compared and a run can be repeated.

A seed would not do: the runtime's generator moves on with each call, and samples run in any order.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute
from bittrue._graph.core.annotations import Annotation
from bittrue._graph.core.editing import Editor, hand_over
from bittrue._graph.core.traits import is_op
from bittrue._support.arrays import Array

_NORMAL, _UNIFORM = ("RandomNormal", "RandomNormalLike"), ("RandomUniform", "RandomUniformLike")
_TABLE_LENGTH, _ROW_STEP = 65521, 7919  # primes, so that rows do not repeat each other
_FIXED_NOISE = Annotation("fixed_noise", bool)


def draws_noise(model: ir.Model) -> bool:
    return bool(_random_nodes(model))


def with_fixed_noise(model: ir.Model) -> ir.Model:
    """A copy in which random operators give the same values in each call, or the model itself if it has none."""
    if not draws_noise(model):
        return model
    model = model.clone()
    editor = Editor(model)
    for node in _random_nodes(model):
        _fix(editor, node)
        _FIXED_NOISE.set(node, True)
    return model


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = [node for node in all_nodes(model.graph) if is_op(node, *_NORMAL, *_UNIFORM, "Bernoulli", "Multinomial")]
    return [node for node in nodes if not _FIXED_NOISE.get(node)]


def _fix(editor: Editor, node: ir.Node) -> None:
    """Replace a node's output by table lookups. The node stays, to supply the shape and the type."""
    drawn, added = node.outputs[0], list[ir.Node]()

    def make(op_type: str, *inputs: ir.Value | Array, **attributes: object) -> ir.Value:
        values = [one if isinstance(one, ir.Value) else editor.constant("noise", one) for one in inputs]
        added.append(editor.node(op_type, values, "noise", **attributes))
        return added[-1].outputs[0]

    def looked_up(table: Array, like: ir.Value) -> ir.Value:
        """Noise in the shape of `like`. It is indexed by row and column, so a longer row starts with the same noise."""
        zero, one, step, length = map(partial(np.array, dtype=np.int64), (0, 1, _ROW_STEP, _TABLE_LENGTH))
        flat = make("Range", zero, make("Size", like), one)
        width = make("Max", make("ReduceProd", make("Shape", like, start=-1), keepdims=0), one)
        places = make("Add", make("Mul", make("Div", flat, width), step), make("Mod", flat, width))
        noise = make("Gather", table.astype(np.float32), make("Mod", places, length))
        return make("Reshape", noise, make("Shape", like), allowzero=1)

    original = ir.Value(name=editor.value_names.fresh("drawn"), type=drawn.type, shape=drawn.shape)
    rng, source = np.random.default_rng(0), node.inputs[0] if node.inputs else None
    if is_op(node, *_NORMAL):
        fixed = looked_up(rng.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), _TABLE_LENGTH), original)
    elif is_op(node, *_UNIFORM):
        fixed = looked_up(rng.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _TABLE_LENGTH), original)
    else:
        assert source is not None
        chances = make("Cast", source, to=ir.DataType.FLOAT)
        if is_op(node, "Bernoulli"):
            fixed = make("Less", looked_up(rng.random(_TABLE_LENGTH), original), chances)
        else:  # the Gumbel-max trick
            draws = np.zeros((attribute(node, "sample_size", 1), 1), np.float32)
            logits = make("Add", make("Unsqueeze", chances, np.array([1])), draws)
            fixed = make(
                "ArgMax", make("Add", logits, looked_up(rng.gumbel(size=_TABLE_LENGTH), logits)), axis=2, keepdims=0
            )
    result, spare_name = make("CastLike", fixed, original), original.name
    hand_over(drawn, result)
    drawn.name = spare_name
    original.replace_all_uses_with(drawn)
    node.append(added)

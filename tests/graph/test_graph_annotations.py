import json
import math
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import pytest
from branching_model import branching

from bittrue import InputError
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.access import all_nodes, values_by_name
from bittrue._graph.core.annotations import Annotation, dump_annotations, restore_annotations
from bittrue._graph.core.serial import to_bytes


@dataclass(frozen=True)
class Inner:
    content: bytes
    limit: float


@dataclass(frozen=True)
class Outer:
    parts: dict[str, tuple[Inner, int]]


NOTE, COUNT = Annotation("note", Outer), Annotation("count", int)
VALUE = Outer({"a": (Inner(b"\0\xff\xfe", math.inf), 3)})


def in_branch(model):
    return next(node for node in all_nodes(model.graph) if node.name == "loud_layer")


@pytest.fixture
def model():
    return canonicalize(ir.serde.deserialize_model(branching(1.0)))


def test_annotations_survive_a_clone_and_json_but_never_reach_a_file(model):
    before = to_bytes(model)
    NOTE.set(model, VALUE)
    COUNT.set(in_branch(model), 0)
    COUNT.set(values_by_name(model)["h"], 7)
    assert to_bytes(model) == before
    restored = ir.serde.deserialize_model(onnx.load_from_string(before))
    restore_annotations(restored, json.loads(json.dumps(dump_annotations(model), allow_nan=False)))
    assert dump_annotations(restored) == dump_annotations(model)
    for copy in (model.clone(), restored):
        assert (NOTE.get(copy), COUNT.get(in_branch(copy)), COUNT.get(values_by_name(copy)["h"])) == (VALUE, 0, 7)
        assert COUNT.get(copy) is None
        COUNT.set(in_branch(copy), 1)
    assert COUNT.get(in_branch(model)) == 0


def test_a_stored_value_of_another_type_is_refused_by_name(model):
    restore_annotations(model, {"model": {"": {"count": "many"}}})
    with pytest.raises(InputError, match="'count' is damaged"):
        COUNT.get(model)

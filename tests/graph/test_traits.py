"""Algorithms ask an operator's traits, so a new operator needs a row in the table and no change to them."""

import ast
from pathlib import Path

import onnx_ir as ir
import pytest
from onnx import defs

import bittrue
from bittrue._graph.core import traits

SOURCE = Path(bittrue.__file__).parent
OPERATORS = {schema.name for schema in defs.get_all_schemas()}
MAY_NAME_OPERATORS = {
    "the table": ["_graph/core/traits.py"],
    "readers": ["_readers", "_inspection/third_party.py", "_inspection/integer_products.py"],
    "writers": ["_writers"],
    "back ends, with their kernels and dialects": ["_backends"],
    "family files": [
        "_device/ops",
        "_device/float_ops",
        "_graph/patterns/activations.py",
        "_graph/patterns/clamps.py",
        "_differentiable/ops.py",
        "_differentiable/spatial.py",
    ],
    "pattern rewrites": [
        "_graph/canonical",
        "_graph/core/random_ops.py",
        "_graph/core/shapes.py",
        "_device/prepare",
        "_plan/device/front_end.py",
        "_steps/equalization/rescaling.py",
    ],
    "the file's quantizers": ["_graph/core/serial.py"],
    "an option whose values are operators": ["torch/_preparation.py"],
}


def name_tests(code):
    """The lines that test an operator's name. Making a node, showing its type or looking that up are no tests."""
    nodes = list(ast.walk(ast.parse(code)))
    handed_on = {argument for node in nodes if isinstance(node, ast.Call) for argument in node.args}

    def is_text(node):
        return isinstance(node, ast.Constant) and isinstance(node.value, str)

    def is_type(node):
        return "op_type" in (getattr(node, "attr", None), getattr(node, "id", None))

    def is_test(node):
        if isinstance(node, ast.Name):
            return node.id in ("is_op", "RESHAPES")
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            return any(map(is_type, sides)) and any(map(is_text, sides))
        if isinstance(node, ast.Attribute):
            return is_type(node.value) and node.attr in ("startswith", "endswith")
        return is_text(node) and node.value in OPERATORS and node not in handed_on and "op_type" in code

    return sorted({node.lineno for node in nodes if is_test(node)})


def name_tests_under(place):
    files = [place] if place.is_file() else sorted(place.rglob("*.py"))
    return {file: lines for file in files if (lines := name_tests(file.read_text(encoding="utf-8")))}


def test_no_algorithm_tests_an_operators_name():
    exempt = [SOURCE / place for places in MAY_NAME_OPERATORS.values() for place in places]
    found = {
        file.relative_to(SOURCE).as_posix(): lines
        for file, lines in name_tests_under(SOURCE).items()
        if not any(map(file.is_relative_to, exempt))
    }
    assert not found, "ask `has` or `kind_of` there, and add a trait to _graph/core/traits.py if none fits"


def test_every_exemption_is_needed():
    places = [place for places in MAY_NAME_OPERATORS.values() for place in places]
    assert [place for place in places if not name_tests_under(SOURCE / place)] == []


@pytest.mark.parametrize(
    ("code", "is_test"),
    [
        ("is_op(node, name)", True),
        ("node.op_type == 'QGemm'", True),
        ("'Pool' in node.op_type", True),
        ("node.op_type.startswith('QLinear')", True),
        ("SUMS = {'Add', 'Sum'}; node.op_type in SUMS", True),
        ("by_type[node.op_type] = node; by_type['If']", True),
        ("editor.node('Mul', inputs, node.op_type)", False),
        ("node.op_type in target.integer_ops", False),
        ("titles = ['Shape', 'Range']", False),
    ],
)
def test_the_check_tells_a_test_from_a_use(code, is_test):
    assert bool(name_tests(code)) == is_test


def test_every_row_is_an_onnx_operator_and_applies_only_in_its_domain():
    assert traits._TRAITS.keys() <= OPERATORS | {"SimplifiedLayerNormalization"}  # ONNX Runtime has it in this domain
    assert traits.has(ir.node("Add", []), traits.Trait.ADDS | traits.Trait.CAPS)
    assert not traits.has(ir.node("Add", [], domain="custom"), traits.Trait.ADDS)

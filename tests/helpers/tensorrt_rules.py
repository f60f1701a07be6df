"""TensorRT's documented rules for explicit quantization, checked on a written file without Bittrue.

They come from "Working with Quantized Types" in its guide, and from the ONNX parser's table of operators.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CONVERTERS = ("QuantizeLinear", "DequantizeLinear")
QUANTIZED = (TensorProto.INT8, TensorProto.INT4, TensorProto.UINT4, TensorProto.UINT8)


def _nodes(graph):
    for node in graph.node:
        yield node
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            yield from _nodes(body)


def _settings(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class _File:
    def __init__(self, path):
        model = onnx.load(path)
        self.nodes, self.constants = list(_nodes(model.graph)), {one.name: one for one in model.graph.initializer}
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)

    def made_by(self, name):
        return self.makers[name].op_type if name in self.makers else None

    def array(self, name):
        return numpy_helper.to_array(self.constants[name]).astype(float)

    def is_integer_convolution(self, name):
        return self.made_by(name) == "Conv" and self.made_by(self.makers[name].input[0]) == "DequantizeLinear"

    def converter_faults(self, node):
        stored, settings = self.constants.get(node.input[0]), _settings(node)
        typed = self.constants[node.input[2]] if len(node.input) > 2 else stored
        if typed is None or typed.data_type not in (TensorProto.INT8, TensorProto.INT4):
            yield "is neither INT8 nor INT4"
        elif typed.data_type == TensorProto.INT4:
            size = settings.get("block_size")
            if stored is None or size not in (64, 128) or stored.dims[settings["axis"]] % size:
                yield "has INT4 that is not a weight in whole blocks of 64 or 128"
            if any(reader.op_type not in ("Gemm", "MatMul") for reader in self.readers[node.output[0]]):
                yield "has INT4 outside a matrix product"
        if len(node.input) > 2 and self.array(node.input[2]).any():
            yield "has a zero point"
        if not np.all(self.array(node.input[1]) > 0):
            yield "has a scale that is not positive"
        if stored is None and self.array(node.input[1]).size > 1:
            yield "has several scales for an activation"
        elif self.array(node.input[1]).size > 1 and "block_size" not in settings:
            for reader in (reader for reader in self.readers[node.output[0]] if reader.input[1:2] == node.output):
                wanted = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - _settings(reader).get("transB", 0)}
                if settings.get("axis", 1) != wanted.get(reader.op_type, len(stored.dims) - 1):
                    yield "has scales along another axis than the output channels"

    def faults(self, node):
        if node.domain:
            yield "is not of ONNX's own domain"
        if node.op_type in CONVERTERS:
            yield from self.converter_faults(node)
            return
        for name in node.input:
            is_stored = name in self.constants and self.constants[name].data_type in QUANTIZED
            if is_stored or self.made_by(name) == "QuantizeLinear":
                yield "reads quantized values"
        if node.op_type == "Sum" and any(name in self.constants for name in node.input):
            yield "adds a bias, which is fused only from Add"
        sides = [name for name in node.input if self.is_integer_convolution(name) and len(self.readers[name]) == 1]
        if node.op_type == "Add" and len(sides) == 2:
            yield "adds two convolutions, and neither is quantized as the shortcut"


def broken_rules(path):
    file = _File(path)
    return [f"{node.op_type} {node.name} {fault}" for node in file.nodes for fault in file.faults(node)]

"""Run ai-edge-quantizer, in an environment of its own: python edge_quantizer.py MODEL CALIBRATION.npz OUT.

With a further argument, the inputs and outputs stay float.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
from flatbuffers import Builder


def _widen_weights(model: schema.ModelT, graph: schema.SubGraphT) -> None:
    """It would leave the layers in float whose weights are stored as float16."""
    for operator in [one for one in graph.operators if graph.tensors[one.inputs[0]].type == schema.TensorType.FLOAT16]:
        stored, result = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
        buffer = model.buffers[stored.buffer]
        model.buffers.append(schema.BufferT(np.frombuffer(buffer.data, np.float16).astype(np.float32).view(np.uint8)))
        result.buffer = len(model.buffers) - 1
        stored.shape, buffer.data = [1], np.zeros(2, np.uint8)  # it reads every tensor, used or not
        graph.operators.remove(operator)


def _modernized(path: str) -> bytes:
    """It needs a signature and the newer field for operator codes, which older files lack."""
    model = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes(), 0)
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    graph = model.subgraphs[0]
    _widen_weights(model, graph)
    outputs = [schema.TensorMapT(f"y{at}", index) for at, index in enumerate(graph.outputs)]
    ports = [schema.TensorMapT("x", graph.inputs[0])], outputs
    model.signatureDefs = [schema.SignatureDefT(*ports, "serving_default", 0)]
    builder = Builder(0)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


if __name__ == "__main__":
    content = _modernized(sys.argv[1])
    shape = Interpreter(model_content=content).get_input_details()[0]["shape"]
    samples = [{"x": np.float32(sample).reshape(shape)} for sample in np.load(sys.argv[2])["x"]]
    tool = quantizer.Quantizer(bytearray(content), recipe.static_wi8_ai8())
    for edge in ("INPUT", "OUTPUT") if sys.argv[4:] else ():
        tool.update_quantization_recipe(".*", edge, algorithm_key="no_quantize")
    tool.quantize(tool.calibrate({"serving_default": samples})).export_model(sys.argv[3])

"""Build TFLite files operator by operator."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from support import normal, weights

SAME, VALID, RELU, RELU6, TANH = 0, 1, 1, 3, 4


class Net:
    """It starts with a convolution, so that what follows meets an image with channels first."""

    def __init__(self, dynamic=False):
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[0])
        self.model = schema.ModelT(3, [], [self.graph], "a test", [schema.BufferT()])
        self.dynamic = dynamic
        self.input = self.tensor((1, 7, 6, 3))
        self.x = self.conv(self.input, (1, 7, 6, 4), weights(4, 3, 3, 3))

    def tensor(self, shape, data=None, kind="FLOAT32", quantization=None):
        self.model.buffers.append(schema.BufferT(None if data is None else np.frombuffer(data.tobytes(), np.uint8)))
        tensor = schema.TensorT(
            list(shape),
            getattr(schema.TensorType, kind),
            len(self.model.buffers) - 1,
            f"t{len(self.graph.tensors)}",
            quantization,
        )
        tensor.shapeSignature = [-1, *shape[1:]] if self.dynamic and data is None else None
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def op(self, kind, inputs, shapes, options=None, **fields):
        """Lists and arrays among the inputs become constants. Several outputs have a list of shapes."""
        arrays = [one if isinstance(one, int) else np.asarray(one) for one in inputs]
        arrays = [
            one if isinstance(one, int) else one.astype("i4" if one.dtype.kind == "i" else "f4") for one in arrays
        ]
        indices = [
            one if isinstance(one, int) else self.tensor(one.shape, one, one.dtype.name.upper()) for one in arrays
        ]
        results = [self.tensor(shape) for shape in (shapes if isinstance(shapes, list) else [shapes])]
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, 1, code))
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, indices, results)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.graph.operators.append(operator)
        self.graph.outputs = results
        return results[-1]

    def conv(self, source, shape, kernel, **fields):
        return self.op(
            "CONV_2D", [source, kernel, weights(shape[3])], shape, "Conv2D", **{"strideH": 1, "strideW": 1} | fields
        )

    def save(self, path):
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        return path


def variable(net, *shape):
    index = net.tensor(shape)
    net.graph.tensors[index].isVariable = True
    return index


def handle(net):
    index = net.op("VAR_HANDLE", [], (), "VarHandle", container="", sharedName="memory")
    net.graph.tensors[index].type = schema.TensorType.RESOURCE
    return index


def assign(net, *inputs):
    net.op("ASSIGN_VARIABLE", inputs, (1,))
    net.graph.operators[-1].outputs = []


def averager(first):
    """Its memory spans about ten frames, so a stretch that started afresh would be far off."""
    net = Net()
    main, net.graph = net.graph, schema.SubGraphT([], [], [], [])
    net.model.subgraphs.append(net.graph)
    assign(net, handle(net), np.full((1, 7, 6, 4), first))
    net.graph.outputs, net.graph = [], main
    net.op("CALL_ONCE", [], (1,), "CallOnce", initSubgraphIndex=1)
    main.operators[-1].outputs = []
    memory, shape = handle(net), (1, 7, 6, 4)
    kept = net.op("MUL", [net.op("READ_VARIABLE", [memory], shape), [0.9]], shape, "Mul")
    assign(net, memory, total := net.op("ADD", [kept, net.x], shape, "Add"))
    net.conv(total, (1, 7, 6, 2), weights(2, 1, 1, 4))
    return net


def lstm(steps, *, time_major=False):
    net, width = Net(), 168 // steps
    leading = (steps, 1) if time_major else (1, steps)
    rows = net.op("RESHAPE", [net.x, [*leading, width]], (*leading, width))
    matrices = [weights(size, 8, seed=gate).T.copy() for size in (width, 8) for gate in range(4)]
    biases, state = [weights(8, seed=gate) for gate in range(4)], [variable(net, 1, 8) for _ in range(2)]
    inputs = [rows, *matrices, *[-1] * 3, *biases, -1, -1, *state, *[-1] * 4]
    options = {"fusedActivationFunction": TANH, "cellClip": 10.0, "timeMajor": time_major}
    net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (*leading, 8), "UnidirectionalSequenceLSTM", **options)
    return net


IMAGE, STRIDES = (1, 7, 6, 4), {"strideH": 2, "strideW": 2}
DATA = normal(40, 7, 6, 3)

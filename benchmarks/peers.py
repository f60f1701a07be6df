"""Run one peer on one model, as a process of its own: python -m benchmarks.peers PEER SUBJECT OUT."""

import sys
from functools import partial

import onnx

from benchmarks.machine import has_vnni
from benchmarks.subjects import SUBJECTS, Subject


def at_opset_13(subject: Subject) -> onnx.ModelProto:
    """Per-channel scales need opset 13, and the peers leave that upgrade to their user."""
    model = onnx.load(subject.model)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset >= 13:
        return model
    constants = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in constants]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 7)
    return onnx.version_converter.convert_version(model, 13)


def _quantize_static(subject: Subject, model: onnx.ModelProto | str, output: str, **settings: object) -> None:
    from onnxruntime import quantization

    feeds = subject.feeds(subject.calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    quantization.quantize_static(model, output, Reader(), **settings)


def onnxruntime_default(subject: Subject, output: str) -> None:
    _quantize_static(subject, at_opset_13(subject), output)


def onnxruntime_unsigned(subject: Subject, output: str, reduce_range: bool) -> None:
    from onnxruntime.quantization import QuantType

    settings = {"per_channel": True, "reduce_range": reduce_range, "activation_type": QuantType.QUInt8}
    _quantize_static(subject, at_opset_13(subject), output, weight_type=QuantType.QInt8, **settings)


def onnxruntime_best(subject: Subject, output: str) -> None:
    """Pre-processing first, and unsigned weights on a CPU where signed ones saturate."""
    from onnxruntime.quantization import QuantType, quant_pre_process

    onnx.save(at_opset_13(subject), original := f"{output}.original.onnx")
    quant_pre_process(original, prepared := f"{output}.prepared.onnx", skip_symbolic_shape=True)
    weights = QuantType.QInt8 if has_vnni() else QuantType.QUInt8
    _quantize_static(subject, prepared, output, per_channel=True, activation_type=QuantType.QUInt8, weight_type=weights)


def onnxruntime_dynamic(subject: Subject, output: str, **settings: object) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(subject.model, output, **settings)


def onnxruntime_blocks(subject: Subject, output: str, symmetric: bool) -> None:
    """The last layer stays float, since 4 bits ruin it."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = at_opset_13(subject)
    last = [node.name for node in model.graph.node if node.op_type == "MatMul"][-1:]
    tool = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=symmetric, nodes_to_exclude=last)
    tool.process()
    tool.model.save_model_to_file(output)


def _nncf_quantize(
    subject: Subject, model: object, best: bool, transformer: bool = False, fast: bool = False
) -> object:
    import nncf

    settings = {"model_type": nncf.ModelType.TRANSFORMER} if transformer else {}
    if best:
        settings |= {
            "preset": nncf.QuantizationPreset.MIXED,
            "fast_bias_correction": fast,
            "advanced_parameters": nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE),
        }
    return nncf.quantize(model, nncf.Dataset(list(subject.feeds(subject.calibration))), **settings)


def nncf_static(
    subject: Subject, output: str, best: bool = False, transformer: bool = False, fast: bool = False
) -> None:
    onnx.save(_nncf_quantize(subject, at_opset_13(subject), best, transformer, fast), output)


def nncf_blocks(subject: Subject, output: str, mode: str) -> None:
    import nncf

    model = onnx.version_converter.convert_version(at_opset_13(subject), 21)
    model.ir_version = 10
    onnx.save(nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), group_size=32), output)


def nncf_openvino(subject: Subject, output: str, best: bool = False) -> None:
    import openvino

    openvino.save_model(_nncf_quantize(subject, openvino.Core().read_model(subject.model), best), output, False)


PEERS = {
    "ORT default": onnxruntime_default,
    "ORT u8": partial(onnxruntime_unsigned, reduce_range=False),
    "ORT u8, 7-bit": partial(onnxruntime_unsigned, reduce_range=True),
    "ORT best": onnxruntime_best,
    "NNCF": nncf_static,
    "NNCF mixed": partial(nncf_static, best=True, fast=True),
    "NNCF best": partial(nncf_static, best=True),
}
TRANSFORMER_PEERS = {
    "ORT dynamic": onnxruntime_dynamic,
    "ORT dynamic, 7-bit": partial(
        onnxruntime_dynamic, op_types_to_quantize=["MatMul", "Gemm", "Gather"], per_channel=True, reduce_range=True
    ),
    "NNCF, transformer mode": partial(nncf_static, transformer=True),
    "NNCF best, transformer mode": partial(nncf_static, best=True, transformer=True),
}
OPENVINO_PEERS = {"NNCF on OpenVINO": nncf_openvino, "NNCF best on OpenVINO": partial(nncf_openvino, best=True)}
BLOCK_PEERS = {
    "ORT int4, symmetric": partial(onnxruntime_blocks, symmetric=True),
    "ORT int4, asymmetric": partial(onnxruntime_blocks, symmetric=False),
    "NNCF int4, symmetric": partial(nncf_blocks, mode="int4_sym"),
    "NNCF int4, asymmetric": partial(nncf_blocks, mode="int4_asym"),
}

if __name__ == "__main__":
    tools = PEERS | TRANSFORMER_PEERS | BLOCK_PEERS | OPENVINO_PEERS
    tools[sys.argv[1]](SUBJECTS[sys.argv[2]], sys.argv[3])

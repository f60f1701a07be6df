"""Choose the reader for a model."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from bittrue._readers.onnx.file import read_onnx
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite.file import read_tflite
from bittrue._support.errors import InputError
from bittrue._support.extras import require_torch
from bittrue._support.files.output import StrPath
from bittrue._support.files.reading import require_file

ModelSource = StrPath | onnx.ModelProto | ir.Model

_KERAS = (
    "a Keras model. Convert it first: keras.models.load_model(PATH).export('model.onnx', format='onnx'), "
    "or with tf.lite.TFLiteConverter."
)
_CHECKPOINT = (
    "a PyTorch checkpoint. Export it: load it into its module, and call torch.onnx.export or bittrue.quantize."
)
_OTHER_FORMATS = {
    **dict.fromkeys((".h5", ".hdf5", ".keras"), _KERAS),
    **dict.fromkeys((".pt", ".pth", ".ckpt"), _CHECKPOINT),
    ".safetensors": "a safetensors file, which has weights but no graph. Convert a Hugging Face model with "
    "`optimum-cli export onnx`, or load the weights into their module and call torch.onnx.export.",
    ".gguf": "a GGUF file. Those are only quantized, to another .gguf file: bittrue quantize float.gguf -o out.gguf. "
    "To run or score one, use llama.cpp's programs.",
    ".ort": "in ONNX Runtime's own format. Give the .onnx file that it was made from.",
    ".bittrue": "a run file. Export it with `bittrue export`, or give the float model.",
}


def read_model(source: ModelSource, trust_code: bool = False) -> SourceModel:
    """Read a model of any supported kind. No code from a file is run unless `trust_code` is set."""
    if isinstance(source, onnx.ModelProto | ir.Model):
        return read_onnx(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Expected a path, an ONNX model or a module, but got {type(source).__name__}. Export it to ONNX."
        )
    path = Path(source)
    require_file(path, "a model")
    if (other := _OTHER_FORMATS.get(path.suffix.lower())) is not None:
        raise InputError(f"Expected an .onnx, .tflite or .pt2 model, but {path} is {other}")
    if path.suffix.lower() == ".pt2":
        require_torch("Reading .pt2 files")
        from bittrue._readers.pytorch.module import read_pt2

        return read_pt2(path, trust_code=trust_code)
    return read_tflite(path) if path.suffix.lower() == ".tflite" else read_onnx(path)

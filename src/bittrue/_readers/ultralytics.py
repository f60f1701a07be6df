"""Follow the conventions of Ultralytics' loader for TFLite files: normalized coordinates, and packed metadata."""

import ast
import json
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.access import attribute, is_static, static_shape
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line
from bittrue._tflite.extras import Extras

_PACKED_NAME = "metadata.json"
_BOX, _BOX_SCORE_CLASS = 4, 6  # values before the classes of a raw row, and before the keypoints of a final one


def needs_conventions(model: ir.Model) -> bool:
    return model.metadata_props.get("author") == "Ultralytics" and _PACKED_NAME not in Extras.of(model).files


def for_ultralytics_loader(source: SourceModel) -> SourceModel:
    if not needs_conventions(source.model):
        raise InputError(
            f"--ultralytics needs the metadata of Ultralytics' ONNX export, which {source.name} lacks. Drop it."
        )
    model, texts = canonicalize(source.model), source.model.metadata_props
    for port in [port for port in model.graph.outputs if port.shape is not None and len(port.shape) == 3]:
        if not is_static(port):
            raise InputError("--ultralytics needs a fixed size, as its loader does. Export with dynamic=False.")
        try:
            factors = _factors(texts, static_shape(port))
        except (KeyError, ValueError, SyntaxError, TypeError) as error:
            raise InputError(
                f"The metadata of {source.name} is incomplete ({one_line(error)}). Export the model again."
            ) from error
        _scale(Editor(model), port, factors)
    replace(Extras.of(model), files={_PACKED_NAME: json.dumps(dict(texts)).encode()}).attach(model)
    return replace(source, model=model, converted=True)


def _factors(texts: dict[str, str], shape: tuple[int, ...]) -> Array:
    """What undoes the loader's multiplication by the picture's width and height."""
    settings = {name: ast.literal_eval(texts.get(name, "{}")) for name in ("args", "end2end", "kpt_shape", "names")}
    height, width = ast.literal_eval(texts["imgsz"])
    is_final = settings["end2end"] or settings["args"].get("nms")
    factors = np.ones(shape[2 if is_final else 1], np.float32)
    if texts["task"] != "semantic" and (is_final or texts.get("head") != "RTDETRDecoder"):
        factors[:_BOX] = [1 / width, 1 / height] * 2
    if texts["task"] == "pose":
        first, step = _BOX_SCORE_CLASS if is_final else _BOX + len(settings["names"]), settings["kpt_shape"][1]
        factors[first::step], factors[first + 1 :: step] = 1 / width, 1 / height
    return factors if is_final else factors[:, None]


def _scale(editor: Editor, value: ir.Value, factors: Array) -> None:
    """The parts of a Concat are scaled before it, so that no tensor holds pixels beside scores."""
    join, axis = value.producer(), -factors.ndim
    if (factors == 1).all():
        return
    if join is not None and kind_of(join) is Kind.JOIN and attribute(join, "axis") in (axis, 3 + axis):
        parts = [part for part in join.inputs if part is not None and is_static(part) and len(part.uses()) == 1]
        if len(parts) == len(join.inputs):
            ends = np.cumsum([static_shape(part)[axis] for part in parts])
            for part, own in zip(parts, np.split(factors, ends[:-1]), strict=True):
                _scale(editor, part, own)
            return
    editor.append_to(value, "Mul", editor.constant(f"{value.name}_normalization", factors))

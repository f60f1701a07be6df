"""Load a folder's safetensors with transformers, and write its ONNX files. No code of the folder runs."""

import json
import shlex
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bittrue._data.decoders.tokenizer import has_vocabulary
from bittrue._data.streams.decoder_feeds import CACHE_SWITCH
from bittrue._graph.core import serial
from bittrue._graph.core.access import name_of
from bittrue._hub.export.graphs import Graph, model_graphs
from bittrue._hub.export.merging import merge_decoders
from bittrue._hub.export.tracing import check_export, export_graph
from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._readers.pytorch.module import quietly
from bittrue._support.errors import InputError, one_line
from bittrue._support.hugging_face import LOCAL_ONLY, offline_transformers
from bittrue._support.process.progress import Progress

# Optimum's name for the task of a class, by the end of the class's name. It cannot tell that from a local folder.
_OPTIMUM_TASKS = {
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "MaskedLM": "fill-mask",
    "CausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ConditionalGeneration": "text2text-generation-with-past",
    "MTModel": "text2text-generation-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ImageClassification": "image-classification",
    "ObjectDetection": "object-detection",
    "SemanticSegmentation": "semantic-segmentation",
    "AudioClassification": "audio-classification",
    "CTC": "automatic-speech-recognition",
}


def export_folder(folder: ModelFolder, root: Path, progress: Progress) -> None:
    """Write `onnx/` under `root`, and the tokenizer.json that transformers.js needs if the folder lacks one."""
    architecture = str(next(iter(folder.settings("config.json").get("architectures") or ()), ""))
    try:
        with offline_transformers("Exporting a model") as library, quietly(), torch.no_grad():
            with progress.stage(f"Loading {folder.name}"):
                model = _load(library, folder, architecture)
                files = model_graphs(model, folder)
            (root / "onnx").mkdir()
            for name, graphs in files.items():
                with progress.stage(f"Exporting {name}"):
                    _write(model, graphs, root / "onnx" / name)
            _complete_config(model, folder, root)
            if has_vocabulary(folder.root) and "tokenizer.json" not in folder.companions:
                tokenizer = library.AutoTokenizer.from_pretrained(folder.root, **LOCAL_ONLY)
                if hasattr(tokenizer, "backend_tokenizer"):
                    tokenizer.backend_tokenizer.save(str(root / "tokenizer.json"))
    except Exception as error:  # transformers and the tracer raise any type
        if isinstance(error, OSError) and error.errno is not None:
            raise
        task = next((task for end, task in _OPTIMUM_TASKS.items() if architecture.endswith(end)), "feature-extraction")
        raise InputError(
            f"Cannot export {architecture or 'the model'} of {folder.name}: {one_line(error, 300)}. Export it with "
            "Optimum, in an environment of its own since it needs an older transformers, and quantize that folder: "
            "python -m venv optimum && optimum/bin/pip install 'optimum-onnx[onnxruntime]' && "
            f"optimum/bin/optimum-cli export onnx --model {shlex.quote(folder.name)} --task {task} exported"
        ) from error


def _complete_config(model: Any, folder: ModelFolder, root: Path) -> None:
    """An old config.json leaves sizes to the class, such as T5's decoder layers, which transformers.js must read."""
    stated = folder.settings("config.json")
    sizes = {key: one for key, one in model.config.to_dict().items() if type(one) is int and key not in stated}
    if sizes and model.can_generate():
        (root / "config.json").write_text(json.dumps(stated | sizes, indent=2), encoding="utf-8")


def _load(library: Any, folder: ModelFolder, architecture: str) -> Any:
    if folder.settings("config.json").get("quantization_config"):
        raise ValueError("its weights are quantized already")
    # sentence-transformers pools the hidden states itself, whatever head the model was trained with.
    is_pooled = any(name.endswith("_Pooling/config.json") for name in folder.companions)
    kind = library.AutoModel
    if architecture and not is_pooled and "PreTraining" not in architecture:
        kind = getattr(library, architecture, None)
        if not (isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)):
            raise ValueError(
                "transformers has no such class. If it is custom code, which Bittrue does not run, the command below "
                "needs --trust-remote-code"
            )
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_safetensors": True}
    model, loading = kind.from_pretrained(folder.root, output_loading_info=True, **options, **LOCAL_ONLY)
    # transformers would fill them with random numbers, in PyTorch and in the export alike.
    if missing := sorted(
        name for name in loading["missing_keys"] if "pooler" not in name and "masked_spec" not in name
    ):
        raise ValueError(f"its safetensors lack {missing[0]}")
    return model.eval()


def _write(model: Any, graphs: list[Graph], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as scratch:
        parts = []
        for at, graph in enumerate(graphs):
            (place := Path(scratch, str(at))).mkdir()
            parts.append(export_graph(model, graph, place / "part.onnx"))
        exported = merge_decoders(*parts) if len(parts) > 1 else parts[0]
        serial.save(exported, path)
    calls = []
    for at, graph in enumerate(graphs):
        for feeds, cached, outputs in zip(graph.feeds, graphs[-1].feeds, graph.wanted, strict=True):
            arrays = {name: one.numpy() for name, one in (cached | feeds).items()} | {CACHE_SWITCH: np.array([at > 0])}
            calls.append(({name: arrays[name] for name in map(name_of, exported.graph.inputs)}, outputs))
    del exported, parts
    check_export(path, calls)

"""Name a result's external data as transformers.js wants it, and tell it in config.json which models have some."""

import json
from collections.abc import Sequence
from pathlib import Path

import onnx

from bittrue._backends.onnx_common.file_format import weights_file
from bittrue._graph.core.protos import graph_protos

_SECTION, _KEY = "transformers.js_config", "use_external_data_format"


def name_side_files(draft: Path, models: Sequence[str]) -> None:
    with_data = [draft / name for name in models if weights_file(draft / name).exists()]
    for path in with_data:
        renamed = weights_file(path).rename(path.with_name(f"{path.name}_data"))
        model = onnx.load(path, load_external_data=False)
        for tensor in (tensor for graph in graph_protos(model.graph) for tensor in graph.initializer):
            for entry in (entry for entry in tensor.external_data if entry.key == "location"):
                entry.value = renamed.name
        path.write_bytes(model.SerializeToString(deterministic=True))
    if (file := draft / "config.json").exists():
        config = json.loads(file.read_text(encoding="utf-8-sig"))
        section = config.get(_SECTION) or {}
        if with_data or section.get(_KEY):  # the float model may have had side files where the result has none
            config[_SECTION] = section | {_KEY: dict.fromkeys((path.name for path in with_data), 1) or False}
            file.write_text(json.dumps(config, indent=2), encoding="utf-8")

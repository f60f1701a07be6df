"""Which files of a folder the models' loaders read. Only these go into a result: the rest may be private."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePosixPath
from typing import Any

from bittrue._support.errors import InputError, one_line

# By transformers, Optimum, transformers.js, sentence-transformers, Diffusers, onnxruntime-genai and sherpa-onnx.
_LOADED = re.compile(
    r"""(config|modules|model_index|config_sentence_transformers|special_tokens_map|added_tokens|alphabet)\.json
    | ((video_|audio_)?(pre)?processor|(audio_)?tokenizer)_config\.json
    | (generation|genai|ort|scheduler|router|sentence_\w+)_config\.json
    | (vision|speech|audio)_processor\.json
    | (tokenizer|tekken|(entity_|target_)?vocab|vocab-(src|tgt))\.json
    | (normalizer|byte_maps|emoji|word_(pronunciation|shape))\.json
    | (vocab|merges|dict|tokens|lexicon)\.txt | bpe\.codes | prophetnet\.tokenizer | chat_template\.(json|jinja)
    | (tokenizer|spiece|sentencepiece|spm|bpe)[\w.]*\.model | (source|target)\.spm | .+\.tiktoken""",
    re.VERBOSE,
)
_LOADED_IN_SUBFOLDERS = re.compile(
    r"""voices/[^/]+\.bin | voices(-v[\d.]+)?\.bin | espeak-ng-data/.+ | additional_chat_templates/[^/]+\.jinja
    | language_model/(attrs\.json|unigrams\.txt|[^/]+\.(bin|binary|arpa))""",
    re.VERBOSE,
)
# A licence asks to be passed on with the weights, and the model card is where the Hub states it.
_TERMS = re.compile(
    r"(licen[cs]e([-_.][\w.-]+)?|notice|copying|use_policy|model_card)(\.md|\.txt)?|readme\.md", re.IGNORECASE
)
_MODULE_FOLDER = re.compile(r"\d+_[A-Z][A-Za-z]+")  # as in sentence-transformers' 2_Dense
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import|^\s*from\s+\.\s+import\s+(\w+)", re.MULTILINE)
_TOP = PurePosixPath()

Read = Callable[[str], str]  # the text of a file of the folder


def companions(names: Collection[str], models: Collection[str], read: Read) -> list[str]:
    """The files to copy beside the models. `names` are relative paths with forward slashes."""

    def content(name: str) -> Any:
        return parse_json(read(name), name) if name in names else None

    paths = [PurePosixPath(name) for name in names if not any(part[0] == "." for part in name.split("/"))]
    listed = {PurePosixPath(path) for path in _values(content("modules.json"), "path")} - {_TOP}
    modules = {path.parent for path in paths if _MODULE_FOLDER.fullmatch(path.parts[0]) or listed & {*path.parents}}
    pipeline = content("model_index.json")
    components = {PurePosixPath(name) for name in pipeline} if isinstance(pipeline, dict) else set()
    homes = {_TOP, *modules, *components, *(PurePosixPath(name).parent for name in models)}

    def is_loaded(path: PurePosixPath) -> bool:
        return bool(
            (path.parent in homes and (_LOADED.fullmatch(path.name) or _TERMS.fullmatch(path.name)))
            or (path.parent in modules and path.name in _MODULE_WEIGHTS)
            or (path.suffix == ".json" and str(path.with_suffix("")) in models)  # Piper's NAME.onnx.json
            or _LOADED_IN_SUBFOLDERS.fullmatch(str(path))
        )

    found = {str(path) for path in paths if is_loaded(path)}
    configurations = [name for name in sorted(found) if name.endswith(("config.json", "modules.json", "index.json"))]
    waiting = [file for name in configurations for file in _named_files(PurePosixPath(name), content(name))]
    visible = set(paths)
    while waiting:
        if (path := waiting.pop()) in visible and str(path) not in found:
            found.add(str(path))
            imports = _RELATIVE_IMPORT.findall(read(str(path))) if path.suffix == ".py" else ()
            waiting += [path.with_name(f"{''.join(groups)}.py") for groups in imports]
    return sorted(found)


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"The folder's {name} is not valid JSON: {one_line(error)}. Download it again.") from error


def _named_files(path: PurePosixPath, content: Any) -> Iterator[PurePosixPath]:
    """The custom code and further files that a configuration tells its loader to open."""
    classes = _values(content, "type" if path.name == "modules.json" else "auto_map")
    yield from (path.parent / f"{name.rpartition('--')[2].partition('.')[0]}.py" for name in classes)
    if path.name == "genai_config.json":
        yield from (
            path.parent / name for key in ("config_filename", "adapter_filename") for name in _values(content, key)
        )
    if path.name == "model_index.json" and isinstance(content, dict):  # a component is [module, class]
        yield from (
            PurePosixPath(key, f"{entry[0]}.py") for key, entry in content.items() if type(entry) is list and entry
        )


def _values(content: Any, key: str | None) -> Iterator[str]:
    """The strings under `key`, at any depth."""
    if isinstance(content, dict):
        for name, value in content.items():
            yield from _values(value, None if name == key else key)
    elif isinstance(content, list):
        for value in content:
            yield from _values(value, key)
    elif isinstance(content, str) and key is None:
        yield content

"""Write a GGUF file, and verify it on llama.cpp where that is installed."""

import glob
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from bittrue._backends.backend import Backend, refuse_device_options
from bittrue._backends.deployment import Artifact, Deployment, Kernels, Runnable
from bittrue._backends.file_format import FileFormat
from bittrue._backends.llama_cpp import programs
from bittrue._backends.llama_cpp.dialect import BlockLowering
from bittrue._backends.llama_cpp.target import TARGET, row_length
from bittrue._execution.layerwise import open_model
from bittrue._execution.session import runtime_name
from bittrue._graph.core.access import name_of, static_shape
from bittrue._graph.patterns.layers import is_embedding, weight_values
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._numerics.block_types import BLOCK_TYPES, MIXES
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe, read_recipe
from bittrue._plan.rules import resolve_rules
from bittrue._readers.gguf.graph import TOKENS
from bittrue._readers.gguf.header import EMBEDDING, HEADER, header_of
from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import gguf_package, require
from bittrue._support.process.tools import ToolError
from bittrue._writers.gguf.file import write_gguf

_DEFAULT_WEIGHTS, _SMALLEST_BLOCK = "q4_k_m", 32
_FILE_TYPES = {"q4_k": "q4_k_s", "q5_k": "q5_k_s"}  # llama.cpp's names for files that are all of one K type
_NOT_INSTALLED = (
    f"The file was not run on llama.cpp, whose programs {' and '.join(programs.PROGRAMS)} are not on the PATH. The "
    "loss is an estimate, without that of llama.cpp's 8-bit activations, and the speed was not measured."
)
_ONLY_QUANTIZED = "Bittrue does not run GGUF models. Use llama.cpp's llama-cli or llama-perplexity on the written file."


class GgufFile(FileFormat):
    name = payload = "gguf"

    def check_path(self, path: Path, protected: Iterable[Path]) -> None:
        """It has no side files."""

    def write(self, state: State, path: Path) -> None:
        write_gguf(state, path)

    @contextmanager
    def build(self, state: State) -> Iterator[Artifact]:
        with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
            self.write(state, path := Path(folder, "model.gguf"))
            runner, warnings = _on_llama_cpp(state, path.with_name("numbered.gguf"))

            def deploy() -> Deployment:
                if runner is None:
                    simulated = open_model(BlockLowering(state).model, "float")
                    return Deployment(simulated, runtime_name(), _kernels(state), None, verified_by="estimate")
                timed = partial(programs.benchmark, written=path)
                return Deployment(runner, "llama.cpp", _kernels(state), None, benchmark=timed, verified_by="file")

            share = partial(_weight_share, state)
            yield Artifact(path.stat().st_size, deploy, weight_share=share, payload=self.payload, warnings=warnings)


def _on_llama_cpp(state: State, path: Path) -> tuple[programs.LlamaCppRunner | None, tuple[str, ...]]:
    if not programs.are_installed():
        return None, (_NOT_INSTALLED,)
    words = static_shape(state.model.graph.initializers[EMBEDDING])[0]
    write_gguf(state, path, programs.with_numbered_tokens(header_of(state.model), words))
    try:
        (runner := programs.LlamaCppRunner(path)).run({TOKENS: np.zeros((1, 2), np.int64)})
    except (ToolError, OSError) as error:
        return None, (f"The llama.cpp on the PATH did not run the file, so the loss is an estimate: {one_line(error)}",)
    return runner, ()


def _kernels(state: State) -> Kernels:
    header, specs = header_of(state.model), state.plan.specs
    names = [name_of(one) for node in state.model.graph if not is_embedding(node) for one in weight_values(node)]
    in_blocks = Counter(specs[name].format.name.upper() for name in names if name in specs)
    in_float = Counter(header.tensor_types[name] for name in names if name not in specs)
    return Kernels(len(names), in_blocks.total(), dict(in_blocks.most_common()), dict(in_float), 0)


def _weight_share(state: State) -> float:
    sizes = {name_of(one): np.prod(static_shape(one)) for node in state.model.graph for one in weight_values(node)}
    return float(sum(size for name, size in sizes.items() if name in state.plan.specs) / sum(sizes.values()))


class LlamaCpp(Backend):
    target, dialect = TARGET, BlockLowering

    def __init__(self) -> None:
        self.formats = {".gguf": GgufFile()}

    def require(self) -> None:
        gguf_package()
        require("tokenizers", "gguf", "Working with GGUF files")

    def with_defaults(self, model: ir.Model, recipe: Recipe) -> Recipe:
        tables = recipe.to_dict()
        for table, name in (("weights", _DEFAULT_WEIGHTS), ("activations", "float")):
            tables[table] = {"format": name, **tables.get(table, {})}
        odd = [node for node in model.graph if any(row_length(one) % _SMALLEST_BLOCK for one in weight_values(node))]
        tables["rule"] = [*tables.get("rule", []), *({"name": glob.escape(name_of(one)), "skip": True} for one in odd)]
        return read_recipe(tables)

    def check_job(self, model: ir.Model, recipe: Recipe) -> None:
        resolve_rules(model, recipe)
        for weights in (recipe.weights, *(recipe.weights.overlaid(rule.weights) for rule in recipe.rule)):
            if not weights.is_block_type and (weights.format != "float" or weights is recipe.weights):
                raise InputError(
                    f"llama.cpp has no {weights.format} weights. Choose {', '.join([*MIXES, *BLOCK_TYPES])}."
                )
            if others := sorted(weights.model_fields_set - {"format"}):
                raise InputError(f"llama.cpp's block types leave no choice of weights.{others[0]}. Remove it.")
        if any(one.format != "float" for one in recipe.stated_activations):
            raise InputError("llama.cpp rounds the activations itself, as it runs. Leave --activations out.")
        refuse_device_options(recipe, (), "llama.cpp takes GGUF")

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        """Name the file's type in its metadata."""
        package, header, name = gguf_package(), header_of(model), recipe.weights.format
        file_type = package.LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(name, name).upper()}"]
        stated = {"general.file_type": int(file_type), "general.quantization_version": package.GGML_QUANT_VERSION}
        types = {key: [int(package.GGUFValueType.UINT32)] for key in stated}
        HEADER.set(
            model := model.clone(),
            replace(header, metadata=header.metadata | stated, value_types=header.value_types | types),
        )
        return model, {}

    def runnable(self, state: State) -> Runnable:
        raise InputError(_ONLY_QUANTIZED)

    def open_file(self, path: Path) -> Runnable:
        raise InputError(_ONLY_QUANTIZED)


BACKEND = LlamaCpp()

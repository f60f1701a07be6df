"""Open a GGUF file, refuse what is no float model of a known family, and map its weights as float32."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._readers.gguf.graph import ARCHITECTURES, cached_decoder, scoring_decoder
from bittrue._readers.gguf.header import Header, is_transposed
from bittrue._readers.gguf.tokenizer import read_vocabulary
from bittrue._readers.source import LanguageModel, SourceModel
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, as_input_error, listing
from bittrue._support.extras import gguf_package
from bittrue._support.files.mapping import release, spilled_together
from bittrue._support.files.reading import require_file

_FLOAT_TYPES = ("F32", "F16", "BF16")
_CONVERT = "Convert the model again with llama.cpp's convert_hf_to_gguf.py"


def read_gguf(path: Path) -> SourceModel:
    require_file(path, "a model")
    gguf_package()
    with as_input_error(f"Cannot read {path} as a GGUF file", "Check that it is whole, and download it again if not"):
        reader = open_gguf(path)
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        header = Header(
            {key: field.contents() for key, field in fields.items()},
            {key: [*map(int, field.types)] for key, field in fields.items()},
            {tensor.name: tensor.tensor_type.name for tensor in reader.tensors},
        )
    tensors, is_swapped = reader.tensors, reader.byte_order == "S"
    del reader, fields  # they hold several objects for each token
    _check(header, path, is_swapped=is_swapped)
    weights = spilled_together(_as_float32(tensors, path))
    try:
        model, vocabulary = scoring_decoder(header, weights), read_vocabulary(header, path)
        context = header.setting("context_length")
    except KeyError as error:
        raise InputError(f"{path} lacks {error}, which a {header.architecture} model has. {_CONVERT}.") from error
    except (IndexError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"The metadata of {path} do not fit together ({error}). {_CONVERT}.") from error
    if unknown := [name for name in weights if name not in model.graph.initializers]:
        raise InputError(
            f"{path} has tensors that no plain {header.architecture} model has: {listing(unknown)}. Use llama-quantize."
        )
    language = LanguageModel(vocabulary, context, lambda: cached_decoder(header, weights))
    return SourceModel(model, path.name, (path,), path.stat().st_size, converted=True, language=language)


def open_gguf(path: Path) -> Any:
    """The package's reader, on a plain array: slicing a `memmap` for each token takes several times as long."""
    data = property(lambda self: self.mapped, lambda self, mapped: setattr(self, "mapped", np.asarray(mapped)))
    return type("Reader", (gguf_package().GGUFReader,), {"data": data})(path)


def _check(header: Header, path: Path, *, is_swapped: bool) -> None:
    if header.metadata.get("split.count", 1) > 1:
        raise InputError(f"{path} is one part of a split model. Join the parts with `llama-gguf-split --merge`.")
    if header.architecture not in ARCHITECTURES or header.setting("expert_count", 0):
        experts = " with experts" * (header.architecture in ARCHITECTURES)
        raise InputError(
            f"{path} has the architecture {header.architecture!r}{experts}, and Bittrue reads dense models of "
            f"{listing([*ARCHITECTURES], 8)}. Use llama-quantize for it."
        )
    if quantized := sorted(set(header.tensor_types.values()).difference(_FLOAT_TYPES)):
        raise InputError(
            f"{path} is already quantized ({listing(quantized)}), and rounding it again would add to its error. "
            "Give the model's F16, BF16 or F32 file."
        )
    if is_swapped:
        raise InputError(f"{path} is for the other byte order. Change that with `gguf-convert-endian`.")


def _as_float32(tensors: list[Any], path: Path) -> Iterator[tuple[str, Array]]:
    for tensor in tensors:
        values = tensor.data
        if tensor.tensor_type.name == "BF16":
            values = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        values = np.ascontiguousarray(values.T if is_transposed(tensor.name) else values, np.float32)
        release(tensor.data)
        if not np.isfinite([values.min(), values.max()]).all():
            raise InputError(f"{tensor.name} in {path} holds NaN or infinity. {_CONVERT}, as BF16 or F32.")
        yield tensor.name, values

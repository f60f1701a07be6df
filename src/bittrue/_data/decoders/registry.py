"""The kinds of sample file, and the decoder for each. Images and sound are decoded only when a row is read."""

from collections.abc import Sequence
from pathlib import Path

from bittrue._data.decoders.array_files import ARRAY_SUFFIXES
from bittrue._data.decoders.audio import AUDIO_SUFFIXES, audio_column
from bittrue._data.decoders.image_files import IMAGE_SUFFIXES
from bittrue._data.decoders.images import image_column
from bittrue._data.decoders.text import TEXT_SUFFIXES
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.sources.remarks import Remarks
from bittrue._data.sources.tables import Table

_KINDS = {"images": IMAGE_SUFFIXES, "sound files": AUDIO_SUFFIXES, "arrays": ARRAY_SUFFIXES, "texts": TEXT_SUFFIXES}
KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _KINDS.items() for suffix in suffixes}
MEDIA_SUFFIXES = IMAGE_SUFFIXES + AUDIO_SUFFIXES


def media_table(
    files: Sequence[Path], model_input: ModelInput, preprocessing: Preprocessing, *, in_frames: bool
) -> Table:
    """Images or sound for one input."""
    if files[0].suffix.lower() in IMAGE_SUFFIXES:
        column, sample_files = image_column(files, model_input, preprocessing)
        return Table({model_input.name: column}, files=sample_files)
    column, notes = audio_column(files, model_input, preprocessing.sample_rate, in_frames=in_frames)
    return Table({model_input.name: column}, files=() if in_frames else files, remarks=Remarks(notes=notes))

"""Turn sentences into the calls of a Piper voice, with Piper's own phonemizer."""

from typing import Any

import numpy as np

from bittrue._data.sources.calls import RecordedCalls
from bittrue._data.sources.finding import find_files, paths_in
from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._support.errors import InputError, as_input_error
from bittrue._support.extras import require
from bittrue._support.files.reading import read_lines


def voice_settings(folder: ModelFolder, model: str) -> dict[str, Any]:
    """Empty unless the model is a voice."""
    settings = folder.settings(f"{model}.json")
    return settings if "phoneme_id_map" in settings else {}


def spoken_calls(settings: dict[str, Any], model: str, source: Any) -> RecordedCalls | None:
    """None unless the source is .txt files. The speakers of a voice that has several take turns."""
    files = find_files(paths, texts=True).files if (paths := paths_in(source)) else []
    if not files or files[0].suffix.lower() != ".txt":
        return None
    piper, calls = require("piper", "piper", "Reading text for a Piper voice"), RecordedCalls(model)
    lines = [line for file in files for line in read_lines(file, "a text file") if line.strip()]
    with as_input_error(f"Piper cannot read the texts with {model}.json", "Record its calls with bittrue.capture()"):
        voice = piper.PiperVoice(session=None, config=(config := piper.PiperConfig.from_dict(settings)))
        sentences = [voice.phonemes_to_ids(phonemes) for line in lines for phonemes in voice.phonemize(line)]
    if not sentences:
        raise InputError(f"Expected sentences in {files[0]}, but it has none. Give about 100.")
    scales = np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32)
    for number, ids in enumerate(sentences):
        speaker = {"sid": np.array([number % config.num_speakers])} if config.num_speakers > 1 else {}
        calls.add({"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales, **speaker})
    return calls

"""A folder's own image processor and feature extractor, run by transformers."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.sources.columns import Column
from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._support import limits
from bittrue._support.arrays import Array, Tensors, shape_text
from bittrue._support.errors import InputError, as_input_error
from bittrue._support.hugging_face import LOCAL_ONLY, offline_transformers

_USE_PREPROCESS = "prepare the samples yourself with --preprocess FILE.py:FUNCTION"
_GEOMETRY_SWITCHES = ("do_resize", "do_center_crop", "do_pad", "do_thumbnail", "do_align_long_axis", "do_crop_margin")
# What transformers.js reads from a configuration that names no class, by the switch that each setting turns on.
_GENERIC_SWITCHES = {"do_resize": "size", "do_center_crop": "crop_size", "do_normalize": "image_mean"}
_GENERIC_KEYS = {"image_std", "do_rescale", "rescale_factor", "resample"}.union(*_GENERIC_SWITCHES.items())
_CACHED_ROWS = 8  # each input of the model reads the same row in turn, and threads work on several rows


class Processor:
    """Turns one decoded file into arrays, by the names of the model's inputs."""

    def __init__(self, instance: Any, call: Callable[[Array], Mapping[str, Any]], decoding: Preprocessing) -> None:
        """`decoding` is what Bittrue does to a file first."""
        self.name = type(instance).__name__.removesuffix("Pil")
        self.main_output: str = instance.model_input_names[0]
        self.reads_sound = hasattr(instance, "sampling_rate")
        self.instance, self._call, self.decoding = instance, call, decoding

    def __call__(self, decoded: Array, sample_name: str) -> Tensors:
        with as_input_error(
            f"The folder's {self.name} fails on {sample_name}", f"Remove that sample, or {_USE_PREPROCESS}"
        ):
            outputs = {name: np.asarray(value) for name, value in self._call(decoded).items()}
        return {name: array[0] if array.shape[:1] == (1,) else array for name, array in outputs.items()}

    def columns(self, decoded: Column, main_input: ModelInput, inputs: Sequence[ModelInput]) -> dict[str, Column]:
        """A column for `main_input`, and one for each of `inputs` that is named like another output."""
        outputs = functools.lru_cache(_CACHED_ROWS)(lambda row: self(decoded.read(row), decoded.name(row)))

        def column(model_input: ModelInput, output: str) -> Column:
            def read(row: int) -> Array:
                array = outputs(row)[output]
                if model_input.arrange(array) is not None:
                    return array
                if "mask" in output and array.all() and all(model_input.sizes[1:]):
                    return np.ones([size or 1 for size in model_input.sizes[1:]], array.dtype)  # DETR resizes it itself
                raise InputError(
                    f"The folder's {self.name} turns {decoded.name(row)} into {shape_text(array.shape)}, which does "
                    f"not fit the model's {model_input}. Export the model with dynamic sizes, "
                    f"{'give its size with --size, ' if decoded.images else ''}or {_USE_PREPROCESS}."
                )

            return replace(decoded, read=read, finite=False)

        with offline_transformers("A folder's processor"):  # which also silences what it says on its first call
            given = outputs(0)
        found = {one.name: column(one, one.name) for one in inputs if one.name in given}
        return found | {main_input.name: column(main_input, self.main_output)}


def image_processor(folder: ModelFolder, own: Preprocessing) -> Processor | None:
    """The folder's image processor. None if it has none, or if loading fails and the options `own` replace it."""
    stated = _settings_of(folder, "image_processor")
    if not stated and "pretrained_cfg" not in folder.settings("config.json"):  # as timm has it
        return None
    try:
        instance = _load_image_processor(folder, stated)
    except InputError:
        if None in (own.size, own.divisor, own.mean, own.std):
            raise
        return None

    def call(pixels: Array) -> Any:
        if shorter and shorter**2 * max(pixels.shape[:2]) / min(pixels.shape[:2]) > limits.IMAGE_SIDE**2:
            raise ValueError(f"it would be resized to more than {limits.IMAGE_SIDE}x{limits.IMAGE_SIDE} pixels")
        if pixels.shape[-1] == 3 and pixels.dtype == np.uint8:
            return instance(images=Image.fromarray(pixels), return_tensors="np")
        return instance(images=pixels, input_data_format="channels_last", return_tensors="np")

    with as_input_error(
        f"Cannot use the image processor of {folder.name}", f"Correct its settings, or {_USE_PREPROCESS}"
    ):
        _overrule_values(instance, own)
        decoding = _overrule_geometry(instance, own)
        sides = Preprocessing.parse(**size_and_crop(instance)).size or ()  # which refuses what is past the limit
        shorter = sides[0] if len(sides) == 1 else None
        divisor = round(1 / instance.rescale_factor) if getattr(instance, "do_rescale", False) else 0
    # A divisor such as 65535 shows that deep pictures are wanted as they are stored.
    return Processor(instance, call, replace(decoding, divisor=divisor if divisor > 256 else None))


def feature_extractor(folder: ModelFolder, own: Preprocessing, *, with_mask: bool) -> Processor:
    remedy = f"Correct or install what is named, or {_USE_PREPROCESS}"
    with _loading(f"Cannot load the feature extractor of {folder.name}", remedy) as library:
        instance = _load(library.AutoFeatureExtractor, folder, stated_extractor(folder))
        rate = int(instance.sampling_rate)
    mask = {"return_attention_mask": True} if with_mask else {}

    def call(wave: Array) -> Any:
        return instance(wave.ravel(), sampling_rate=rate, return_tensors="np", **mask)

    return Processor(instance, call, Preprocessing.parse(sample_rate=own.sample_rate or rate))


def stated_extractor(folder: ModelFolder) -> dict[str, Any]:
    return _settings_of(folder, "feature_extractor", "audio_processor")


def size_and_crop(instance: Any) -> dict[str, Any]:
    """The image processor's size and crop settings, as preprocessing options."""
    settings, options = instance.to_dict(), dict[str, Any]()
    if "merge_size" in settings:  # the sizes of Qwen2-VL and its relatives are areas
        return options
    for option, switch, key in (("size", "do_resize", "size"), ("crop", "do_center_crop", "crop_size")):
        sides = settings.get(key) if settings.get(switch) else None
        if isinstance(sides, dict) and (sides.get("height") or sides.get("shortest_edge")):
            options[option] = (sides["height"], sides["width"]) if sides.get("height") else (sides["shortest_edge"],)
    return options


def _settings_of(folder: ModelFolder, *keys: str) -> dict[str, Any]:
    """One processor's settings: from the file that all share since transformers 5, or else from its own."""
    shared = folder.settings("processor_config.json")
    nested = next((shared[key] for key in keys if isinstance(shared.get(key), dict)), None)
    return nested or folder.settings("preprocessor_config.json")


def _load_image_processor(folder: ModelFolder, stated: dict[str, Any]) -> Any:
    remedy = f"Correct or install what is named, give all of --size, --divisor, --mean and --std, or {_USE_PREPROCESS}"
    with _loading(f"Cannot load the image processor of {folder.name}", remedy) as library:
        if stated and stated.keys() <= _GENERIC_KEYS and "model_type" not in folder.settings("config.json"):
            switches = {switch: key in stated for switch, key in _GENERIC_SWITCHES.items()}
            return library.BitImageProcessor(**{"resample": Image.Resampling.BILINEAR, **switches, **stated})
        return _load(library.AutoImageProcessor, folder, stated, backend="pil")


def _load(auto_class: Any, folder: ModelFolder, stated: dict[str, Any], **choices: str) -> Any:
    """Load the class that the folder names. Where it is missing, transformers would silently take another."""
    code = {**folder.settings("config.json").get("auto_map", {}), **stated.get("auto_map", {})}
    if custom := code.get(auto_class.__name__) or code.get("AutoFeatureExtractor"):
        raise ValueError(f"it is the custom code {custom}, and Bittrue runs no code from a folder")
    instance = auto_class.from_pretrained(folder.root, **LOCAL_ONLY, **choices)
    named = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    if named and _family(named) not in {_family(one.__name__) for one in type(instance).__mro__}:
        raise ValueError(f"the installed transformers has no {named}")
    return instance


def _family(class_name: str) -> str:
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", class_name).lower()


def _overrule_values(instance: Any, own: Preprocessing) -> None:
    if own.divisor is not None:
        instance.do_rescale, instance.rescale_factor = True, 1 / own.divisor
    if own.channels is not None:
        instance.do_flip_channel_order = False
    if getattr(instance, "do_normalize", False) and (own.offset or own.mean or own.std):
        mean = np.ravel(own.mean or instance.image_mean) - (own.offset or 0)
        for name, values in (("image_mean", mean), ("image_std", np.ravel(own.std or instance.image_std))):
            setattr(instance, name, values.tolist() if values.size > 1 else float(values[0]))


def _overrule_geometry(instance: Any, own: Preprocessing) -> Preprocessing:
    """If the user gives a size, crop or letterbox, Bittrue resizes, since processors differ in what `size` means."""
    decoding = replace(own, divisor=None, offset=None, mean=None, std=None)
    if own.size is None and own.crop is None and own.letterbox is None:
        return decoding
    stated = size_and_crop(instance)
    for switch in _GEOMETRY_SWITCHES:
        setattr(instance, switch, False)
    if own.letterbox is not None:
        return replace(decoding, size=own.size or stated.get("crop") or stated.get("size"))
    return replace(decoding, size=own.size or stated.get("size"), crop=own.crop or stated.get("crop"))


@contextmanager
def _loading(failure: str, remedy: str) -> Iterator[Any]:
    with offline_transformers("A folder's processor") as library, as_input_error(failure, remedy):
        yield library

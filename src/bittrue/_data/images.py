"""Image files, brought to the size, colours and layout of a model's input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bittrue._data.columns import Column
from bittrue._data.geometry import letterbox, placement
from bittrue._data.inputs import ModelInput
from bittrue._data.preprocessing import Preprocessing
from bittrue._support import limits
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError, one_line

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pgm", ".ppm", ".bmp", ".tif", ".tiff", ".webp", ".gif")
_TIFF_SUFFIXES = (".tif", ".tiff")


def image_column(paths: Sequence[Path], model_input: ModelInput, options: Preprocessing) -> Column:
    sizes, axis = model_input.sizes, model_input.colour_axis
    flattened = len(sizes) == 2
    area: Sequence[int | None]
    # A batch of images without a channel axis, NxHxW, also reads as one grey image with it, 1xHxW.
    if axis is None or (len(sizes) == 3 and axis == -3 and sizes[0] != 3):
        colours, area = (None if model_input.shape is None else 1), sizes[1:] if len(sizes) == 3 else ()
    else:
        colours, area = sizes[axis], sizes[-2:] if axis == -3 else sizes[-3:-1]
    order = options.channels or ("gray" if colours == 1 else "rgb")
    mode = "L" if order == "gray" else "RGBA" if colours == 4 else "RGB"

    def read(index: int) -> Array:
        pixels = np.asarray(_fitted(_decode(paths[index], mode), area, options, paths[index]))
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        if pixels.shape[-1] < len(mode):  # one band of measurements, which Pillow cannot colour
            pixels = np.repeat(pixels, len(mode), axis=-1)
        if order == "bgr":
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]
        elif order == "gray" and colours == 3:
            pixels = np.repeat(pixels, 3, axis=-1)
        if axis != -1:
            pixels = np.moveaxis(pixels, -1, 0)
        sample = pixels.ravel() if flattened else pixels
        if model_input.arrange(sample) is None:
            raise InputError(
                f"The image {paths[index]} comes to {shape_text(pixels.shape)}, which does not fit the model's "
                f"{model_input}. Change or leave out size, crop and channels."
            )
        return sample

    finite = not any(path.suffix.lower() in _TIFF_SUFFIXES for path in paths)
    return Column(len(paths), read, lambda index: str(paths[index]), images=True, finite=finite, decodes=True)


def _fitted(image: Image.Image, area: Sequence[int | None], options: Preprocessing, path: Path) -> Image.Image:
    if options.letterbox is not None:
        return letterbox(image, area, options)
    height, width, top, left, kept = placement(image.height, image.width, area, options)
    if kept[0] > height or kept[1] > width:
        raise InputError(
            f"The image {path} is {height}x{width}, too small for a crop of {kept[0]}x{kept[1]}. "
            "Give a size of at least the crop."
        )
    if max(kept) > limits.IMAGE_SIDE and kept != (image.height, image.width):
        raise InputError(
            f"The image {path} would be resized to {kept[0]}x{kept[1]}, and the longest side is {limits.IMAGE_SIDE}. "
            "Give a size and a crop."
        )
    if max(height, width) > limits.IMAGE_SIDE and (height, width) != (image.height, image.width):
        # Resized whole, a thin image would be far past the limit, so only the part that is kept is.
        corners = np.array([[-left, -top], [kept[1] - left, kept[0] - top]]) * image.size / (width, height)
        return image.resize(kept[::-1], Image.Resampling.BILINEAR, tuple(corners.ravel().tolist()))
    return image.resize((width, height), Image.Resampling.BILINEAR).crop((-left, -top, kept[1] - left, kept[0] - top))


def _decode(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode == "F" or (image.mode == "I" and file.format == "TIFF"):
                return image.convert("F")  # floats and signed integers have no nominal range to scale by
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale
                image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
            if image.mode == "P":
                image = image.convert("RGBA")
            return image.convert(mode)
    except Exception as error:  # each of Pillow's decoders has its own
        raise InputError(f"Cannot read {path} as an image: {one_line(error)}. Replace or remove it.") from error

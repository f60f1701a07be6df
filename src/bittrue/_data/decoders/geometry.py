"""Where an image lies in the model's input after resizing, and cropping or letterboxing."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.errors import InputError


class ImagePlacement(NamedTuple):
    height: int  # of the resized picture
    width: int
    top: int  # of its corner in the input: negative where it is cropped
    left: int
    area: tuple[int, int]  # the input's height and width


def placement(height: int, width: int, area: Sequence[int | None], options: Preprocessing) -> ImagePlacement:
    """`area` is the height and width of the model's input, which serve if neither size nor crop is given."""
    size, crop = options.size, options.crop
    if options.letterbox is not None:
        return _letterboxed(height, width, (size[0], size[-1]) if size else area, options)
    if size is not None and len(size) == 1 and crop is not None:
        shorter = min(height, width)
        height, width = height * size[0] // shorter, width * size[0] // shorter
    elif size is not None:
        height, width = size[0], size[-1]
    elif crop is None and area:
        # Where the model fixes only one side, the other follows the image's proportions.
        ratio = area[0] / height if area[0] else area[1] / width if area[1] else 1
        height, width = area[0] or max(1, round(height * ratio)), area[1] or max(1, round(width * ratio))
    kept = (height, width) if crop is None else (crop[0], crop[-1])
    return ImagePlacement(height, width, -((height - kept[0]) // 2), -((width - kept[1]) // 2), kept)


def _letterboxed(height: int, width: int, area: Sequence[int | None], options: Preprocessing) -> ImagePlacement:
    if len(area) != 2 or not area[0] or not area[1]:
        raise InputError("A letterbox needs a size to fill, and the model fixes none. Give one, as in --size 640.")
    ratio = min(area[0] / height, area[1] / width)
    height, width = max(1, round(height * ratio)), max(1, round(width * ratio))
    corner = (0, 0) if options.letterbox_align == "top-left" else ((area[0] - height) // 2, (area[1] - width) // 2)
    return ImagePlacement(height, width, *corner, (area[0], area[1]))


def letterbox(image: Image.Image, area: Sequence[int | None], options: Preprocessing) -> Image.Image:
    place = placement(image.height, image.width, area, options)
    canvas = Image.new(image.mode, place.area[::-1], (options.letterbox or 0,) * len(image.getbands()))
    canvas.paste(image.resize((place.width, place.height), Image.Resampling.BILINEAR), (place.left, place.top))
    return canvas

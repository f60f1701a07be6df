"""Convert image files to the size, colours and layout of a model's input."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bittrue._data.decoders.geometry import letterbox, placement
from bittrue._data.decoders.image_files import TIFF_SUFFIXES, ImageFrame, page_numbers, read_pages
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.sources.columns import Column, Spool
from bittrue._support import limits
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError

_SENSOR_BITS = 14  # cameras and scanners save counts of 10, 12 or 14 bits in files of 16


def image_column(paths: Sequence[Path], model_input: ModelInput, options: Preprocessing) -> tuple[Column, list[Path]]:
    """The images as a column, and each sample's file. Each page is a sample, unless the pages are the channels."""
    sizes, axis = model_input.sizes, model_input.colour_axis
    flattened = len(sizes) == 2
    area: Sequence[int | None]
    # A batch of images without a channel axis, NxHxW, also reads as one grey image with it, 1xHxW.
    if axis is None or (len(sizes) == 3 and axis == -3 and sizes[0] != 3):
        colours, area = (None if model_input.shape is None else 1), sizes[1:] if len(sizes) == 3 else ()
    else:
        colours, area = sizes[axis], sizes[-2:] if axis == -3 else sizes[-3:-1]
    pages = {path: page_numbers(path) for path in paths}
    stacked = colours not in (1, 3, 4) and all(len(numbers) == colours for numbers in pages.values())
    order = "gray" if stacked else options.channels or ("gray" if colours == 1 else "rgb")
    mode = "L" if order == "gray" else "RGBA" if colours == 4 else "RGB"
    places = [(path, at) for path in paths for at in range(1 if stacked else len(pages[path]))]

    @functools.cache
    def hold_counts() -> bool:
        """Whether all 16-bit images use so few bits that they must hold a sensor's raw counts."""
        every = (page for path, numbers in pages.items() for page in read_pages(path, numbers, "RGB"))
        return all(page.white == 65535 and page.pixels.max() < 1 << _SENSOR_BITS for page in every if page.is_deep)

    def decode(path: Path) -> Iterator[Array]:
        for page in read_pages(path, pages[path], mode):
            values = page.pixels
            if page.is_deep and page.white and not _takes_stored_values(model_input, options, hold_counts):
                values = values.astype(np.float32) * 255 / np.float32(page.white)
            yield _typed(_fitted_pixels(values, area, options, path), page, model_input, options, path)

    page_of = _paged(decode, lambda path: len(pages[path]))

    def name(index: int) -> str:
        path, at = places[index]
        return str(path) if stacked or len(pages[path]) == 1 else f"page {pages[path][at] + 1} of {path}"

    def read(index: int) -> Array:
        path, at = places[index]
        pixels = _stack(list(decode(path)), path) if stacked else page_of(path, at)
        if order == "bgr":
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]
        elif order == "gray" and colours == 3:
            pixels = np.repeat(pixels, 3, axis=-1)
        if axis != -1:
            pixels = np.moveaxis(pixels, -1, 0)
        sample = pixels.ravel() if flattened else pixels
        if model_input.arrange(sample) is None:
            raise InputError(
                f"The image {name(index)} comes to {shape_text(pixels.shape)}, which does not fit the model's "
                f"{model_input}. Change or leave out size, crop and channels."
            )
        return sample

    finite = not any(path.suffix.lower() in TIFF_SUFFIXES for path in paths)
    return Column(len(places), read, name, images=True, finite=finite, decodes=True), [path for path, _ in places]


def _paged(decode: Callable[[Path], Iterator[Array]], count: Callable[[Path], int]) -> Callable[[Path, int], Array]:
    """Read pages by number. Animation frames build on each other, so a file of several is decoded once, to disk."""
    spool, places, lock = functools.cache(Spool), dict[Path, list[int]](), threading.Lock()

    def read(path: Path, at: int) -> Array:
        if count(path) == 1:
            (pixels,) = decode(path)
            return pixels
        with lock:
            if path not in places:
                places[path] = [*map(spool().append, decode(path))]
        return spool()[places[path][at]]

    return read


def _stack(pages: Sequence[Array], path: Path) -> Array:
    if len({page.shape for page in pages}) > 1:
        raise InputError(f"The pages of {path} are the model's channels, but differ in size. Give a size.")
    return np.dstack(pages)


def _takes_stored_values(model_input: ModelInput, options: Preprocessing, hold_counts: Callable[[], bool]) -> bool:
    """Whether pixels of over 8 bits are fed as stored, rather than scaled to the range 0 to 255."""
    if options.divisor is not None:
        return options.divisor == 1 or options.divisor > 256
    is_wide = model_input.dtype.kind in "iu" and model_input.dtype.itemsize > 1 and model_input.qparams is None
    numbers = (options.offset or 0, *(options.mean or ()), *(options.std or ()))
    return is_wide or max(map(abs, numbers)) > 256 or hold_counts()


def _typed(values: Array, page: ImageFrame, model_input: ModelInput, options: Preprocessing, path: Path) -> Array:
    """Round the fractions from scaling and resizing, if the input takes integer pixels."""
    is_raw = model_input.real_dtype.kind in "iu" or (model_input.dtype == np.uint8 and not options.normalizes)
    if not is_raw or values.dtype.kind != "f" or page.pixels.dtype.kind == "f":
        return values
    if model_input.dtype != np.uint8 or options.normalizes or not page.is_deep:
        return np.asarray(np.rint(values))
    if np.rint(values.max()) > 255:
        raise InputError(
            f"{path} holds counts up to {page.pixels.max()} in 16 bits, and the model's {model_input} takes 8. "
            "Scale them as in training: save 8-bit pictures, or use --preprocess FILE.py:FUNCTION."
        )
    return np.asarray(np.rint(values), np.uint8)


def _fitted_pixels(pixels: Array, area: Sequence[int | None], options: Preprocessing, path: Path) -> Array:
    """Resize and crop. Pillow handles colour only in 8 bits, so deeper images go band by band."""
    parts = [pixels] if pixels.dtype == np.uint8 else np.dsplit(pixels.astype(np.float32), pixels.shape[-1])
    images = (Image.fromarray(part[..., 0] if part.shape[-1] == 1 else part) for part in parts)
    return np.dstack([np.asarray(_fitted(image, area, options, path)) for image in images])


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

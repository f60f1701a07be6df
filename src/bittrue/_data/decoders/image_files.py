"""Decode image files with their EXIF orientation, all their pages and their full bit depth."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from bittrue._support import limits
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, as_input_error

TIFF_SUFFIXES = (".tif", ".tiff")
_PNG_SUFFIXES = (".png", ".apng")
_PAGED_SUFFIXES = (*TIFF_SUFFIXES, *_PNG_SUFFIXES, ".gif", ".webp", ".avif")  # a JPEG's further frames are previews
IMAGE_SUFFIXES = (*_PAGED_SUFFIXES, ".jpg", ".jpeg", ".jfif", ".jpe", ".bmp", ".pbm", ".pgm", ".ppm", ".pnm")

_PREVIEW_OR_MASK = 0b101  # the bits of a TIFF's NewSubfileType for pages that only repeat another
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
# Dropping alpha loses a drawing if this share of it has the colour of the transparent background, to within a tenth.
_LOST_SHARE, _SAME_COLOUR = 0.25, 0.1


@dataclass(frozen=True)
class ImageFrame:
    """One page of a TIFF, one frame of an animation, or a whole still image."""

    pixels: Array  # [row, column, band], as stored
    white: int | None  # None for floats and signed integers, which have no nominal range

    @property
    def is_deep(self) -> bool:
        """Whether it has a nominal range of more than 8 bits."""
        return self.white is not None and self.white > 255


@contextmanager
def reading_image(path: Path) -> Iterator[Image.Image]:
    with as_input_error(f"Cannot read {path} as an image", "Replace or remove it"), Image.open(path) as file:
        file.filename = ""  # else Pillow maps an uncompressed TIFF, and scrambles one that is stored on its side
        yield file


def page_numbers(path: Path) -> list[int]:
    """The numbers of a TIFF's pages or of an animation's frames, without previews."""
    suffix = path.suffix.lower()
    if suffix in _PNG_SUFFIXES:
        # Most are still. One that is damaged, or of another format, is left to the decoder.
        with suppress(OSError, SyntaxError, ValueError), PngImagePlugin.PngImageFile(path) as png:
            return _page_numbers(png, path)
    elif suffix in _PAGED_SUFFIXES:
        with reading_image(path) as file:
            return _page_numbers(file, path)
    return [0]


def _page_numbers(file: Any, path: Path) -> list[int]:
    count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
    if count > 1 and count * file.width * file.height > limits.INPUT_VALUES:
        raise InputError(f"The {count:,} pages of {path} have over {limits.INPUT_VALUES:,} pixels. Give some of them.")
    if file.format != "TIFF":
        return list(range(count > 1 and bool(file.info.get("default_image")), count))  # a cover is no frame
    numbers = []
    for number in range(count):
        file.seek(number)
        if not file.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            numbers.append(number)
    return numbers or [0]


def read_pages(path: Path, numbers: Sequence[int], mode: str) -> Iterator[ImageFrame]:
    """`mode` is L, RGB or RGBA."""
    with reading_image(path) as file:
        for number in numbers:
            file.seek(number)
            yield _in_mode(_stored(file, path), mode)


def _stored(file: Any, path: Path) -> ImageFrame:
    """The current page at its stored depth: grey or RGB, with or without alpha."""
    arguments = file.tile[0].args if file.tile else None
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) else arguments)
    if file.format == "PPM" and file.mode != "F" and isinstance(arguments, tuple) and arguments[-1] > 255:
        return ImageFrame(netpbm_values(file, path), arguments[-1])
    bits = max(file.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) if file.format == "TIFF" else None
    if bits == 16 and len(file.getbands()) > 1 and file.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise InputError(f"{path} keeps its 16-bit colours in separate planes. Save it with interleaved pixels.")
    if deep := _DEEP_COLOUR.fullmatch(raw_mode):
        return ImageFrame(_deep_colours(file, path, *deep.groups()), 65535)
    image = ImageOps.exif_transpose(file)
    if image.mode == "F" or (image.mode == "I" and file.format == "TIFF"):
        return ImageFrame(np.atleast_3d(np.asarray(image)), None)
    if image.mode.startswith("I"):
        return ImageFrame(np.atleast_3d(np.asarray(image)).astype(np.uint16), 2 ** (bits or 16) - 1)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return ImageFrame(np.atleast_3d(np.asarray(image.convert(mode))), 255)


def netpbm_values(file: Any, path: Path) -> Array:
    """The raw values of a PGM or PPM file with its own maximum, which Pillow would stretch to the full range."""
    tile, shape = file.tile[0], (file.height, file.width, len(file.getbands()))
    content = path.read_bytes()[tile.offset :]
    if tile.codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", content).split()).astype(np.uint16)
    else:
        values = np.frombuffer(content, ">u2" if tile.args[-1] > 255 else "u1", int(np.prod(shape)))
    return values[: np.prod(shape)].astype(np.uint16).reshape(shape)


def _deep_colours(file: Any, path: Path, bands: str, order: str) -> Array:
    """Decode 16-bit colour. Pillow keeps only the high byte, so the file is read again in the other byte order."""

    def decoded(image: Any, raw_mode: str) -> Array:
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in image.tile
        ]
        return np.asarray(ImageOps.exif_transpose(image), np.uint16)

    if bands == "LA":  # its four bytes pass for four bands
        parts = decoded(file, "RGBA")
        return np.asarray(parts[..., ::2] << 8 | parts[..., 1::2])
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    with reading_image(path) as again:
        again.seek(file.tell())
        low = decoded(again, f"{bands};16{'L' if is_big_endian else 'B'}")
        return np.asarray(decoded(file, f"{bands};16{order}") << 8 | low)


def _in_mode(page: ImageFrame, mode: str) -> ImageFrame:
    pixels, white = page.pixels, page.white
    if white is None:
        return ImageFrame(np.repeat(pixels, len(mode), axis=-1), None)
    has_alpha = pixels.shape[-1] in (2, 4)
    colours, alpha = (pixels[..., :-1], pixels[..., -1:]) if has_alpha else (pixels, None)
    if alpha is not None and mode != "RGBA":
        colours = _without_alpha(colours, alpha, white)
    if mode == "L" and colours.shape[-1] == 3:
        grey = np.rint(colours @ _LUMA) if page.is_deep else Image.fromarray(colours).convert("L")
        colours = np.atleast_3d(np.asarray(grey)).astype(pixels.dtype)
    elif mode != "L" and colours.shape[-1] == 1:
        colours = np.repeat(colours, 3, axis=-1)
    if mode == "RGBA":
        colours = np.dstack([colours, np.full_like(colours[..., :1], white) if alpha is None else alpha])
    return ImageFrame(colours, white)


def _without_alpha(colours: Array, alpha: Array, white: int) -> Array:
    """Drop alpha, as training does. If only alpha sets a drawing off from its background, composite it instead."""
    is_background = alpha[..., 0] == alpha.min()
    if is_background.all():
        return colours
    background = colours[np.unravel_index(is_background.argmax(), is_background.shape)].astype(np.float32)
    like_background = np.abs(colours - background).max(axis=-1) <= _SAME_COLOUR * white
    if not like_background[is_background].all() or like_background[~is_background].mean() < _LOST_SHARE:
        return colours
    backdrop = 0 if background.min() > white / 2 else white  # pale ink needs a dark one
    opacity = alpha / np.float32(white)
    return np.asarray(np.rint(colours * opacity + backdrop * (1 - opacity)), colours.dtype)

"""Pictures and sound arrive with all that their files store, or are refused with the cause."""

import struct
import zlib

import numpy as np
import pytest
import soundfile
import tifffile
from PIL import Image
from support import build

import bittrue
from bittrue import InputError

RNG = np.random.default_rng(0)
DEEP = RNG.integers(0, 65536, (7, 6, 4)).astype(np.uint16)
COUNTS = DEEP >> 4


def fed(shape, source, dtype="float", **options):
    model = build(f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")
    return bittrue.run(model, source, **options)["y"]


def write_png(path, pixels):
    """Pillow writes no 16-bit colour. Each row is stored as its difference from that above."""
    rows = np.frombuffer(pixels.astype(">u2").tobytes(), np.uint8).reshape(len(pixels), -1)
    data = b"".join(b"\2" + row.tobytes() for row in np.diff(rows, axis=0, prepend=np.uint8(0)))
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, (0, 4, 2, 6)[pixels.shape[2] - 1], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(data), b"IEND"
    body = b"".join(struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def write_netpbm(path, pixels, white=65535):
    header = f"P{5 + (pixels.shape[2] == 3)} {pixels.shape[1]} {len(pixels)} {white}\n"
    path.write_bytes(header.encode() + pixels.astype(">u2").tobytes())


WRITERS = {
    "a.png": write_png,
    "a.pnm": write_netpbm,
    "a.tif": lambda path, pixels: tifffile.imwrite(path, pixels.squeeze(), rowsperstrip=2),
    "big-endian.tif": lambda path, pixels: tifffile.imwrite(path, pixels.squeeze(), byteorder=">"),
    "zip.tif": lambda path, pixels: tifffile.imwrite(path, pixels.squeeze(), compression="zlib", predictor=True),
    "zip-big.tif": lambda path, pixels: tifffile.imwrite(path, pixels.squeeze(), compression="zlib", byteorder=">"),
}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("name", WRITERS)
def test_deep_pictures_keep_every_level(name, bands, tmp_path):
    shape, deep, counts = f"N,7,6,{bands}", DEEP[..., :bands], COUNTS[..., :bands]
    WRITERS[name](tmp_path / name, deep)
    assert np.array_equal(fed(shape, tmp_path, "uint16")[0], deep)
    assert fed(shape, tmp_path)[0] == pytest.approx(deep / 257)
    assert np.array_equal(fed(shape, tmp_path, "uint8")[0], np.rint(deep / 257))
    for divisor in (255, 65535):
        assert fed(shape, tmp_path, divisor=divisor)[0] == pytest.approx(deep / 65535)
    WRITERS[name](tmp_path / name, counts)
    assert np.array_equal(fed(shape, tmp_path)[0], counts)
    assert fed(shape, tmp_path, divisor=4095)[0] == pytest.approx(counts / 4095)
    with pytest.raises(InputError, match=f"counts up to {counts.max()} .* takes 8"):
        fed(shape, tmp_path, "uint8")


def test_deep_pictures_with_alpha_a_maximum_or_another_size(tmp_path):
    write_png(path := tmp_path / "a.png", DEEP)
    assert np.array_equal(fed("N,7,6,4", path, "uint16")[0], DEEP)
    write_png(path, DEEP[..., :2])
    assert np.array_equal(fed("N,7,6,4", path, "uint16")[0], DEEP[..., [0, 0, 0, 1]])
    write_png(path, np.full((7, 6, 3), [1001, 2002, 3003]))
    assert (fed("N,5,5,3", path, "uint16") == [1001, 2002, 3003]).all()
    assert (fed("N,1,3,5", path, "uint16") == round(0.299 * 1001 + 0.587 * 2002 + 0.114 * 3003)).all()
    write_netpbm(path := tmp_path / "a.pgm", COUNTS[..., :1], 4095)
    assert np.array_equal(fed("N,7,6,1", path, "uint16")[0], COUNTS[..., :1])
    assert fed("N,7,6,1", path)[0] == pytest.approx(COUNTS[..., :1] / 4095 * 255)
    tifffile.imwrite(path := tmp_path / "a.tif", DEEP[..., :3].T, photometric="rgb", planarconfig="separate")
    with pytest.raises(InputError, match="separate planes"):
        fed("N,3,6,7", path)


def test_a_dark_picture_has_the_scale_of_the_others(tmp_path):
    write_png(tmp_path / "1.png", COUNTS[..., :1])
    write_png(tmp_path / "2.png", DEEP[..., :1])
    assert fed("N,7,6,1", tmp_path) == pytest.approx(np.stack([COUNTS, DEEP])[..., :1] / 257)


@pytest.mark.parametrize(("ink", "paper"), [(0, "white"), (255, "black")])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_ground_is_laid_on_paper(mode, ink, paper, tmp_path):
    drawing = Image.new("RGBA", (4, 1), (ink,) * 3)
    drawing.putalpha(Image.fromarray(np.array([[0, 255, 100, 0]], np.uint8)))
    (drawing.quantize() if mode == "P" else drawing.convert(mode)).save(tmp_path / "a.png")
    seen = Image.alpha_composite(Image.new("RGBA", (4, 1), paper), drawing)
    assert np.array_equal(fed("N,H,W,3", tmp_path)[0], seen.convert("RGB"))
    assert np.array_equal(fed("N,1,1,4", tmp_path)[0, 0], seen.convert("L"))


def test_a_photo_loses_only_its_alpha(tmp_path):
    pixels = (DEEP >> 8).astype(np.uint8)
    for cut_out in (0, 2):
        pixels[:cut_out] = 0
        Image.fromarray(pixels).save(tmp_path / "a.png")
        assert np.array_equal(fed("N,7,6,3", tmp_path)[0], pixels[..., :3])


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_each_page_or_frame_is_a_sample(suffix, tmp_path):
    first, *others = (Image.new("RGB", (2, 2), (grey,) * 3) for grey in (10, 120, 250))
    first.save(tmp_path / f"1.{suffix}", save_all=True, append_images=others, lossless=True)
    first.save(tmp_path / f"2.{suffix}", lossless=True)
    assert fed("N,3,2,2", tmp_path)[:, 0, 0, 0].tolist() == [10, 120, 250, 10]


def test_pages_can_be_channels_and_a_preview_is_no_page(tmp_path):
    stack = RNG.integers(0, 65536, (5, 7, 6)).astype(np.uint16)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(stack, photometric="minisblack")
        file.write(stack[0, ::2, ::2], subfiletype=1)
    assert np.array_equal(fed("N,5,7,6", tmp_path, "uint16"), stack[None])
    assert np.array_equal(fed("N,1,7,6", tmp_path, "uint16"), stack[:, None])


@pytest.mark.parametrize("name", ["a.jfif", "a.AVIF"])
def test_other_ordinary_formats(name, tmp_path):
    Image.new("RGB", (8, 8), (200, 50, 100)).save(tmp_path / name, quality=100)
    assert np.abs(fed("N,8,8,3", tmp_path) - [200, 50, 100]).max() <= 2


def sweep(rate, seconds):
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * 500 * time**2)


@pytest.mark.parametrize(("rate", "length"), [(32000, 16000), (44100, 15600), (8000, 16000)])
def test_a_clip_that_fills_the_input_at_16_khz_is_not_cut_or_padded_unasked(rate, length, tmp_path):
    soundfile.write(tmp_path / "a.wav", sweep(rate, 1), rate)
    with pytest.raises(InputError, match=f"at {rate} Hz.*--sample-rate 16000"):
        fed(f"N,{length}", tmp_path)
    resampled = fed(f"N,{length}", tmp_path, sample_rate=16000)[0]
    assert np.abs(resampled - sweep(16000, 1)[:length])[:-200].max() < 2e-3


def test_a_clip_is_cut_at_a_high_rate_only_if_that_is_stated(tmp_path):
    soundfile.write(tmp_path / "a.wav", sweep(32000, 1.5), 32000)
    assert fed("N,48000", tmp_path)[0] == pytest.approx(sweep(32000, 1.5), abs=1e-4)
    with pytest.raises(InputError, match=r"1\.5 s at 32000 Hz.* only 0\.5 s.*--sample-rate"):
        fed("N,16000", tmp_path)
    with pytest.warns(UserWarning, match="is cut from 1 clip"):
        assert fed("N,32000", tmp_path, sample_rate=32000)[0] == pytest.approx(sweep(32000, 1), abs=1e-4)

"""Samples as a model receives them: each test runs an Identity model and looks at what comes out."""

import numpy as np
import onnx
import pytest
import soundfile
import torch
from PIL import Image
from support import build, normal

import bittrue
from bittrue import InputError


def echo(shape, dtype="float"):
    return build(f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")


def fed(shape, data, dtype="float", **options):
    return bittrue.run(echo(shape, dtype), data, **options)["y"]


PAIR = build("(float[N,2] a, int64[N,3] b) => (float[N,2] p, int64[N,3] q) { p = Identity(a) q = Identity(b) }")
IMAGES = normal(5, 3, 4, 6)


@pytest.mark.parametrize(
    "data",
    [IMAGES, IMAGES.astype(">f8"), np.asfortranarray(IMAGES), IMAGES[:, None], IMAGES.transpose(0, 2, 3, 1)],
    ids=["plain", "big-endian-double", "fortran", "batch-axis", "channels-last"],
)
@pytest.mark.parametrize("container", ["memory", "npy", "npz", "compressed", "list", "files"])
def test_arrays_in_every_form(data, container, tmp_path):
    source = data
    if container == "npy":
        np.save(source := tmp_path / "x.npy", data)
    elif container in ("npz", "compressed"):
        save = np.savez if container == "npz" else np.savez_compressed
        save(source := tmp_path / "x.npz", pictures=data, path=np.array(list("abcde")), y=np.arange(5))
    elif container == "list":
        source = list(data)
    elif container == "files":
        for index, sample in enumerate(data):
            np.save((source := tmp_path) / f"{8 + index}.npy", sample)
    assert np.array_equal(fed("N,3,4,6", source), IMAGES)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (sample for sample in IMAGES),
        lambda: iter([IMAGES[:2], IMAGES[2:]]),
        lambda: ({"x": sample[None], "id": "name"} for sample in IMAGES),
        lambda: [(sample, 1) for sample in IMAGES],
        lambda: (IMAGES, np.arange(5)),
        lambda: {"x": iter(IMAGES)},
        lambda: torch.from_numpy(IMAGES).requires_grad_(),
        lambda: torch.utils.data.DataLoader([(sample, 0) for sample in IMAGES], batch_size=2),
        lambda: torch.utils.data.TensorDataset(torch.from_numpy(IMAGES), torch.arange(5)),
    ],
)
@pytest.mark.parametrize("batch", ["N", "1", "2", "8"])
def test_iterables_at_any_batch_size(make, batch):
    assert np.array_equal(fed(f"{batch},3,4,6", make()), IMAGES)


def test_a_generator_that_reuses_its_buffer():
    def items():
        buffer = np.empty_like(IMAGES[0])
        for sample in IMAGES:
            buffer[:] = sample
            yield buffer

    assert np.array_equal(fed("N,3,4,6", items()), IMAGES)


def test_collate_turns_items_into_arrays():
    assert np.array_equal(fed("N,3,4,6", range(5), collate=lambda index: IMAGES[index]), IMAGES)


def test_a_lone_sample_and_a_missing_channel_axis():
    assert np.array_equal(fed("N,3,4,6", IMAGES[0]), IMAGES[:1])
    assert np.array_equal(fed("1,1,4,6", IMAGES[:, 0]), IMAGES[:, :1])
    assert np.array_equal(fed("1,4,6,1", IMAGES[:, 0]), IMAGES[:, 0, ..., None])


def test_samples_of_varying_length():
    clips = [normal(length, 2) for length in (3, 5)]
    found = bittrue.run(echo("N,T,2"), clips)
    assert list(found) == ["y/0", "y/1"]
    assert np.array_equal(found["y/1"], clips[1])


def test_a_time_major_item_is_not_split_into_frames():
    model = build("(float[time,batch,2] x) => (float[1,batch,2] y) { y = ReduceMax<axes=[0]>(x) }")
    assert bittrue.run(model, [normal(7, 1, 2), normal(4, 1, 2)])["y"].shape == (2, 1, 2)


def test_several_inputs_by_name_by_shape_by_position_and_from_files(tmp_path):
    a, b = normal(4, 2), np.arange(12).reshape(4, 3)
    np.savez(tmp_path / "shapes.npz", second=b, first=a)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    named_files = [f"b={tmp_path}/b.npy", f"a={tmp_path}/a.npy"]
    for source in ({"b": b, "a": a}, tmp_path / "shapes.npz", zip(a, b, strict=True), (a, b), named_files):
        found = bittrue.run(PAIR, source)
        assert np.array_equal(found["p"], a)
        assert np.array_equal(found["q"], b)


def test_a_scalar_input_serves_every_sample_and_is_not_normalized(tmp_path):
    model = build("(float[N,2] x, float rate) => (float[N,2] y) { y = Mul(x, rate) }")
    np.save(tmp_path / "x.npy", np.ones((3, 2)))
    for source in ([str(tmp_path / "x.npy"), "rate=16000"], {"x": np.ones((3, 2)), "rate": 16000}):
        assert bittrue.run(model, source, divisor=2)["y"].tolist() == [[8000, 8000]] * 3


def test_normalization_order_and_channel_axis():
    options = {"divisor": 2, "offset": 1, "mean": "1,2,3", "std": [1, 2, 4]}
    assert fed("N,3,1,2", np.full((1, 3, 1, 2), 10), **options)[0, :, 0, 0].tolist() == [5, 2, 0.75]
    assert fed("N,2,2,3", np.full((1, 2, 2, 3), 10), **options)[0, 0, 0].tolist() == [5, 2, 0.75]


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.mark.parametrize("suffix", ["png", "PNG", "ppm", "bmp"])
def test_lossless_images_come_in_the_models_layout_unscaled(suffix, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / f"a [1] é.{suffix}")
    (tmp_path / "README").write_text("stray")
    (tmp_path / f"._a.{suffix}").write_text("stray")
    assert np.array_equal(fed("N,3,6,8", tmp_path)[0], PIXELS.transpose(2, 0, 1))
    assert np.array_equal(fed("N,H,W,3", tmp_path, "uint8", channels="bgr")[0], PIXELS[..., ::-1])


def test_grey_sixteen_bit_and_jpeg_images(tmp_path):
    grey = PIXELS[..., 0]
    Image.fromarray(grey).save(tmp_path / "1.pgm")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "2.png")
    Image.fromarray(grey).save(tmp_path / "3.jpg", quality=100)
    for shape in ("N,1,6,8", "N,6,8,1", "N,6,8", "N,48"):
        assert np.abs(fed(shape, tmp_path).reshape(3, 6, 8) - grey).max() <= 2
    assert np.array_equal(fed("N,3,6,8", tmp_path / "1.pgm")[0], [grey] * 3)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(fed("N,H,W,3", tmp_path)[0], PIXELS)


def test_resizing_and_cropping(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    assert fed("N,3,12,10", tmp_path).shape == (1, 3, 12, 10)
    assert fed("N,3,12,W", tmp_path).shape == (1, 3, 12, 16)
    assert fed("N,3,H,W", tmp_path, size="4x5").shape == (1, 3, 4, 5)
    assert np.array_equal(fed("N,H,W,3", tmp_path, size=6, crop=2)[0], PIXELS[2:4, 3:5])


def test_globs_come_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        Image.new("L", (1, 1), number).save(tmp_path / f"frame{number}.png")
    Image.new("L", (1, 1), 99).save(tmp_path / "other.png")
    assert fed("N,1,1,1", f"{tmp_path}/frame*.png").ravel().tolist() == [1, 2, 10]


WAVE = np.sin(np.arange(50) / 3) / 2


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT"])
@pytest.mark.parametrize("stereo", [False, True])
def test_wav_files_of_any_depth_are_padded_or_cut_to_the_model(subtype, stereo, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([WAVE * 1.5, WAVE / 2], 1) if stereo else WAVE, 16000, subtype)
    assert fed("N,T", tmp_path)[0] == pytest.approx(WAVE, abs=0.01)
    assert fed("1,1,60", tmp_path).ravel() == pytest.approx(np.pad(WAVE, (0, 10)), abs=0.01)
    assert fed("1,40,1", tmp_path).ravel() == pytest.approx(WAVE[:40], abs=0.01)
    assert fed("N,T", tmp_path, "int16")[0] / 32768 == pytest.approx(WAVE, abs=0.01)


def test_mixed_sample_rates_are_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", WAVE, 16000)
    soundfile.write(tmp_path / "b.wav", WAVE, 8000)
    with pytest.raises(InputError, match=r"a\.wav at 16000 Hz and .*b\.wav at 8000 Hz"):
        fed("N,T", tmp_path)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (echo("N,3,4,6"), normal(2, 3, 5, 6), {}, r"'x' \(Nx3x4x6\), but sample 0 of the data is 3x5x6"),
        (echo("N,3,4,6"), [IMAGES[0], IMAGES[0, :2]], {}, "item 1 of the data is 2x4x6"),
        (echo("N,3,4,6"), normal(2, 3, 8, 8), {"size": "4x6"}, "is 3x8x8"),
        (echo("N,2"), np.zeros((0, 2)), {}, "there are none"),
        (echo("N,2"), iter([]), {}, "gave none"),
        (echo("N,2"), "missing/*.png", {}, "no file or folder matches"),
        (echo("N,2"), object(), {}, "got object"),
        (echo("N,2"), np.array([["a", "b"]]), {}, "not numbers"),
        (echo("N,2"), {"p": normal(3, 2), "q": normal(3, 2)}, {}, "Name each array"),
        (echo("N,2"), ["xx=a.npy"], {}, "no input 'xx'.*Did you mean 'x'"),
        (echo("N,2", "uint8"), normal(3, 2), {}, "Expected uint8 values"),
        (echo("N,2"), normal(3, 2), {"divisor": 0}, "divisor is zero"),
        (echo("N,2"), normal(3, 2), {"mean": "1,2,3"}, "mean has 3 values"),
        (echo("N,2"), normal(3, 2), {"size": "big"}, "size cannot be 'big'"),
        (echo("N,2"), normal(3, 2), {"channels": "grey"}, "Did you mean 'gray'"),
        (PAIR, normal(3, 2), {}, "NAME=SOURCE"),
        (PAIR, {"a": normal(3, 2)}, {}, "no samples for the model's input 'b'"),
        (PAIR, {"a": normal(3, 2), "b": np.zeros((4, 3))}, {}, "3 for 'a' and 4 for 'b'"),
    ],
)
def test_bad_samples_are_refused_with_their_cause(model, data, options, message):
    with pytest.raises(InputError, match=message):
        bittrue.run(model, data, **options)


def test_damaged_and_unsafe_files_are_refused_by_name(tmp_path):
    np.save(tmp_path / "cut.npy", normal(9, 2))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-4])
    np.savez(tmp_path / "objects.npz", x=np.array([[{}, {}]]))
    np.savez(tmp_path / "labels.npz", x=normal(1, 2), y=np.array([{}]))
    for name in ("junk.npz", "junk.png", "junk.wav"):
        (tmp_path / name).write_text("junk")
    for file in tmp_path.iterdir():
        with pytest.raises(InputError, match=file.name):
            fed("N,2", file)


# Says "class 1" for a bright image and "class 0" for a dark one.
BRIGHTNESS = build(
    "(float[N,1,1,1] x) => (float[N,2] y) { f = Flatten(x) y = Gemm(f, w, b) }", w=[[-1.0, 1.0]], b=[128.0, -128.0]
)


def write_images(folder, dark, bright):
    for name, level in ((dark, 20), (bright, 230)):
        (folder / name).mkdir(parents=True)
        for index in range(2):
            Image.new("L", (1, 1), level + index).save(folder / name / f"{level + index}.png")
    return folder


def accuracy(source, **options):
    return bittrue.quantize(BRIGHTNESS, source, eval=source, effort="fast", **options).summary.accuracy.float_top1


def test_class_folders_by_alphabet_by_number_and_by_list(tmp_path):
    assert accuracy(write_images(tmp_path / "numbers", "0", "1")) == 1
    assert accuracy(write_images(tmp_path / "letters", "dark", "light")) == 1
    words = write_images(tmp_path / "words", "night", "day")
    assert bittrue.quantize(BRIGHTNESS, words, effort="fast").summary.accuracy is None  # not the alphabet's order
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfnight\r\n\r\nday\r\n")
    assert accuracy(words, classes=tmp_path / "classes.txt") == 1
    with pytest.raises(InputError, match=r"'day'.*Did you mean 'days'"):
        accuracy(words, classes=["night", "days"])


@pytest.mark.parametrize(
    "text",
    [
        "0\n0\n1\n0\n",
        "label\r\n0\r\n0\r\n\r\n1\r\n0\r\n",
        "file,label\n231.png,0\n20.png,0\n230.png,1\n21.png,0\n",
        "b/231.png 0\na/20.png 0\nb/230.png 1\na/21.png 0\n",
        '"231";0\n"20";0\n"230";1\n"21";0\n;\n',
    ],
)
def test_label_files(text, tmp_path):
    (tmp_path / "labels.txt").write_text(text, newline="")
    assert accuracy(write_images(tmp_path / "images", "a", "b"), labels=tmp_path / "labels.txt") == 0.75


def test_labels_beside_arrays(tmp_path):
    x, y = np.float32([20, 230, 240, 10]).reshape(4, 1, 1, 1), np.array([0, 1, 1, 1])
    np.savez(tmp_path / "data.npz", x=x, labels=np.eye(2)[y])
    assert accuracy(tmp_path / "data.npz") == accuracy(list(zip(x, y, strict=True))) == accuracy(x, labels=y) == 0.75
    with pytest.raises(InputError, match="each of 4 samples, but found 3 labels"):
        accuracy(x, labels=y[:3])


def test_outputs_keep_the_models_names_and_types(cli, tmp_path):
    onnx.save(build("(float[N,2] x) => (int64[N,1] file) { file = ArgMax<axis=1>(x) }"), "model.onnx")
    np.save("x.npy", [[0, 1], [1, 0]])
    assert cli("run", "model.onnx", "--data", "x.npy", "-o", "out.npz").status == 0
    found = np.load(tmp_path / "out.npz")["file"]
    assert (found.tolist(), found.dtype) == ([[1], [0]], np.int64)

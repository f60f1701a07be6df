"""Each sample file is decoded once, however many passes a run makes."""

import errno
import gc
import io
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from support import build, exported, small_cnn, weights

import bittrue
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.samples import open_samples
from bittrue._data.sources.reader import SourceReader
from bittrue._tuning.history.settings import samples_digest

COUNT, SAMPLE_BYTES = 40, 3 * 8 * 8
PIXELS = np.random.default_rng(0).integers(256, size=(COUNT, 8, 8, 3), dtype=np.uint8)
READER = SourceReader([ModelInput("x", np.dtype("float32"), ("N", 3, 8, 8))])


@pytest.fixture
def images(tmp_path):
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    return tmp_path


@pytest.fixture
def decodes(monkeypatch):
    counts = Counter()

    def counting(decode):
        def counted(path, *arguments, **options):
            counts[Path(path).stem] += 1
            return decode(path, *arguments, **options)

        return counted

    monkeypatch.setattr(Image, "open", counting(Image.open))
    monkeypatch.setattr(soundfile, "read", counting(soundfile.read))
    return counts


def test_a_default_run_decodes_each_image_once_and_gives_what_arrays_give(images, decodes):
    result = bittrue.quantize(small_cnn(), images, divisor=255)
    assert list(decodes.values()) == [1] * COUNT
    assert exported(result) == exported(bittrue.quantize(small_cnn(), PIXELS, divisor=255))


def test_each_clip_is_decoded_once(tmp_path, decodes, rng):
    for index in range(20):
        soundfile.write(tmp_path / f"{index}.wav", rng.uniform(-1, 1, 32), 16000)
    bittrue.quantize(build("(float[N,32] x) => (float[N,8] y) { y = Gemm(x, w) }", w=weights(32, 8)), tmp_path)
    assert list(decodes.values()) == [1] * 20


def test_only_the_samples_in_use_are_decoded_even_by_several_threads(images, decodes):
    samples = open_samples(images, READER, "the data", store=True).select([0, 7, 9])
    with ThreadPoolExecutor(4) as pool:
        passes = list(pool.map(lambda _: [batch.feeds["x"][0] for batch in samples.batches()], range(16)))
    assert all(np.array_equal(found, PIXELS[[0, 7, 9]].transpose(0, 3, 1, 2)) for found in passes)
    assert decodes == {"0": 1, "7": 1, "9": 1}


def test_samples_beyond_the_limit_are_decoded_again_and_the_digest_is_the_same(images, decodes, monkeypatch):
    monkeypatch.setattr("bittrue._support.limits.STORED_BYTES", 10 * SAMPLE_BYTES)
    samples = open_samples(images, READER, "the data", store=True)
    digests = {samples_digest(samples), samples_digest(samples)}
    assert list(decodes.values()) == [1] * 10 + [2] * (COUNT - 10)
    assert digests == {samples_digest(open_samples(images, READER, "the data"))}


def test_the_store_is_closed_while_the_result_lives_on(images, monkeypatch):
    opened, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: opened.append(make(**options)) or opened[-1])
    result = bittrue.quantize(small_cnn(), images, effort="fast")
    gc.collect()
    assert opened
    assert all(file.closed for file in opened)
    assert result.summary.kernels.layers == 3


def test_a_full_disk_is_named_and_does_not_stop_a_single_pass(images, monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullDisk())
    with pytest.raises(bittrue.InputError, match=r"Cannot store samples in .*No space left.*TMPDIR"):
        bittrue.quantize(small_cnn(), images)
    assert len(bittrue.run(small_cnn(), images)["y"]) == COUNT

"""Variations of pictures for block reconstruction."""

import numpy as np
import pytest

from bittrue._data.sources.columns import Spool
from bittrue._differentiable.variations import vary_pictures


def spooled(*arrays):
    spool = Spool()
    for array in arrays:
        spool.append(array)
    return spool


@pytest.mark.parametrize("axis", [1, 3])
def test_variations_are_new_keep_their_colours_and_come_from_the_given_rows(axis, rng):
    picture = np.float32(rng.uniform(0, 1, (1, 3, 20, 24)) + np.reshape([0, 10, 20], (3, 1, 1)))
    spool = spooled(*(np.moveaxis(one, 1, axis) for one in (picture + 100, picture)))
    made = [np.moveaxis(one, axis, 1) for one in vary_pictures(spool, [1], 8, 0)]
    assert len({one.tobytes() for one in (picture, *made)}) == 9
    for one in made:
        assert one.shape == picture.shape
        assert picture.min() <= one.min() <= one.max() <= picture.max()
        assert one.mean(axis=(0, 2, 3)) == pytest.approx([0.5, 10.5, 20.5], abs=0.15)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1, 49, 40), "float32"), ((1, 3, 1, 400), "float32"), ((1, 3, 64), "float32"), ((1, 3, 32, 32), "uint8")],
)
def test_other_inputs_are_not_varied(shape, dtype):
    assert not list(vary_pictures(spooled(np.ones(shape, dtype)), [0], 8, 0))

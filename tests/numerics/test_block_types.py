"""llama.cpp's block types, with the gguf package as the oracle."""

import gguf
import numpy as np
import pytest

from bittrue._numerics.block_types import BLOCK_TYPES, round_to_nearest
from bittrue._numerics.compensation import round_to_block_type
from bittrue._numerics.formats import Format, QParams
from bittrue._writers.gguf.blocks import pack_rows

EVERY_TYPE = pytest.mark.parametrize("kind", BLOCK_TYPES.values(), ids=BLOCK_TYPES)


def chosen_values(kind, scales, offsets, levels):
    return QParams(Format.of_blocks(kind, 0), scales, offsets).dequantize(levels)


def awkward_weights(seed):
    """Columns of very different sizes, with empty, constant and one-sided blocks and single spikes."""
    rng = np.random.default_rng(seed)
    weights = rng.standard_t(3, (512, 40)) * np.logspace(-9, 3, 40)
    weights[:32, ::3], weights[256:, 5], weights[32:64, 1::3] = 0, 0, -0.5
    weights[:, 20], weights[:, 21], weights[300, 25] = abs(weights[:, 20]), -abs(weights[:, 21]), 900
    return weights.astype(np.float32)


def covariance(seed, size=512):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(2000, 24)) @ rng.normal(size=(24, size)) + rng.normal(size=(2000, size))
    return (inputs.T @ inputs).astype(np.float32)


@EVERY_TYPE
@pytest.mark.parametrize("seed", range(3))
def test_the_package_dequantizes_exactly_what_was_chosen(kind, seed):
    weights = awkward_weights(seed)
    for scales, offsets, levels in (
        round_to_nearest(kind, weights),
        round_to_block_type(kind, weights, covariance(seed), 0.1),
    ):
        packed = pack_rows(kind, *(np.ascontiguousarray(one.T) for one in (levels, scales, offsets)))
        read = gguf.dequantize(packed, gguf.GGMLQuantizationType[kind.name.upper()])
        assert np.array_equal(read.T, chosen_values(kind, scales, offsets, levels))
        assert packed.size == weights.size // kind.stored_together * kind.bytes
        assert np.square(read.T - weights).sum() < 0.03 * np.square(weights).sum()


@EVERY_TYPE
def test_each_weight_gets_its_nearest_level(kind):
    steps = np.random.default_rng(0).uniform(kind.lowest - 3, kind.highest + 3, 5000).astype(np.float32)
    levels = np.array(kind.table or range(kind.lowest, kind.highest + 1))
    assert np.array_equal(kind.nearest(steps.copy()), levels[np.abs(steps[:, None] - levels).argmin(axis=1)])


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q5_1"])
def test_the_search_beats_the_reference_rounding(name):
    weights, kind = (
        np.random.default_rng(0).normal(size=(256, 200)).astype(np.float32),
        gguf.GGMLQuantizationType[name.upper()],
    )
    theirs = gguf.dequantize(gguf.quantize(np.ascontiguousarray(weights.T), kind), kind).T
    ours = chosen_values(BLOCK_TYPES[name], *round_to_nearest(BLOCK_TYPES[name], weights))
    assert np.square(ours - weights).sum() < 0.92 * np.square(theirs - weights).sum()


@EVERY_TYPE
def test_compensation_cuts_the_error_of_the_outputs(kind):
    weights, inputs = np.random.default_rng(1).normal(size=(512, 64)).astype(np.float32), covariance(0)

    def output_error(found):
        errors = chosen_values(kind, *found) - weights
        return np.vdot(errors, inputs @ errors)

    compensated = round_to_block_type(kind, weights, inputs.copy(), 0.01)
    assert output_error(compensated) < 0.3 * output_error(round_to_nearest(kind, weights))

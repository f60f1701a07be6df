"""Error-compensated rounding (Frantar et al.'s GPTQ, in the form that needs one Cholesky factor).

Weights are rounded one input at a time. Each rounding error is pushed onto the weights still to come, along the
correlations of their inputs, so that errors cancel in the output instead of adding up.
"""

from collections.abc import Callable

import numpy as np

from bittrue._numerics.block_types import BlockType, reciprocal, round_to_nearest, to_half
from bittrue._numerics.formats import Format
from bittrue._numerics.rounding import round_values
from bittrue._support.arrays import Array

_BLOCK = 32  # inputs per lazy batch update, for speed
_SCALE_FACTORS = np.geomspace(0.75, 1.4, 64, dtype=np.float32)  # the candidates of `round_at_best_scale`, 1% apart


class _Feedback:
    """How each input's rounding error moves the targets of those that are rounded later."""

    def __init__(self, covariance: Array, damping: float) -> None:
        """The covariance, [group, input, input], is damped in place."""
        variance = np.einsum("gii->gi", covariance)
        # Activation order: the inputs of largest variance are rounded first, while most weights can still compensate.
        self.order = np.argsort(variance.sum(axis=0), kind="stable")
        self.place = np.argsort(self.order)
        floor = variance.mean(axis=1, keepdims=True)
        variance += np.where(floor > 0, damping * floor, 1).astype(variance.dtype)
        self._factors = _cholesky(covariance.take(self.order, axis=1).take(self.order, axis=2))
        diagonal = np.einsum("gii->gi", self._factors).copy()
        self._factors /= diagonal[:, None, :]
        self.costs = np.square(diagonal[:, self.place])  # of an input's error, once the later ones have compensated

    def run(self, wanted: Array, rounded: Callable[[int, Array], Array]) -> None:
        """`wanted` is [group, input, output], in `order`. `rounded` gets each input's place there, and its targets."""
        errors, factors = np.zeros_like(wanted), self._factors
        for end in range(wanted.shape[1], 0, -_BLOCK):
            start = max(0, end - _BLOCK)
            targets = wanted[:, start:end] + factors[:, end:, start:end].transpose(0, 2, 1) @ errors[:, end:]
            within = np.ascontiguousarray(factors[:, start:end, start:end].transpose(0, 2, 1))
            for at in range(end - 1, start - 1, -1):
                target = targets[:, at - start] + (within[:, at - start, None] @ errors[:, start:end])[:, 0]
                errors[:, at] = wanted[:, at] - rounded(at, target)


def round_compensated(
    steps: Array,
    covariance: Array,
    low: Array,
    high: Array,
    form: Format,
    damping: float,
    units: Array | None = None,
    run: int | None = None,
) -> Array:
    """Round weights to integers in [low, high] with GPTQ, within the format's pair bound.

    `steps` is [group, output, input]: the weights in units of their scale. `covariance` is [group, input, input],
    and is overwritten. `low` and `high` broadcast to [group, output]. `units` has each weight's scale, where that
    varies along the inputs. Pairs lie within runs of `run` inputs. A weight of zero was pruned, and stays zero.
    """
    groups, _, inputs = steps.shape
    feedback = _Feedback(covariance, damping)
    order, place = feedback.order, feedback.place
    wanted = np.ascontiguousarray(steps.transpose(0, 2, 1)[:, order], np.float32)
    scales = None if units is None else np.ascontiguousarray(units.transpose(0, 2, 1)[:, order], np.float32)
    wanted *= 1 if scales is None else scales
    codes, unpruned = np.zeros_like(wanted), wanted != 0
    run = run or inputs
    partner = [int(place[at - at % run + (at % run ^ 1)]) if at % run ^ 1 < run else -1 for at in order.tolist()]
    low, high = low.astype(np.float32), high.astype(np.float32)

    def rounded(at: int, target: Array) -> Array:
        code = round_values(target if scales is None else target / scales[:, at], form.rounding)
        code = np.minimum(np.maximum(code, low), high)
        if form.pair_limit is not None and partner[at] > at:
            other = codes[:, partner[at]]
            code = np.minimum(np.maximum(code, -form.pair_limit - other), form.pair_limit - other)
        codes[:, at] = code = code * unpruned[:, at]
        return np.asarray(code if scales is None else code * scales[:, at])

    feedback.run(wanted, rounded)
    return codes[:, place].transpose(0, 2, 1).reshape(groups, -1, inputs)


def round_to_block_type(
    kind: BlockType, weights: Array, covariance: Array, damping: float
) -> tuple[Array, Array, Array]:
    """Choose the scales and offsets by what each input's error will cost, and then the levels with GPTQ.

    `weights` is [input, output]. `covariance` is [input, input], and is overwritten.
    """
    feedback = _Feedback(covariance[None], damping)
    scales, offsets, levels = round_to_nearest(kind, weights, feedback.costs[0])
    order, inverse = feedback.order.tolist(), reciprocal(scales)

    def rounded(at: int, target: Array) -> Array:
        block = order[at] // kind.block
        levels[order[at]] = level = kind.nearest((target[0] + offsets[block]) * inverse[block])
        return np.asarray(level * scales[block] - offsets[block])

    feedback.run(weights[feedback.order][None], rounded)
    if kind.top_multiple is None and not kind.has_offset:
        _refit_scales(weights, levels, scales, covariance)
    return scales, offsets, levels


def _refit_scales(weights: Array, levels: Array, scales: Array, covariance: Array) -> None:
    """Give each block in turn the scale of least output error, for the levels that were chosen."""
    size = len(weights) // len(scales)
    errors = weights - levels * scales.repeat(size, axis=0)
    for block, scale in enumerate(scales):
        own = slice(block * size, (block + 1) * size)
        steps = levels[own].astype(np.float32)
        slope, curvature = (
            (steps * one).sum(axis=0) for one in (covariance[own] @ errors, covariance[own, own] @ steps)
        )
        scale[:] = to_half(scale + slope * reciprocal(curvature))
        errors[own] = weights[own] - steps * scale


def refit_to_inputs(weights: Array, covariance: Array, cross: Array, damping: float, share: float = 1.0) -> Array:
    """Refit weights so that the quantized inputs give the float layer's outputs, as in GPTAQ. Go `share` of the way.

    This is ridge regression around `weights`. `cross` is [group, quantized input, float minus quantized value]. Its
    columns are the inputs and then, if there are more, a residual that is added to each output.
    """
    inputs, floor = covariance.shape[1], np.einsum("gii->gi", covariance).mean(axis=1)[:, None, None]
    damped = covariance + np.where(floor > 0, damping * floor, 1) * np.eye(inputs)
    missing = cross[..., :inputs] @ weights.mT + (cross[..., inputs:] if cross.shape[2] > inputs else 0)
    change = share * np.linalg.solve(damped, missing).mT * (weights != 0)  # pruned weights stay zero
    return np.asarray(weights + change, np.float32) if np.isfinite(change).all() else weights


def round_at_best_scale(
    steps: Array, covariance: Array, low: Array, high: Array, form: Format, damping: float, run: int | None = None
) -> Array:
    """Run GPTQ at many scales, and keep each output's integers of greatest cosine to its float weights.

    The few weights of a depthwise kernel cancel each other's errors only at some scales. The caller must fit the scale
    to the integers.
    """
    groups, outputs, inputs = steps.shape
    tried = (steps[:, :, None] / _SCALE_FACTORS[:, None]).reshape(groups, -1, inputs)
    low, high = (np.broadcast_to(end, (groups, outputs)).repeat(len(_SCALE_FACTORS), axis=1) for end in (low, high))
    codes = round_compensated(tried, covariance, low, high, form, damping, run=run)
    shape = (groups, outputs, len(_SCALE_FACTORS), inputs)
    exact = codes.astype(np.float64)  # the cosines differ only in late digits
    mixed = (exact @ covariance).reshape(shape)
    cosines = np.vecdot(mixed, steps[:, :, None]) / np.sqrt(np.maximum(np.vecdot(mixed, exact.reshape(shape)), 1e-30))
    return np.take_along_axis(codes.reshape(shape), cosines.argmax(axis=2)[..., None, None], axis=2)[:, :, 0]


def _cholesky(matrices: Array) -> Array:
    """Lower Cholesky factors. An indefinite matrix gets the identity, which means round-to-nearest."""
    try:
        factors = np.linalg.cholesky(matrices)
        if np.isfinite(factors).all():
            return factors
    except np.linalg.LinAlgError:
        pass
    if len(matrices) > 1:
        return np.concatenate([_cholesky(matrix[None]) for matrix in matrices])
    return np.eye(matrices.shape[1], dtype=matrices.dtype)[None]

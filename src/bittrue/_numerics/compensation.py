"""Error-compensated rounding (Frantar et al.'s GPTQ, in the form that needs one Cholesky factor).

Weights are rounded one input at a time. Each rounding error is pushed onto the weights still to come, along the
correlations of their inputs, so that errors cancel in the output instead of adding up.
"""

import numpy as np

from bittrue._numerics.formats import Format
from bittrue._numerics.rounding import round_values
from bittrue._support.arrays import Array

_BLOCK = 32  # inputs per lazy batch update, for speed
_SCALE_FACTORS = np.geomspace(0.75, 1.4, 64, dtype=np.float32)  # the candidates of `round_at_best_scale`, 1% apart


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
    variance = np.einsum("gii->gi", covariance)
    # Activation order: the inputs of largest variance are rounded first, while most weights can still compensate.
    order = np.argsort(variance.sum(axis=0), kind="stable")
    floor = variance.mean(axis=1, keepdims=True)
    variance += np.where(floor > 0, damping * floor, 1).astype(variance.dtype)
    feedback = _cholesky(covariance.take(order, axis=1).take(order, axis=2))
    feedback /= np.einsum("gii->gi", feedback)[:, None, :].copy()

    wanted = np.ascontiguousarray(steps.transpose(0, 2, 1)[:, order], np.float32)
    scales = None if units is None else np.ascontiguousarray(units.transpose(0, 2, 1)[:, order], np.float32)
    wanted *= 1 if scales is None else scales
    codes, errors = np.zeros_like(wanted), np.zeros_like(wanted)
    unpruned = wanted != 0
    place = np.argsort(order)
    run = run or inputs
    partner = [int(place[at - at % run + (at % run ^ 1)]) if at % run ^ 1 < run else -1 for at in order.tolist()]
    low, high = low.astype(np.float32), high.astype(np.float32)
    for end in range(inputs, 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        targets = wanted[:, start:end] + feedback[:, end:, start:end].transpose(0, 2, 1) @ errors[:, end:]
        within = np.ascontiguousarray(feedback[:, start:end, start:end].transpose(0, 2, 1))
        for at in range(end - 1, start - 1, -1):
            target = targets[:, at - start] + (within[:, at - start, None] @ errors[:, start:end])[:, 0]
            code = np.minimum(
                np.maximum(round_values(target if scales is None else target / scales[:, at], form.rounding), low), high
            )
            if form.pair_limit is not None and partner[at] > at:
                other = codes[:, partner[at]]
                code = np.minimum(np.maximum(code, -form.pair_limit - other), form.pair_limit - other)
            codes[:, at] = code = code * unpruned[:, at]
            errors[:, at] = wanted[:, at] - (code if scales is None else code * scales[:, at])
    return codes[:, place].transpose(0, 2, 1).reshape(groups, -1, inputs)


def refit_to_inputs(steps: Array, covariance: Array, cross: Array, damping: float) -> Array:
    """Refit weights so that the quantized inputs give the float layer's outputs, as in GPTAQ.

    This is ridge regression around `steps`. `cross` is [group, quantized input, float minus quantized input].
    """
    floor = np.einsum("gii->gi", covariance).mean(axis=1)[:, None, None]
    damped = covariance + np.where(floor > 0, damping * floor, 1) * np.eye(covariance.shape[1])
    change = np.linalg.solve(damped, cross @ steps.transpose(0, 2, 1)).transpose(0, 2, 1)
    return np.asarray(steps + change, np.float32) if np.isfinite(change).all() else steps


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

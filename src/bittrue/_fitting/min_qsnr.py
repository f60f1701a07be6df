"""`min_qsnr`: choose the narrowest bit width at which a tensor keeps the requested signal-to-noise ratio."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from bittrue._numerics.formats import Format
from bittrue._numerics.ranges import WIDTHS
from bittrue._plan.plan import Spec
from bittrue._support.errors import InputError

_Fitted = TypeVar("_Fitted")


def fit_narrowest(name: str, spec: Spec, fit: Callable[[Format], _Fitted], qsnr: Callable[[_Fitted], float]) -> _Fitted:
    """Without `min_qsnr`, this fits the spec's own format."""
    if spec.method.min_qsnr is None:
        return fit(spec.format)
    for bits in WIDTHS:
        fitted = fit(replace(spec.format, bits=bits))
        if (reached := qsnr(fitted)) > spec.method.min_qsnr:
            return fitted
    raise InputError(
        f"No width gives the tensor {name!r} more than {spec.method.min_qsnr:g} dB; {bits} bits reach {reached:.0f}. "
        "Lower --min-qsnr."
    )

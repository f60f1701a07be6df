"""No zero points, and multipliers of one byte."""

from bittrue._backends.device_common.backend import ProgramBackend
from bittrue._backends.device_common.fixed_point import DEFAULTS, DEMANDS, FixedPointTarget
from bittrue._device.program.arithmetic import FixedPoint
from bittrue._plan.plan import Mode
from bittrue._writers.operators import lowered_operators


class Sq8(ProgramBackend):
    target = FixedPointTarget(
        name="sq8",
        description="symmetric 8 bits, rescaled by a byte and a shift",
        suffixes=(".c",),
        integer_ops=lowered_operators([".c"]),
        modes=frozenset({Mode.INTEGER}),
        widest_bits=8,
        widest_weight_bits=8,
        kernel_bits=8,
        demands=DEMANDS,
        defaults=DEFAULTS,
    )
    arithmetic = FixedPoint(8)


BACKEND = Sq8()

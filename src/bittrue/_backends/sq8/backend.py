"""Symmetric int8 without zero points, rescaled by an 8-bit multiplier and a shift."""

from bittrue._backends.device_common.backend import DeviceBackend
from bittrue._backends.device_common.fixed_point import DEFAULTS, DEMANDS, FixedPointTarget
from bittrue._backends.device_common.formats import lowered_operators
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._device.program.arithmetic import FixedPoint
from bittrue._plan.plan import Mode

_TARGET = FixedPointTarget(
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
BACKEND = DeviceBackend(DeviceRuntime(_TARGET, FixedPoint(8)))

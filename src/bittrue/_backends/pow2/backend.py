"""Q formats: one power-of-two scale for each tensor, whose width can be chosen by its error."""

from bittrue._backends.device_common.backend import DeviceBackend
from bittrue._backends.device_common.fixed_point import DEFAULTS, DEMANDS, FixedPointTarget
from bittrue._backends.device_common.formats import lowered_operators
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._device.program.arithmetic import FixedPoint
from bittrue._numerics.formats import Format
from bittrue._plan.plan import Mode


class _Pow2Target(FixedPointTarget):
    def check_min_qsnr(self) -> None:
        """Allowed here, since every operation takes any mix of widths."""

    def bias_format(self, *, per_channel: bool) -> Format:
        return Format(32, power_of_two=True)


_TARGET = _Pow2Target(
    name="pow2",
    description="Q formats of 8, 16 or 32 bits, rescaled by shifts",
    suffixes=(".c",),
    integer_ops=lowered_operators([".c"]),
    modes=frozenset({Mode.INTEGER}),
    widest_bits=32,
    widest_weight_bits=32,
    kernel_bits=32,
    demands={
        **DEMANDS,
        "activations.power_of_two": True,
        "weights.power_of_two": True,
        "weights.granularity": "tensor",
    },
    defaults={**DEFAULTS, "weights.narrow": False},
)
BACKEND = DeviceBackend(DeviceRuntime(_TARGET, FixedPoint(15)))

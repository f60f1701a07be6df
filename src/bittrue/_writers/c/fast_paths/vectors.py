"""Write an elementwise operation on Helium's vectors of four 32-bit values."""

from collections.abc import Sequence

from bittrue._device.program.operation import Computation
from bittrue._numerics.fixed_point import Scaling
from bittrue._writers.c.kernel import Kernel
from bittrue._writers.c.syntax import Loops, literal, plus, strides_of

_LANES = 4


def scaled_vector(scaling: Scaling, vector: str) -> str:
    return f"bt_scale_four({vector}, {scaling.multiplier.item()}, {scaling.left.item()}, {scaling.right.item()})"


def with_vectors(kernel: Kernel, scalings: Sequence[Scaling], result: str, plain: str) -> str:
    """A body that computes `result` from the centred inputs `a` and `b` with Helium, or else runs `plain`."""
    op = kernel.op
    assert isinstance(op, Computation)
    tensors = (op.output, *op.inputs)
    loops = Loops(op.output.shape, *(strides_of(tensor.shape) for tensor in tensors))
    if (
        not all(one.twice and abs(one.multiplier.item()) < 1 << 31 for one in scalings)
        or any(tensor.dtype.name not in ("int8", "int16") for tensor in tensors)
        or loops.last_size % _LANES
    ):
        return plain
    kernel.include("elementwise.h")
    lines = []
    for at, (name, pointer, tensor) in enumerate(zip("ab", kernel.inputs, op.inputs, strict=False), 1):
        vector = f"bt_get_four({pointer} + {loops.at(at)}, {tensor.dtype.itemsize}, {tensor.zero_point})"
        repeated = f"vdupq_n_s32({plus(f'{pointer}[{loops.at(at)}]', -tensor.zero_point)})"
        lines.append(f"const int32x4_t {name} = {vector if loops.last_step(at) else repeated};")
    ends = ", ".join(map(literal, (op.output.zero_point, *op.limits)))
    lines += [
        f"const int32x4_t result = {result};",
        f"bt_put_four_codes(y + {loops.at(0)}, {op.output.dtype.itemsize}, result, {ends});",
    ]
    return "\n".join(["#if BT_HELIUM", loops.around("\n".join(lines), _LANES), "#else", plain, "#endif"])

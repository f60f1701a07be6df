"""The constants of all steps. Equal ones, such as the weights of an unrolled loop, are stored once."""

from collections.abc import Iterable, Iterator

from bittrue._writers.c.kernel import Kernel, KernelCall


def first_uses(steps: Iterable[KernelCall]) -> Iterator[tuple[Kernel, str, str]]:
    """Each constant's kernel and name, and the name under which its values are defined."""
    known: dict[object, str] = {}
    for kernel in (part.kernel for step in steps for part in step.with_parts()):
        for name, array in kernel.constants.items():
            forms = array, kernel.helium_constants.get(name, array)
            yield kernel, name, known.setdefault(tuple((one.dtype, one.tobytes()) for one in forms), name)


def constant_bytes(steps: Iterable[KernelCall]) -> int:
    """With Helium or without, whichever takes more."""
    stored = [(kernel, name) for kernel, name, first in first_uses(steps) if name == first]
    plain = sum(kernel.constants[name].nbytes for kernel, name in stored)
    return max(plain, sum(kernel.helium_constants.get(name, kernel.constants[name]).nbytes for kernel, name in stored))

"""Parse sizes such as 500kB and 512KiB."""

import re

_UNITS = {"": 1, "b": 1, "k": 10**3, "kb": 10**3, "m": 10**6, "mb": 10**6, "g": 10**9, "gb": 10**9}
_UNITS |= {"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}


def parse_bytes(size: object) -> int:
    found = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e[-+]?[0-9]{1,2})?)\s*([a-z]*)", str(size).lower().strip())
    if found is None or found[2] not in _UNITS or (number := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"{size!r} is not a size. Give bytes, as in 500000, 500kB or 512KiB")
    return number

"""The C that is not generated: the kernels of `kernels/`, and the small functions of `helpers.h`."""

import re
from collections.abc import Iterable
from importlib import resources

_INCLUDE = re.compile(r'^#include "(\w+\.h)"\n', re.MULTILINE)


def read_c(*path: str) -> str:
    return resources.files(__package__).joinpath(*path).read_text(encoding="utf-8")


def kernel_files(names: Iterable[str]) -> list[str]:
    """The text of each named file, once, after the files that it includes."""
    texts: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in texts:
            text = read_c("kernels", name)
            for included in _INCLUDE.findall(text):
                add(included)
            texts[name] = _INCLUDE.sub("", text).strip()

    for name in names:
        add(name)
    return list(texts.values())


def helpers(code: str) -> list[str]:
    """The helper functions that `code` uses. Some compilers warn of unused ones."""
    used: list[str] = []
    for helper in reversed(read_c("helpers.h").strip().split("\n\n")):
        if re.findall(r"inline \w+ (\w+\()", helper)[0] in code:
            used.insert(0, helper)
            code += helper
    return used

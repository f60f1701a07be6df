"""Print Bittrue's dependencies as a requirements file.

`--without onnxruntime` is for installing beside another build of ONNX Runtime. `--lowest` pins every dependency and
extra to its lower bound, for use as pip's constraints.
"""

import argparse
import re
import tomllib
from pathlib import Path


def requirements(*, lowest: bool = False, without: str | None = None) -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = project["dependencies"]
    if lowest:
        extras = [
            some for name, some in project["optional-dependencies"].items() if name not in ("dev", "test", "bench")
        ]
        bounded = [line for some in (lines, *extras) for line in some if ">=" in line]
        lines = [re.sub(r"\[.*?\]", "", line).replace(">=", "==", 1) for line in bounded]
    return [line for line in dict.fromkeys(lines) if re.split(r"[^\w.-]", line)[0] != without]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowest", action="store_true")
    parser.add_argument("--without", metavar="PACKAGE")
    print("\n".join(requirements(**vars(parser.parse_args()))))

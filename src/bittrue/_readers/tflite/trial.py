"""Try a user's file in a child process first, since LiteRT trusts its indices and sizes and can crash on them."""

import functools
import json
import subprocess
import sys
from typing import NamedTuple

_SCRIPT = """
import json, sys
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model_content=sys.stdin.buffer.read(), num_threads=1)
interpreter.allocate_tensors()
print(json.dumps([(one["index"], one["shape"].tolist()) for one in interpreter.get_tensor_details()]), flush=True)
for port in interpreter.get_input_details():
    interpreter.tensor(port["index"])().fill(1)
interpreter.invoke()
"""


class TrialLoad(NamedTuple):
    crashes: bool
    shapes: dict[int, list[int]]  # by tensor; none if LiteRT did not load the file


@functools.lru_cache(maxsize=2)
def try_on_litert(content: bytes) -> TrialLoad:
    done = subprocess.run([sys.executable, "-P", "-c", _SCRIPT], input=content, capture_output=True)
    crashes = done.returncode not in (0, 1)
    return TrialLoad(crashes, {} if crashes else dict(json.loads(done.stdout or "[]")))

"""The entry point. Exit status: 0 done, 2 the input is at fault, 1 a bug in Bittrue."""

import atexit
import errno
import gc
import io
import json
import signal
import sys
import traceback

from bittrue._cli.app import app
from bittrue._cli.printing import complain
from bittrue._support.errors import InputError, one_line

# Importing ONNX makes some hundred thousand objects, and the default of 700 has them swept again and again.
_COLLECTION_THRESHOLD = 50_000
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main() -> None:
    # An exception, unlike the default for this signal, lets temporary files be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # spares the interpreter a last sweep
    try:
        app(prog_name="bittrue")
    except InputError as error:
        _fail(str(error), 2)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            _fail(f"Cannot write working files: {one_line(error)}. Free some space, or point TMPDIR elsewhere.", 2)
        traceback.print_exc()
        _fail(f"Bittrue failed with {type(error).__name__}. This is a bug; please report it with the trace above.", 1)


def _fail(message: str, status: int) -> None:
    complain("error", message)
    if "--json" in sys.argv[1:]:
        print(json.dumps({"error": message}))
    sys.exit(status)

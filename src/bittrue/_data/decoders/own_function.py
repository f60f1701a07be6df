"""`--preprocess`: load and call the user's function from a file's path to a sample."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bittrue._support.errors import InputError, one_line, suggest
from bittrue._support.files.reading import require_file

PreprocessOption = str | Callable[[str], Any] | None

_MODULE = "bittrue_preprocess"


def preprocessed(option: PreprocessOption, files: Sequence[Path]) -> Iterator[tuple[str, Any]]:
    """Yield a name and a sample for each file. The function is called on one thread, so need not be thread-safe."""
    if callable(option):
        yield from _results(option, files)
        return
    # It may import its neighbours, as a script can.
    sys.path.append(folder := str(Path(str(option).rpartition(":")[0]).expanduser().absolute().parent))
    try:
        yield from _results(_load(str(option)), files)
    finally:
        sys.path[:] = [entry for entry in sys.path if entry is not folder]


def _results(function: Callable[[str], Any], files: Sequence[Path]) -> Iterator[tuple[str, Any]]:
    for file in files:
        try:
            sample = function(str(file))
        except (Exception, SystemExit) as error:
            raise InputError(f"Your preprocess function fails on {file}: {_described(error)}. Correct it.") from error
        if sample is None:
            raise InputError(f"Your preprocess function returns None for {file}. Return an array, or a dict of them.")
        yield f"the result for {file}", sample


def _load(option: str) -> Callable[[str], Any]:
    file, _, name = option.rpartition(":")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    if spec is None or spec.loader is None or not name.isidentifier():
        raise InputError(f"Expected FILE.py:FUNCTION as preprocess, as in features.py:mfcc, but got {option!r}.")
    require_file(path, "a Python file")
    sys.modules[_MODULE] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {path}: {_described(error)}. Correct it.") from error
    functions: dict[str, Callable[[str], Any]] = {key: one for key, one in vars(module).items() if callable(one)}
    if name not in functions:
        raise InputError(f"{path} has no function {name!r}. {suggest(name, functions) if functions else 'Define it.'}")
    return functions[name]


def _described(error: BaseException) -> str:
    """The error's type and message, and the line of the user's code where it started."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if not frame.filename.startswith("<frozen")]
    place = f" (line {own[0].lineno} of {Path(own[0].filename).name})" if own else ""
    return f"{type(error).__name__}: {one_line(error, 200)}{place}"

"""`InputError`, for faults in what the user gave, and helpers to word messages."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """A model, sample, recipe or option is at fault. The message names the cause and the remedy."""

    __module__ = "bittrue"


class BrokenResultError(InputError):
    """The result is broken and no format was given, so it is written only by force."""


class DataWarning(UserWarning):
    """Sample files were skipped or truncated. It is raised where there is no summary to list that."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices nearest to a misspelt word, or else the first few."""
    options = list(dict.fromkeys(choices))
    by_lower_case = {option.lower(): option for option in options}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=3)
    if near:
        return f"Did you mean {' or '.join(repr(by_lower_case[match]) for match in near)}?"
    return f"Choose from {listing(options, limit=10)}."


def listing(names: Sequence[str], limit: int = 3) -> str:
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """In whole percent, where 0% means none and 100% means all."""
    return f"{min(share, 0.99):.0%}" if 0.01 <= share < 1 else "under 1%" if 0 < share < 1 else f"{share:.0%}"


def one_line(error: BaseException, limit: int = 400) -> str:
    """Another library's error message on one line, shortened to fit inside one of ours."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    text = " ".join(text.split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


@contextmanager
def as_input_error(failure: str, remedy: str, limit: int = 400) -> Iterator[None]:
    """Report any exception as "failure: its message. remedy.", for libraries whose errors share no narrower base."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{failure}: {one_line(error, limit)}. {remedy}.") from error

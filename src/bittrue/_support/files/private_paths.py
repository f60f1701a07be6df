"""Take the user's folders out of what gets shared: summaries, run files and reports."""

import os
import re
from collections import Counter
from collections.abc import Sequence

_ROOT = re.compile(r"(?<![^\s(\[='\",])(?:[A-Za-z]:|\\)?[/\\]")
_NAME_END = re.compile(r"[\s,.:;)\]'\"/\\]|$")
_SEPARATORS = "/\\"


def without_folders(text: str, levels: int = 1) -> str:
    """Each absolute path is cut to its last `levels` names.

    The file system tells what is a path, since a folder may hold spaces and an operator may be named /head/Conv.
    """
    at = 0
    while root := _ROOT.search(text, at):
        starts, at = [root.end()], root.end()
        for end in (found.start() for found in _NAME_END.finditer(text, at)):
            if end == starts[-1] or not os.path.lexists(text[root.start() : end]):
                continue
            at = end
            if text[end : end + 1] in tuple(_SEPARATORS):
                starts.append(end + 1)
        names = [start for start in starts if start < at]
        if len(names) > 1 and (names == starts or not text[starts[-1] : starts[-1] + 1].isalnum()):
            kept = names[-min(levels, len(names) - 1)]
            text, at = text[: root.start()] + text[kept:], at - (kept - root.start())
    return text


def distinct_bare_names(names: Sequence[str]) -> list[str]:
    """Files of one name keep as many folders as tell them apart, as in cat/1.png and dog/1.png."""
    bare = [without_folders(name) for name in names]
    for levels in range(2, max((sum(map(name.count, _SEPARATORS)) for name in names), default=0)):
        counts = Counter(bare)
        bare = [
            one if counts[one] == 1 else without_folders(name, levels) for one, name in zip(bare, names, strict=True)
        ]
    return bare

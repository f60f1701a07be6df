"""Texts with labels, for the verdict's benchmark: from WikiText-2's structure, and from Django's translations."""

import gettext
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.subjects import CACHE, CORPUS

_DJANGO = "5.2"


class Section(NamedTuple):
    article: str
    heading: str
    passage: str

    @property
    def query(self) -> str:
        return f"{self.article} {self.heading}"


def _lines(name: str) -> Iterator[str]:
    for line in (CORPUS / "data/wikitext2" / name).read_text(encoding="utf-8").splitlines():
        line = re.sub(r" @(.)@ ", r"\1", line.replace("<unk>", ""))
        yield re.sub(r" ([,.;:)]|'s)", r"\1", " ".join(line.split()))


def sections(name: str, words: int = 24) -> list[Section]:
    """As in TREC CAR, a heading under its article's title is a query, and the start of its section the answer."""
    found, article, heading = {}, "", ""
    for line in _lines(name):
        if line.startswith("= ="):
            heading = line.strip("= ")
        elif line.startswith("="):
            article, heading = line.strip("= "), ""
        elif heading and len(line.split()) >= words:
            found.setdefault((article, heading), Section(article, heading, " ".join(line.split()[:words])))
    return list(found.values())


def paragraphs(name: str, words: int) -> list[str]:
    return [" ".join(line.split()[:words]) for line in _lines(name) if len(line.split()) >= words]


def sentences(name: str) -> list[str]:
    """Short ones, in a fixed random order."""
    found = [one for line in _lines(name) for one in re.findall(r"(?:^|(?<=\. ))[A-Z][^.]+\.", line)]
    return np.random.default_rng(0).permutation([one for one in found if 8 <= len(one.split()) <= 16]).tolist()


def translations() -> list[tuple[str, str]]:
    """English and German sentences of Django's messages, by its translators, in a fixed random order."""
    folder, pairs = CACHE / "django", {}
    if not any(folder.glob("*.whl")):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, f"django=={_DJANGO}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        for name in sorted(one for one in wheel.namelist() if re.search(r"/de/LC_MESSAGES/.*\.mo$", one)):
            with wheel.open(name) as stream:
                pairs |= gettext.GNUTranslations(stream)._catalog
    plain = [one for one in pairs if isinstance(one, str) and re.fullmatch(r"[A-Za-z ,.:?-]+", one)]
    plain = [one for one in plain if 3 <= len(one.split()) <= 12]
    return [(one, pairs[one]) for one in np.random.default_rng(0).permutation(plain).tolist()]

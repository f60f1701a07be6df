"""Class names in the order of the model's outputs, from a list, a synset list, JSON or YAML."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from bittrue._support.errors import InputError, one_line
from bittrue._support.files.output import StrPath
from bittrue._support.files.reading import read_text

ClassesOption = StrPath | Sequence[str] | None

STRUCTURED_SUFFIXES = (".json", ".yaml", ".yml")

_SYNSET = re.compile(r"(n\d{8})[\s:,]+(.+)")  # as in "n01440764 tench, Tinca tinca"
_MOST_GAPS = 1000  # among the numbers; COCO leaves out a few
_NUMBERED = re.compile(r"(\d+)[\s:,]+(.+)")


def read_classes(option: ClassesOption) -> dict[str, int] | None:
    """The number of each class, by every name that it has."""
    return None if option is None else _by_name(_read(option))


def read_class_names(option: ClassesOption) -> list[str] | None:
    """One name for each class, to show."""
    if option is None:
        return None
    classes = _read(option)
    return [classes.get(number, [str(number)])[-1] for number in range(max(classes, default=-1) + 1)]


def _read(option: StrPath | Sequence[str]) -> dict[int, list[str]]:
    if not isinstance(option, str | os.PathLike):
        return _listed([str(name) for name in option])
    text = read_text(path := Path(option), "a list of class names")
    if path.suffix.lower() not in STRUCTURED_SUFFIXES:
        return _listed(text.splitlines())
    try:
        # The base loader keeps every word as text, where others would turn the classes `no` and `on` into booleans.
        return _structured(json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader))
    except (ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"Cannot read class names from {path}: {one_line(error, 100)}. Give a list of names, an object from class "
            "numbers to names, a config.json with id2label, or a data.yaml with names."
        ) from error


def _listed(lines: Sequence[str]) -> dict[int, list[str]]:
    names = list(filter(None, map(str.strip, lines)))
    numbered = [match for at, name in enumerate(names) if (match := _NUMBERED.fullmatch(name)) and int(match[1]) == at]
    if len(numbered) == len(names):
        return {at: [match[0], match[2].strip("'\",")] for at, match in enumerate(numbered)}
    return {at: [name] for at, name in enumerate(names)}


def _structured(content: Any) -> dict[int, list[str]]:
    if isinstance(content, Mapping):
        content = content.get("id2label") or content.get("label2id") or content.get("names") or content
    if isinstance(content, Mapping) and all(isinstance(number, int) for number in content.values()):
        content = {number: name for name, number in content.items()}
    entries = dict(enumerate(content)) if isinstance(content, list) else content
    found = {int(number): names if isinstance(names, list) else [names] for number, names in entries.items()}
    if not found or not all(found.values()) or not 0 <= min(found) <= max(found) < 2 * len(found) + _MOST_GAPS:
        raise ValueError("it does not number the classes from 0")
    if not all(isinstance(name, str) for names in found.values() for name in names):
        raise ValueError("it does not hold names")
    return dict(sorted(found.items()))


def _by_name(classes: Mapping[int, Sequence[str]]) -> dict[str, int]:
    """Class numbers by name. A synset is also found by its id and by each synonym that no other class has."""
    short = defaultdict(set)
    for number, names in classes.items():
        for name in names:
            parts = list(match.groups()) if (match := _SYNSET.fullmatch(name)) else [name]
            for word in (*parts, *parts[-1].split(", ")):
                for spelling in (word, word.replace(" ", "_"), word.replace("_", " ")):
                    short[spelling].add(number)
    full = {name: number for number, names in classes.items() for name in names}
    return full | {name: min(numbers) for name, numbers in short.items() if len(numbers) == 1 and name not in full}

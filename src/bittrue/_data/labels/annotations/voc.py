"""Boxes from Pascal VOC's XML files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from bittrue._data.labels.annotations.boxes import BoxLabels, DrawnBoxes, box_labels, class_named, stated_size
from bittrue._data.labels.annotations.orientation import Size
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.errors import InputError, one_line, suggest
from bittrue._support.files.reading import read_text

_SIDES = ("xmin", "ymin", "xmax", "ymax")
_Object = tuple[str, list[float], bool]  # its name, its corners, and whether it is difficult


def voc_labels(
    paths: Sequence[Path | None], files: Sequence[Path], options: Preprocessing, classes: Mapping[str, int] | None
) -> list[BoxLabels]:
    """A picture without objects may have no file."""
    contents = [_read(path) if path else ([], None) for path in paths]
    first_file = {name: path for path, (objects, _) in zip(paths, contents, strict=True) for name, _, _ in objects}
    numbers = {}
    for at, name in enumerate(sorted(first_file)):
        if (number := class_named(name, classes) if classes else at) is None:
            raise InputError(
                f"The label {name!r} in {first_file[name]} is not among the classes. {suggest(name, classes or ())}"
            )
        numbers[name] = number
    drawn = [
        DrawnBoxes([[*corners, numbers[name], is_difficult] for name, corners, is_difficult in objects], size)
        for objects, size in contents
    ]
    return [replace(labels, numbered=bool(classes)) for labels in box_labels(drawn, files, options)]


def _read(path: Path) -> tuple[list[_Object], Size | None]:
    text = read_text(path, "a VOC file")
    try:
        root = ElementTree.fromstring(text.strip())
        if root.tag.lower() != "annotation":
            raise ValueError(f"it starts with <{root.tag}>")
        objects = []
        for one in root.findall("object"):
            name, corners = _text(one, "name"), [float(_text(one, f"bndbox/{side}")) for side in _SIDES]
            objects.append((name, corners, one.findtext("difficult", "").strip().lower() in ("1", "true")))
        return objects, stated_size(*(root.findtext(f"size/{side}", "").strip() for side in ("height", "width")))
    except (ElementTree.ParseError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is no VOC file ({one_line(error, 100)}). "
            "Give an <annotation> in which each <object> has a <name> and a <bndbox>."
        ) from error


def _text(element: ElementTree.Element, tag: str) -> str:
    if not (text := element.findtext(tag, "").strip()):
        raise ValueError(f"an object has no {tag}")
    return text

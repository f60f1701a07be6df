"""Boxes from YOLO's text files, whose lines may also hold a polygon, keypoints or a score."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bittrue._data.labels.annotations.boxes import BoxLabels, DrawnBoxes, box_labels
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._support.files.reading import read_text

_MOST_CLASSES = 10**6
_LONGEST_BOX_LINE = 6  # the class, the box, and a score or a track's number
_MARGIN = 0.02  # of the picture, by which a box may leave it, or a keypoint its box
# A polygon can pass for a box with its keypoints by chance, but hardly on every one of this many lines.
_CONVINCING_LINES = 20
# Otherwise, the shares of the lines whose points must lie inside the box, and on all sides of its centre.
_FRAMED_SHARE, _CENTRED_SHARE = 0.8, 0.5


def yolo_labels(paths: Sequence[Path | None], files: Sequence[Path], options: Preprocessing) -> list[BoxLabels]:
    """A picture without objects may have no file."""
    contents = [_read(path) if path else {} for path in paths]
    columns = _keypoint_columns(
        [line for lines in contents for line in lines.values() if len(line) > _LONGEST_BOX_LINE]
    )
    drawn = [
        DrawnBoxes([_box(line, number, path, columns) for number, line in lines.items()], are_shares=True)
        for path, lines in zip(paths, contents, strict=True)
    ]
    return box_labels(drawn, files, options)


def _read(path: Path) -> dict[int, Array]:
    """The values of each line that has any, by its number."""
    lines = {}
    for number, line in enumerate(read_text(path, "a label file").splitlines(), 1):
        try:
            values = np.array(line.split(), float)
        except ValueError:
            raise _no_box(number, path) from None
        if len(values) >= 5 and np.isfinite(values).all() and 0 <= values[0] < _MOST_CLASSES and values[0] % 1 == 0:
            lines[number] = values
        elif len(values):
            raise _no_box(number, path)
    return lines


def _box(line: Array, number: int, path: Path | None, keypoint_columns: int) -> list[float]:
    if keypoint_columns or len(line) <= _LONGEST_BOX_LINE:
        shares = line[1:5]
        low, high = shares[:2] - shares[2:] / 2, shares[:2] + shares[2:] / 2
    else:
        shares = line[1 : len(line) - 1 + len(line) % 2].reshape(-1, 2)  # a value left over is a score
        low, high = shares.min(axis=0), shares.max(axis=0)
    if np.abs(shares - 0.5).max() >= 1:
        raise _no_box(number, path)
    points = np.ones((len(line[5:]) // keypoint_columns if keypoint_columns else 0, 3))
    points[:, :keypoint_columns] = line[5 : 5 + len(points) * keypoint_columns].reshape(len(points), keypoint_columns)
    points[:, 2] *= points[:, :2].any(axis=1)
    return [*low, *high, line[0], False, *points.ravel()]


def _keypoint_columns(lines: Sequence[Array]) -> int:
    """The values of each keypoint, or 0 if the long lines are polygons. All decide together, as both can fit."""
    if len({len(line) for line in lines}) != 1:
        return 0
    table = np.array(lines)
    rests = (table[:, 5:], table[:, 5:-1])  # without and with a score
    keypoints = [
        rest.reshape(len(table), -1, size) for size in (3, 2) for rest in rests if rest.shape[1] % size == 0 < rest.size
    ]
    fitting = (one for one in keypoints if _are_keypoints(one, table[:, None, 1:3], table[:, None, 3:5]))
    return next((points.shape[-1] for points in fitting), 0)


def _are_keypoints(points: Array, centres: Array, sizes: Array) -> bool:
    """Whether [line, point, value] has visibility flags or lies inside the boxes, which a polygon's would not."""
    if points.shape[-1] == 3 and np.isin(points[..., 2], (0, 1, 2)).all() and points[..., 2].any():
        return True  # whether each is visible
    offsets, is_marked = points[..., :2] - centres, (points[..., :2] > 0).any(axis=-1, keepdims=True)
    in_picture = (np.abs(centres - 0.5) + sizes / 2 <= 0.5 + _MARGIN).all(axis=(1, 2))
    in_box = ((np.abs(offsets) <= sizes / 2 + _MARGIN) | ~is_marked).all(axis=(1, 2))
    marked = np.where(is_marked, offsets, 0)
    around_centre = np.all((marked.min(axis=1) < 0) & (marked.max(axis=1) > 0), axis=1)
    framed = in_picture & in_box
    if framed.all() and len(framed) >= _CONVINCING_LINES:
        return True
    return bool(framed.mean() > _FRAMED_SHARE and around_centre.mean() >= _CENTRED_SHARE)


def _no_box(number: int, path: Path | None) -> InputError:
    return InputError(
        f"Line {number} of {path} is no box. Give CLASS X Y WIDTH HEIGHT, or CLASS and a polygon's X Y pairs, "
        "as shares of the picture from 0 to 1."
    )

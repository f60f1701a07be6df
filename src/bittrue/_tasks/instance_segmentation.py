"""Masks from coefficients and prototypes, as in YOLACT and YOLOv8. The metric is the IoU of the matched masks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image as Pillow

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.drawing import MATCHED, Panel
from bittrue._tasks.common.evidence import Evidence, find_image_input
from bittrue._tasks.common.loss_scorer import LabelScorer
from bittrue._tasks.common.maps import MapLayout, map_layout
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.detection.boxes import Boxes
from bittrue._tasks.detection.mean_average_precision import MeanAveragePrecision
from bittrue._tasks.detection.task import Detection

_FEWEST_PROTOTYPES = 4
_MOST_MASKS = 100  # of a picture, as in COCO
_OPACITY = 110


@dataclass(frozen=True)
class InstanceSegmentation(Detection):
    """A box's `extras` are its mask's pixels, at the size of the prototypes."""

    name, metric, good, broken, counts_hits = "instance_segmentation", "mask_iou", 0.95, 0.70, False
    legend = f"{Detection.legend} The masks are shaded."

    layout: MapLayout | None = None  # of the prototypes, which are the last output

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        for prototypes in evidence.names:
            layout = map_layout(evidence, prototypes) if evidence.first(prototypes).ndim == 4 else None
            rest = replace(evidence, names=tuple(one for one in evidence.names if one != prototypes))
            if layout is None or layout.channels < _FEWEST_PROTOTYPES:
                continue
            for other in (one for one in rest.names if rest.first(one).ndim < 4):
                found = Detection.recognise(rest, other, forced=False)
                if found and found.head and found.head.is_in_pixels and name in (*found.outputs, prototypes):
                    (boxes, *_) = found.decode(evidence.outputs[0], evidence.batches[0])
                    if boxes.extras.shape[1] == layout.channels:
                        return cls((*found.outputs, prototypes), found.head, found.choices, layout)
        return None

    def decode(self, outputs: Mapping[str, Array], batch: Batch, least_score: float | None = None) -> list[Boxes]:
        frame, found = find_image_input(batch.feeds), []
        assert self.layout is not None
        assert frame is not None
        maps = self.layout.arranged(outputs[self.outputs[-1]])
        columns = (np.arange(maps.shape[3]) + 0.5) * frame.width / maps.shape[3]
        rows = (np.arange(maps.shape[2])[:, None] + 0.5) * frame.height / maps.shape[2]
        for all_boxes, prototypes in zip(super().decode(outputs, batch, least_score), maps, strict=False):
            boxes = all_boxes.select(np.arange(min(len(all_boxes), _MOST_MASKS)))
            left, top, right, bottom = boxes.corners.T[..., None, None]
            masks = np.tensordot(boxes.extras.astype(np.float32), prototypes.astype(np.float32), 1) > 0
            masks &= ((columns >= left) & (columns <= right)) & ((rows >= top) & (rows <= bottom))
            found.append(replace(boxes, extras=masks))
        return found

    def _with_extras(self, ours: Boxes, theirs: Boxes, taken: Array, overlaps: Array) -> tuple[Array, Array]:
        both, either = (join(ours.extras, theirs.extras[taken]).sum(axis=(1, 2)) for join in (np.minimum, np.maximum))
        return taken, np.where(either > 0, ratio(both, either) * (taken >= 0), overlaps)

    def tally(self, wanted: list[Boxes], actual: list[Boxes]) -> Array:
        """The masks' IoUs, the matched boxes, the float model's count, and the mean of both models' counts."""
        matches, mean_count, float_count = super().tally(wanted, actual)
        overlap = sum(overlaps.sum() for _, overlaps in map(self.overlaps, wanted, actual))
        return np.array([overlap, matches, float_count, mean_count])

    def batch_error(self, tally: Array) -> float:
        return float(tally[3] - tally[0])

    def extra_metrics(self, sums: Array, records: Any) -> dict[str, float]:
        return {"box_f1": float(ratio(sums[1], sums[3]))}

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        return super().label_scorer(batch, outputs) and BoxesAlone(super().decode)

    def draw(self, batch: Batch, own: list[Boxes], other: list[Boxes], wanted: list[Boxes]) -> Panel:
        picture = super().draw(batch, own, other, wanted).picture
        assert picture is not None
        shade = Pillow.fromarray(_OPACITY * own[0].extras.any(axis=0).astype(np.uint8)).resize(picture.size)
        picture.paste(MATCHED, mask=shade)
        return Panel(picture)


class BoxesAlone(MeanAveragePrecision):
    """Labelled boxes give a score, but say nothing of the masks. So the estimate keeps deciding."""

    @property
    def units(self) -> int:
        return 0

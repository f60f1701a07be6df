"""What the user says about the outputs, which overrules what is recognised; and what was used in the end."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TaskChoices:
    by_output: Mapping[str, str] = field(default_factory=dict)  # task names; the key "" stands for every output
    min_score: float | None = None  # from which a detector's box counts
    nms_iou: float | None = None  # 0 for no non-maximum suppression
    class_names: tuple[str, ...] = ()
    sample_rate: int | None = None  # of an output that is sound

    @property
    def for_boxes(self) -> dict[str, float]:
        """The options for a detector that were given, by flag."""
        given = {"--min-score": self.min_score, "--nms-iou": self.nms_iou}
        return {flag: value for flag, value in given.items() if value is not None}


@dataclass(frozen=True)
class Decoding:
    """How a detector's outputs were read."""

    boxes: str
    scores: str
    min_score: float
    nms_iou: float  # 0 for none

    def text(self) -> str:
        suppression = f"NMS at an IoU of {self.nms_iou:g}" if self.nms_iou else "no NMS"
        return f"{self.boxes}; {self.scores}, over {self.min_score:g}; {suppression}"

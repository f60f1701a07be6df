"""Labels that are more than a class: boxes, masks and texts. Each format has a file."""

from bittrue._data.labels.annotations.boxes import BoxLabels
from bittrue._data.labels.annotations.formats import holds_annotations, read_annotations
from bittrue._data.labels.annotations.masks import MaskLabel
from bittrue._data.labels.annotations.transcripts import TextLabel, Transcripts

__all__ = ["BoxLabels", "MaskLabel", "TextLabel", "Transcripts", "holds_annotations", "read_annotations"]

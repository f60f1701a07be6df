"""Labels that are more than a class: boxes, masks and texts. Each format has a file."""

from bittrue._data.annotations.boxes import BoxLabels
from bittrue._data.annotations.formats import holds_annotations, read_annotations
from bittrue._data.annotations.masks import MaskLabel
from bittrue._data.annotations.transcripts import TextLabel, Transcripts

__all__ = ["BoxLabels", "MaskLabel", "TextLabel", "Transcripts", "holds_annotations", "read_annotations"]

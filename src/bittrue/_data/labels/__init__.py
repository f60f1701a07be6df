"""Read classes, boxes, masks and transcripts."""

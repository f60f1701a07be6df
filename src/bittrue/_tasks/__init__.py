"""Tasks: what a model's outputs are for, and how to recognise, decode, score and draw them.

This module imports nothing, so that `--help` can list the names quickly.
"""

# Each names a module here, or a folder with a `task.py`. An output gets the first task that recognises it, so those
# with the clearest signs come first. The last accepts any numeric output.
TASK_NAMES = (
    "language",
    "detection",
    "keypoints",
    "segmentation",
    "image",
    "transcription",
    "audio",
    "embedding",
    "classification",
    "regression",
)

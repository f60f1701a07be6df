"""The names of the tasks. They are apart from `_tasks`, so that `--help` can list them without importing NumPy."""

# Each names a module of `_tasks`, or a folder there with a `task.py`. An output gets the first task that recognises it,
# so those with the clearest signs come first. The last accepts any numeric output.
TASK_NAMES = (
    "language",
    "instance_segmentation",
    "detection",
    "keypoints",
    "segmentation",
    "image",
    "transcription",
    "audio",
    "anomaly",
    "ranking",
    "embedding",
    "entities",
    "generation",
    "classification",
    "regression",
)

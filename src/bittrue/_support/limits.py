"""Limits on input sizes. They are far above real files, and stop a crafted one from taking all time or memory."""

NODES = 1_000_000  # of a model, with its functions inlined
UNROLLED_NODES = 5000  # of one loop, on a device
NESTING = 24  # of bodies and functions
TENSOR_VALUES = 1 << 33
SPARSE_VALUES = 1 << 28  # of a sparse tensor, with its zeros
INPUT_VALUES = 1 << 30  # of one call
IMAGE_SIDE = 16384  # that a sample is resized to
SAMPLE_RATE = 768_000  # that sound is resampled to
TEXT_BYTES = 1 << 28
STORED_BYTES = 1 << 31  # of one source's decoded samples, about 14,000 images of 224x224; others are decoded again
RECIPE_BYTES = 1 << 22
UNPACKED_BYTES = 1 << 30  # beyond this, a compressed archive may grow only by the ratio below
UNPACKING_RATIO = 200

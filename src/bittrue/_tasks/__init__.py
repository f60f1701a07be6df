"""What a model's outputs are for. A task is one file: how to recognise it, decode it and score it."""

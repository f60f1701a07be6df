"""Open a model's folder: its ONNX files, the files to copy, and its configuration."""

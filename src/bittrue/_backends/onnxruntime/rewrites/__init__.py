"""Graph rewrites for ONNX Runtime, before planning or just before the file is written."""

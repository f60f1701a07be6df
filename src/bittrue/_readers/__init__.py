"""Read ONNX, TFLite and PyTorch models into a graph."""

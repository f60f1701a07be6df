"""Read TFLite files into an ONNX graph."""

"""Qualcomm's Hexagon NPU (HTP), through ONNX Runtime's QNN execution provider."""

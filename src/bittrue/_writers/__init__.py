"""Write a quantized state as ONNX, TFLite or C."""

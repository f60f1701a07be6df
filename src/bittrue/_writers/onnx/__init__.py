"""Write a state as ONNX, in QDQ form."""

"""What the back ends that write ONNX share."""

"""TensorRT's explicit quantization."""

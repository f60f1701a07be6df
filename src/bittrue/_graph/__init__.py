"""ONNX graphs: access and editing, rewrites to the canonical form, and pattern recognition."""

"""Read and edit an `onnx_ir` graph: access, operator traits, shapes, names and serialization."""

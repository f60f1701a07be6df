"""Export a folder of safetensors to ONNX, in the layout that Optimum and transformers.js load."""

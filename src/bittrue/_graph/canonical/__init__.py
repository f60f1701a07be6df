"""The rewrites that bring any ONNX model to the canonical form. `form.py` runs them."""

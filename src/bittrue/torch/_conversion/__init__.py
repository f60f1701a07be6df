"""Convert a trained module to a quantized graph."""

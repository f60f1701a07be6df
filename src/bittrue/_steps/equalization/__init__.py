"""Steps that rescale channels between layers: cross-layer equalization, SSD and SmoothQuant."""

"""Passes over the calibration samples: statistics of the float model, and layer inputs in the quantized one."""

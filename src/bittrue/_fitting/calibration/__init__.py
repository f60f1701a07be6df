"""Passes over the calibration samples: the statistics collector and the sequential walk."""

"""Measure a candidate's error, to keep or roll back a step and to find the sensitive tensors."""

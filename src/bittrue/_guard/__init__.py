"""Measure the error of candidate models: to keep or roll back a step, and to find the sensitive tensors."""

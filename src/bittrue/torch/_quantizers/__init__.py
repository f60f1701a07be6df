"""Fake quantizers for activations and weights, with their range estimators and hooks."""

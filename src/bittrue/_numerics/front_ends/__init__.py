"""Spectral front ends for sound and vibration: their definition, and their fixed-point arithmetic."""

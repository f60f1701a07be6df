"""Intercept the calls of PyTorch functions inside a module's `forward`."""

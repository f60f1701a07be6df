"""Symmetric int8 in C."""

"""Recognise layers, activations, blocks and other structures in a canonical graph."""

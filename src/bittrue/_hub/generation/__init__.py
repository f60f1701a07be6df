"""Greedy generation with encoders and decoders, for their samples and to verify them together."""

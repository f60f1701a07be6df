"""Keypoints: how they are decoded, and their similarity to others."""

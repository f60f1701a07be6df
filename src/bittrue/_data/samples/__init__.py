"""Preprocess, batch, split and store samples."""

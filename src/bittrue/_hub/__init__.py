"""Hugging Face folders and Hub names, and capturing the calls of a pipeline."""

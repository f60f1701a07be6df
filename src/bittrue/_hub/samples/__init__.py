"""Prepare each model's samples with the folder's own tokenizer and processors."""

"""Hugging Face models: a folder's files, its configuration, and the calls that its models make of each other.

Nothing from a folder is imported or executed.
"""

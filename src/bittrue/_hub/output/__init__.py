"""The result for a folder, and writing it."""

"""The text of the three generated files: source, header and self-test."""

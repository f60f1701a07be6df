"""The tables of `stats`, `compare` and `show`, and their file formats."""

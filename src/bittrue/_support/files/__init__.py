"""Read, map and write files."""

"""From a verified run to its summary: the figures, the warnings and the verdict."""

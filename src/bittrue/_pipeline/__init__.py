"""One run from end to end, and its result."""

"""Power-of-two fixed point in C."""

"""Loops that only count, and the recurrent layers among them."""

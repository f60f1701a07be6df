"""Decode each kind of sample file."""

"""Rewrite a canonical graph into the form that an integer program is lowered from."""

"""Placement rules for the targets that run an integer program."""

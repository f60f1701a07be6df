"""Errors, files, threads and progress: what every other package uses."""

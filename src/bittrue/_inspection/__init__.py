"""The measurements behind `stats` and `compare`."""

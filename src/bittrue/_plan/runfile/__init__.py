"""The run file: a zip of JSON, an ONNX graph and raw arrays. docs/contributing/stored-layouts.md describes it."""

from bittrue._plan.runfile.reader import damaged_run, read_run
from bittrue._plan.runfile.writer import write_run

__all__ = ["damaged_run", "read_run", "write_run"]

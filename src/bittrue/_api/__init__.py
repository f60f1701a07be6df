"""The public functions."""

from bittrue._api.compare import compare
from bittrue._api.quantize import quantize
from bittrue._api.record import record
from bittrue._api.run import run
from bittrue._api.stats import stats
from bittrue._api.targets import targets
from bittrue._api.tune import tune
from bittrue._hub.capture import capture
from bittrue._pipeline.result import Result, load
from bittrue._reports.tabular.report import Report
from bittrue._steps.custom import Draft

__all__ = [
    "Draft",
    "Report",
    "Result",
    "capture",
    "compare",
    "load",
    "quantize",
    "record",
    "run",
    "stats",
    "targets",
    "tune",
]

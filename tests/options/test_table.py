"""The table of options agrees with the public functions, the registries and the help."""

import inspect
import re

import pytest
from support import normal, small_cnn

import bittrue
from bittrue._options.table import GROUPS, options_of
from bittrue._pipeline.inputs.opening import DataOptions
from bittrue._steps.registry import EFFORTS
from bittrue._tasks.registry import TASKS
from bittrue._tuning.strategies import STRATEGIES

PYTHON_ONLY = {"model", "quantized", "options", "progress", "steps", "executor", "higher_is_better", "budget_for"}


@pytest.mark.parametrize("command", ["quantize", "tune", "compare", "stats", "run"])
def test_each_flag_is_a_keyword_and_each_keyword_a_flag(command):
    own = inspect.signature(getattr(bittrue, command)).parameters.keys() - PYTHON_ONLY
    own -= {"workdir"} if command == "quantize" else set()
    flags = {name for name, option in options_of(command).items() if option.is_keyword}
    assert own <= flags <= own | DataOptions.__annotations__.keys()


def test_quantize_describes_each_keyword_and_has_a_flag_for_each_data_option():
    described = re.findall(r"\w+", " ".join(re.findall(r"^ +([\w, ]+):", bittrue.quantize.__doc__, re.MULTILINE)))
    assert {name for name, option in options_of("quantize").items() if option.is_keyword} <= set(described)
    assert DataOptions.__annotations__.keys() - options_of("quantize").keys() == {"collate", "example"}


def test_no_command_has_two_rows_for_one_option():
    pairs = [(command, option.name) for group in GROUPS.values() for option in group for command in option.commands]
    assert len(pairs) == len(set(pairs))


def test_choices_are_those_of_the_registries():
    options = options_of("tune")
    assert (options["effort"].choices, options["strategy"].choices) == (EFFORTS, tuple(STRATEGIES))
    assert set(TASKS) <= set(re.findall(r"\w+", options["task"].help))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"effort": "fats"}, "no effort 'fats'. Did you mean 'fast'"),
        ({"seed": -1}, "--seed cannot be -1"),
        ({"seed": "1"}, "--seed cannot be '1'"),
        ({"time_budget": 0}, "--time-budget cannot be 0"),
        ({"time_budget": float("nan")}, "--time-budget cannot be nan"),
    ],
)
@pytest.mark.parametrize("command", ["quantize", "tune"])
def test_a_value_out_of_range_is_refused(command, given, message):
    with pytest.raises(bittrue.InputError, match=message):
        getattr(bittrue, command)(small_cnn(), normal(8, 3, 8, 8), **given)


def test_the_help_of_quantize_opens_with_six_options(cli):
    first_panel = cli("quantize", "--help").out.partition("Options")[2].partition("Preprocessing")[0]
    flags = re.findall(r"^\W{1,8}?(--\w+) ", first_panel, re.MULTILINE)
    assert flags == ["--data", "--output", "--target", "--eval", "--effort", "--report", "--help"]

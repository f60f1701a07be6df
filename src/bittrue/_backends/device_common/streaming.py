"""Run a file that keeps state to itself."""

from dataclasses import replace

import numpy as np

from bittrue._backends.deployment import Runnable
from bittrue._data.samples.inputs import ModelInput
from bittrue._graph.core.variables import variable_ports


def as_stream(runnable: Runnable) -> Runnable:
    """One variable, which holds nothing, stands for all of the file's. It makes the samples frames in time order."""
    name, output = variable_ports("state")
    inputs = [*runnable.inputs, ModelInput(name, np.dtype(np.float32), (1,))]
    return replace(runnable, inputs=inputs, outputs=[*runnable.outputs, output])

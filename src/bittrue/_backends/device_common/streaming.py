"""Run a stateful file, whose variables are not among its inputs and outputs."""

from dataclasses import replace

import numpy as np

from bittrue._backends.deployment import Runnable
from bittrue._data.samples.inputs import ModelInput
from bittrue._graph.core.variables import variable_ports


def as_stream(runnable: Runnable) -> Runnable:
    """Add a dummy state input and output, so that samples are treated as frames in time order."""
    name, output = variable_ports("state")
    inputs = [*runnable.inputs, ModelInput(name, np.dtype(np.float32), (1,))]
    return replace(runnable, inputs=inputs, outputs=[*runnable.outputs, output])

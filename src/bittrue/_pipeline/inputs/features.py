"""Apply --features: the user's model then takes a signal."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.access import name_of
from bittrue._graph.core.variables import variable_names
from bittrue._plan.device.feature_settings import FeatureSettings, front_end_for
from bittrue._plan.device.front_end import attach_front_end
from bittrue._readers.source import SourceModel
from bittrue._support.errors import InputError

_LOUDEST = 2  # times the full scale; resampling can overshoot it a little


def with_front_end(source: SourceModel, settings: FeatureSettings) -> SourceModel:
    network = canonicalize(source.model)
    port, *others = network.graph.inputs
    if others or variable_names(network) or port.shape is None or port.dtype != ir.DataType.FLOAT:
        raise InputError("--features needs a model with one float input of a known shape, and no state. Drop it.")
    shape = [size if isinstance(size, int) and size > 0 else 1 if not at else 0 for at, size in enumerate(port.shape)]
    if 0 in shape:
        raise InputError(f"--features needs the number of frames, which {port.name!r} leaves open. Export a fixed one.")
    front_end = front_end_for(settings, shape)
    attach_front_end(model := network.clone(), front_end, name_of(port), (1, front_end.samples))
    return replace(source, model=model, converted=True, parts=(front_end, network))


def check_signals(samples: Samples, settings: FeatureSettings) -> None:
    peak = max(float(np.abs(one).max()) for batch in samples.few(16).batches() for one in batch.feeds.values())
    if peak > _LOUDEST * settings.full_scale:
        raise InputError(
            f"The samples reach {peak:g}, and the front end's full scale is {settings.full_scale:g}. For arrays of "
            "16-bit sound give --divisor 32768. If the model was trained on such values, set full_scale in a TOML file."
        )

"""Notice pictures that are unlike what the model was trained on, by what its first layer makes of them."""

from collections.abc import Callable
from itertools import islice

import numpy as np
import onnx_ir as ir

from bittrue._data.samples import Samples
from bittrue._evaluation.tasks.evidence import frame_of
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._graph.access import constant, name_of
from bittrue._graph.layers import all_layers

_SAMPLES = 3
_PIXEL_PEAK, _NORMALIZED_PEAK = 32, 4  # raw pixels exceed the first, and normalized ones stay under the second
# Training leaves a first layer's outputs with a spread near one. Twelve models of the corpus have 0.19 to 3.2 on the
# right samples, and a divisor that is forgotten or added changes that over a hundredfold.
_WIDEST_SPREAD, _NARROWEST_SPREAD = 25.0, 0.02
_BIAS_OVER_SPREAD = 20


def unlike_training(canonical: Callable[[], ir.Model], samples: Samples) -> str | None:
    """A sentence on what seems wrong, or None. A canonical model has its batch norms folded."""
    batches = list(islice(samples.batches(), _SAMPLES))
    if (frame := frame_of(batches[0].feeds)) is None:
        return None
    layers = all_layers(model := canonical())
    if not layers or not layers[0].is_convolution or layers[0].node.graph is not model.graph:
        return None
    layer, name = layers[0], name_of(layers[0].output)
    taps = Taps(model, [name], "none")
    outputs = [found for batch in batches for found in run_batch(taps.run, batch)[name] if found.ndim == 4]
    peak = max(float(np.abs(batch.feeds[frame.name]).max()) for batch in batches)
    spread = max((float(np.sqrt(output.var(axis=(2, 3)).mean())) for output in outputs), default=0.0)
    bias = constant(layer.bias)
    start = f"The samples do not look like what the model expects: their values reach {peak:.3g}, and"
    if peak > _PIXEL_PEAK and spread > _WIDEST_SPREAD:
        return (
            f"{start} its first layer's outputs vary by {spread:.3g}, where about 1 is usual. "
            "Is --divisor 255 missing, or --mean and --std?"
        )
    is_drowned = bias is not None and np.sqrt(np.square(bias).mean()) > _BIAS_OVER_SPREAD * spread
    if peak < _NORMALIZED_PEAK and 0 < spread < _NARROWEST_SPREAD and is_drowned:
        return (
            f"{start} its first layer's outputs vary by only {spread:.2g}, where about 1 is usual. "
            "Does it take pixels from 0 to 255, without --divisor?"
        )
    return None

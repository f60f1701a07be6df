"""Find the inputs that are pictures, for a device that is to take them as raw uint8 pixels."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._device.prepare.io_types import byte_quantizer
from bittrue._device.prepare.pixel_inputs import take_pixels
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.device.full_integer import behind_cast
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.recipe import Recipe

_WHOLE_WITHIN = 0.01  # of a pixel, after normalizing in float32 and back


def fold_normalization(model: ir.Model, samples: Samples, recipe: Recipe) -> dict[str, PresetQuantizer]:
    """Fold image normalization into the graph in place. Returns the quantizers for the raw pixels."""
    options, quantizers = DeviceOptions.of(model), dict[str, PresetQuantizer]()
    ports, feeds = {port.name: port for port in model.graph.inputs}, next(samples.batches()).feeds
    for described in samples.inputs:
        name, port = described.name, ports.get(described.name)
        if port is None or options.types.get(name) != "uint8" or described.colour_axis is None:
            continue
        if port.dtype != ir.DataType.FLOAT or behind_cast(port) is not port:
            continue
        shape = [1] * -described.colour_axis
        shape[0] = feeds[name].shape[described.colour_axis]
        levels = [np.full([1] * (feeds[name].ndim - len(shape)) + shape, level, np.float64) for level in (0, 255)]
        black, white = (samples.preprocessing.normalize(one, described).reshape(shape) for one in levels)
        gain = (white.astype(np.float64) - black) / 255
        pixels = (feeds[name] - black) / gain
        if np.abs(pixels - np.clip(np.rint(pixels), 0, 255)).max() > _WHOLE_WITHIN:
            continue
        scale, zero_point, held = take_pixels(model, port, gain, black.astype(np.float64))
        options = replace(options, pixels=options.pixels | {name: (scale, zero_point)})
        quantizers |= dict.fromkeys(held if recipe.activations.bits == 8 else (), byte_quantizer(scale, zero_point))
    options.attach(model)
    return quantizers

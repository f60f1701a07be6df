"""Insert all the quantizers of a calibrated state into the module."""

import onnx_ir as ir
import torch
from torch import nn

from bittrue._data.samples.samples import Samples
from bittrue._fitting.activations import calibrate
from bittrue._fitting.weights import fit_weights
from bittrue._plan.plan import State
from bittrue.torch._assembly.activations import ActivationAssembly
from bittrue.torch._assembly.channel_factors import ChannelFactors
from bittrue.torch._assembly.layers import LayerAssembly, record_arguments
from bittrue.torch._assembly.registry import QuantizerRegistry
from bittrue.torch._simulation.float_source import tensors_by_name
from bittrue.torch._simulation.rescaling import Rescaling
from bittrue.torch._simulation.simulation import Simulation, evaluate


def assemble(
    module: nn.Module, simulation: Simulation, rescaling: Rescaling, start: ir.Model, state: State, samples: Samples
) -> None:
    """Replace the module's quantizers by those of `state`. `start` is the graph before any step changed it."""
    earlier = simulation.paths
    simulation.reset(rescaling)
    recorders, registry = record_arguments(module, simulation), QuantizerRegistry(module, simulation, earlier)
    LayerAssembly(registry, start, state, recorders).run()
    ActivationAssembly(registry, start, state, ChannelFactors(start, state.model, samples), recorders).run()
    with simulation.observing():
        evaluate(module, simulation.origin.example)
        for quantizer in simulation.activations.values():
            if quantizer.seen and quantizer.stores_range:
                quantizer.set_clipping_ratio(torch.stack(quantizer.seen).amax(0), 1)


def reassemble(
    module: nn.Module, simulation: Simulation, tensors: dict[str, torch.Tensor], rescaling: Rescaling | None
) -> ir.Model:
    """Load a checkpoint's own `tensors`, and rebuild the quantizers for its calibration. Returns the calibrated graph.

    Another example or other weights can give another graph, with other quantizers. None means that no step was run.
    """
    with torch.no_grad():
        for name, tensor in tensors_by_name(module).items():
            if "quantizer" not in name and name in tensors and tensors[name].shape == tensor.shape:
                tensor.copy_(tensors[name])
    source = simulation.origin.source(module)
    start, context = simulation.origin.start(source)
    rescaling = rescaling or Rescaling.between(start, State(start))
    state = fit_weights(calibrate(rescaling.applied_to(start), context), context)
    assemble(module, simulation, rescaling, start, state, simulation.origin.samples(source))
    return state.model

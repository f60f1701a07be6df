"""Load the checkpoints of earlier releases. No other module knows their form.

In the oldest, the prepared module was a traced graph: each layer held its batch norm, and no step had run.
"""

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from bittrue._graph.patterns.layers import as_layer
from bittrue._plan.runfile.migrations import annotations_from_metadata
from bittrue._support.errors import InputError
from bittrue.torch._assembly.assemble import reassemble
from bittrue.torch._assembly.layers import folded_norm, record_arguments
from bittrue.torch._quantizers.weights import gains_of
from bittrue.torch._simulation.operations import LAYER_FUNCTIONS, ArgumentRecorder, LayerCall, layer_parameters
from bittrue.torch._simulation.rescaling import Rescaling
from bittrue.torch._simulation.simulation import Simulation

_TRACED_LAYER = ".norm_frozen"  # every layer of such a checkpoint has this key


def upgraded_rescaling(rescaling: Rescaling) -> Rescaling:
    """Version 1 kept the graph's annotations as text in its metadata."""
    about, graph, vectors = rescaling.parts()
    if about["version"] > 1:
        return rescaling
    model = ir.serde.deserialize_model(onnx.load_from_string(graph))
    return Rescaling.packed(about | {"annotations": annotations_from_metadata(model)}, model, vectors)


def is_old(entries: dict[str, Tensor]) -> bool:
    return any(key.endswith(_TRACED_LAYER) for key in entries)


@torch.no_grad()
def migrate(module: nn.Module, simulation: Simulation, old: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same checkpoint in today's form. What it lacks, such as an auxiliary head, keeps the module's values."""
    layers = [key.removesuffix(_TRACED_LAYER) for key in old if key.endswith(_TRACED_LAYER)]
    own = {f"{layer}.{part}" for layer in layers for part in ("weight", "bias")}
    others = {key: value for key, value in old.items() if key not in own}
    nodes = {node.name: node for node in reassemble(module, simulation, others, None).graph}
    recorders, paths = record_arguments(module, simulation), {part: path for path, part in simulation.paths.items()}
    renamed = dict(old)
    for path in layers:
        name = path if path in nodes else path.rstrip("_")  # an underscore was added where the name was taken
        if name in simulation.layers:
            number, core = simulation.layers[name]
            _load_layer(core, recorders[number], _under(path, old))
            for key, value in _under(f"{path}.weight_quantizer", old).items():
                renamed[f"{paths[core.quantizer]}.{key}"] = value
        elif name in nodes:
            _load_float_layer(module, simulation, nodes[name], recorders, _under(path, old))
        else:
            raise InputError(f"The checkpoint has the layer {name}, and this module has not. Prepare the same model.")
    for quantizer in simulation.paths.values():
        quantizer.share.fill_(1)
    simulation.freeze_norms(any(bool(old[name + _TRACED_LAYER]) for name in layers))
    return {key: renamed.get(key, value) if "quantizer" in key else value for key, value in module.state_dict().items()}


def _load_layer(core: LayerCall, recorder: ArgumentRecorder, old: dict[str, Tensor]) -> None:
    quantizer, norm = core.quantizer, core.norm
    weights, bias = layer_parameters(core.signature, recorder.arguments, recorder.keywords)
    is_parameter, weights = isinstance(weights, nn.Parameter), weights.T if core.transposed else weights
    wanted, wanted_bias = old["weight"].to(weights), old["bias"].to(weights) if "bias" in old else None
    if wanted.shape != weights.shape:
        raise InputError(f"The checkpoint's {quantizer.site.name} has another shape. Prepare the same model.")
    unfolded = norm is not None and "norm.running_var" in old
    if norm is not None and unfolded:
        norm.load_state_dict(_under("norm", old))
        quantizer.first_gains.copy_(gains_of(norm))
    wanted = wanted if unfolded else wanted / quantizer.factors(weights, quantizer.first_gains)
    if is_parameter:
        weights.copy_(wanted)
    quantizer.offset.copy_(wanted - weights)
    quantizer.pair_share.fill_(1)
    quantizer.bias_offset.zero_()
    if wanted_bias is not None:
        if isinstance(bias, nn.Parameter) and (
            unfolded or (norm is None and bool((quantizer.output_factors == 1).all()))
        ):
            bias.copy_(wanted_bias)
        wanted_bias = quantizer.graph_bias(wanted_bias, norm) if unfolded else wanted_bias
        quantizer.bias_offset.copy_(wanted_bias - quantizer.graph_bias(bias, norm))


def _load_float_layer(
    module: nn.Module,
    simulation: Simulation,
    node: ir.Node,
    recorders: dict[int, ArgumentRecorder],
    old: dict[str, Tensor],
) -> None:
    calls, layer = simulation.origin.trace.calls, as_layer(node)
    number = next(number for number, call in enumerate(calls) if node.name in call.nodes)
    signature, norm = LAYER_FUNCTIONS[calls[number].function], folded_norm(module, calls, node)
    weights, bias = layer_parameters(signature, recorders[number].arguments, recorders[number].keywords)
    assert layer is not None
    weights.copy_(old["weight"].T if signature.matrix_axis not in (None, layer.weight_axis) else old["weight"])
    if bias is not None:
        bias.copy_(old["bias"])
    if norm is not None:
        norm.load_state_dict(_under("norm", old))
        if bias is None and "bias" in old and norm.running_mean is not None:
            norm.running_mean.sub_(old["bias"].to(norm.running_mean))


def _under(name: str, entries: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): value for key, value in entries.items() if key.startswith(f"{name}.")}

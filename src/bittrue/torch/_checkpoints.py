"""Load a state_dict that was calibrated otherwise than the module, or that an earlier release saved."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from bittrue._fitting.activations import calibrate
from bittrue._fitting.weights import fit_weights
from bittrue._graph.patterns.layers import as_layer
from bittrue._plan.plan import State
from bittrue._support.errors import InputError
from bittrue.torch._assembly import assemble
from bittrue.torch._calibrated import Rescaling
from bittrue.torch._layer_assembly import folded_norm, watch_calls
from bittrue.torch._operations import LAYER_FUNCTIONS, LayerCore, Watcher, layer_parameters
from bittrue.torch._origin import tensors_by_name
from bittrue.torch._registry import HOLDER
from bittrue.torch._simulation import Simulation
from bittrue.torch._weights import gains_of

_RESCALING, _NORMS_FROZEN = f"{HOLDER}.rescaling", f"{HOLDER}.norms_frozen"
_TRACED_LAYER = ".norm_frozen"  # every layer had this key when the prepared module was a traced graph


def extra_entries(simulation: Simulation) -> dict[str, Tensor]:
    return {
        _RESCALING: torch.frombuffer(bytearray(simulation.rescaling.stored), dtype=torch.uint8),
        _NORMS_FROZEN: torch.tensor(simulation.norms_frozen),
    }


def adapt(module: nn.Module, simulation: Simulation, state_dict: dict[str, Any], prefix: str) -> None:
    """Make the module and the entries fit each other, before PyTorch copies them."""
    entries = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    if _RESCALING in entries:
        rescaling = Rescaling(state_dict.pop(prefix + _RESCALING).to("cpu", torch.uint8).numpy().tobytes())
        if rescaling != simulation.rescaling:
            _copy_into(module, {key: one for key, one in entries.items() if "quantizer" not in key})
            _assemble_anew(module, simulation, rescaling)
        simulation.freeze_norms(bool(state_dict.pop(prefix + _NORMS_FROZEN, False)))
    elif any(key.endswith(_TRACED_LAYER) for key in entries):
        migrated = _from_traced(module, simulation, entries)
        for key in entries:
            del state_dict[prefix + key]
        state_dict.update({prefix + key: value for key, value in migrated.items()})


def _assemble_anew(module: nn.Module, simulation: Simulation, rescaling: Rescaling | None) -> ir.Model:
    """Another example, or other weights, can lead the steps to another graph with other quantizers."""
    source = simulation.origin.source(module)
    start, context = simulation.origin.start(source)
    rescaling = rescaling or Rescaling.between(start, State(start))
    state = fit_weights(calibrate(rescaling.applied_to(start), context), context)
    assemble(module, simulation, rescaling, start, state, simulation.origin.samples(source))
    return state.model


@torch.no_grad()
def _copy_into(module: nn.Module, entries: dict[str, Tensor]) -> None:
    for name, tensor in tensors_by_name(module).items():
        if name in entries and entries[name].shape == tensor.shape:
            tensor.copy_(entries[name])


@torch.no_grad()
def _from_traced(module: nn.Module, simulation: Simulation, old: dict[str, Tensor]) -> dict[str, Tensor]:
    """Such a module had the graph's layers, each with its batch norm inside, and had run no step.

    What it lacked, such as an auxiliary head, stays as it is.
    """
    layers = [key.removesuffix(_TRACED_LAYER) for key in old if key.endswith(_TRACED_LAYER)]
    own = {f"{layer}.{part}" for layer in layers for part in ("weight", "bias")}
    _copy_into(module, {key: value for key, value in old.items() if key not in own and "quantizer" not in key})
    nodes = {node.name: node for node in _assemble_anew(module, simulation, None).graph}
    watchers, paths = watch_calls(module, simulation), {part: path for path, part in simulation.paths.items()}
    renamed = dict(old)
    for path in layers:
        name = path if path in nodes else path.rstrip("_")  # which was added where the name was taken
        if name in simulation.layers:
            number, core = simulation.layers[name]
            _adopt_layer(core, watchers[number], _under(path, old))
            for key, value in _under(f"{path}.weight_quantizer", old).items():
                renamed[f"{paths[core.quantizer]}.{key}"] = value
        elif name in nodes:
            _adopt_float_layer(module, simulation, nodes[name], watchers, _under(path, old))
        else:
            raise InputError(f"The checkpoint has the layer {name}, and this module has not. Prepare the same model.")
    for quantizer in simulation.paths.values():
        quantizer.share.fill_(1)
    simulation.freeze_norms(any(bool(old[name + _TRACED_LAYER]) for name in layers))
    entries = {key: value for key, value in module.state_dict().items() if key not in (_RESCALING, _NORMS_FROZEN)}
    return {key: renamed.get(key, value) if "quantizer" in key else value for key, value in entries.items()}


def _adopt_layer(core: LayerCore, watcher: Watcher, old: dict[str, Tensor]) -> None:
    quantizer, norm = core.quantizer, core.norm
    weights, bias = layer_parameters(core.signature, watcher.arguments, watcher.keywords)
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


def _adopt_float_layer(
    module: nn.Module, simulation: Simulation, node: ir.Node, watchers: dict[int, Watcher], old: dict[str, Tensor]
) -> None:
    calls, layer = simulation.origin.trace.calls, as_layer(node)
    number = next(number for number, call in enumerate(calls) if node.name in call.nodes)
    signature, norm = LAYER_FUNCTIONS[calls[number].function], folded_norm(module, calls, node)
    weights, bias = layer_parameters(signature, watchers[number].arguments, watchers[number].keywords)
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

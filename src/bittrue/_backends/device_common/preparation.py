"""The part of a device back end that turns the canonical graph into the graph to plan."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from bittrue._backends.device_common.formats import DeviceFormat
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._device.float_ops import FLOAT_OPS
from bittrue._device.prepare.definitions import expand_definitions
from bittrue._device.prepare.form import to_device_form
from bittrue._device.prepare.io_types import (
    anchor_integer_ports,
    byte_quantizer,
    copy_constant_outputs,
    port_types,
    raw_bytes,
    take_ids_as_integers,
)
from bittrue._device.prepare.other_sizes import probe_sizes
from bittrue._device.prepare.unsupported import float_front_end, leave_in_float, refusal
from bittrue._device.program.support import PROGRAM_OPS, check_ports
from bittrue._graph.core.access import name_of, sole_reader, values_by_name
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.indirect_weights import indirect_weights, mark_indirect_weights
from bittrue._graph.patterns.quantizers import PresetQuantizer, restore_rectifiers
from bittrue._plan.device.full_integer import behind_cast
from bittrue._plan.device.options import DeviceOptions, is_edge
from bittrue._plan.recipe import DeviceSettings, Recipe
from bittrue._plan.specs import preset_in_format
from bittrue._plan.target import Target
from bittrue._tflite.extras import FILE_NAMES


@dataclass(frozen=True)
class PreparationPolicy:
    """The defaults suit a microcontroller: integers only, in memory that is planned ahead."""

    float_fallback: bool = False  # whether an operator without an integer kernel stays float, unless the user objects
    dynamic_shapes: bool = False  # whether the runtime allocates tensors as it runs, and so has no fixed arena
    keeps_io_types: bool = False  # whether the input and output types that an app relies on are kept
    packs_weights: bool = False  # whether 4-bit weights are packed even without a flash budget
    rewrites: tuple[Callable[[ir.Model, Collection[str]], None], ...] = ()  # run last, given the preset tensors

    def falls_back(self, device: DeviceSettings) -> bool:
        return self.float_fallback if device.integer_only is None else not device.integer_only

    def prepare(
        self,
        model: ir.Model,
        shapes: Mapping[str, tuple[int, ...]],
        recipe: Recipe,
        runtime: DeviceRuntime,
        file_format: DeviceFormat,
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        target, device = runtime.target, recipe.device
        hard_swish = recipe.widest_activations <= 8 or not target.is_byte_only(ir.node("HardSwish", []))
        restore_rectifiers(source := model.clone(), partial(_is_reusable, target, recipe))
        expand_definitions(source, FLOAT_OPS | PROGRAM_OPS)
        float_fallback = self.falls_back(device)
        # The number of copies may follow a free axis.
        is_free = any(not isinstance(size, int) for port in model.graph.inputs for size in (port.shape or ())[1:])
        native = ("Expand", "Tile") if is_free and float_fallback and self.dynamic_shapes else ()
        to_form = partial(to_device_form, source, hard_swish=hard_swish, native=native)
        names = model.graph.meta.get(FILE_NAMES) or {name: name for name in values_by_name(model)}
        prepared, quantizers = to_form(shapes)
        other_sizes = probe_sizes(model, prepared, lambda sizes: to_form(sizes)[0]) if self.dynamic_shapes else []
        copy_constant_outputs(prepared)

        if not float_fallback:
            take_ids_as_integers(prepared)
        faults = runtime.unsupported_nodes(prepared)
        if float_fallback:
            mark_indirect_weights(prepared, lambda reader, layer: reader in faults or layer in faults)
            faults |= {node: "a layer's computed weights" for node in prepared.graph if indirect_weights(node)}
            leave_in_float(prepared, faults, quantizers, target.name, names, fixed_shapes=not self.dynamic_shapes)
        elif faults:
            other = "drop --integer-only" if self.float_fallback else "use the target litert"
            opening, front = f"{target.name} has no integer kernel for", float_front_end(prepared, quantizers)
            raise refusal(prepared, opening, faults, names, f"{other} to leave it in float", front)
        check_ports(prepared, float_fallback=float_fallback)
        file_format.check_graph(prepared, names)

        types = port_types(prepared, device, keep_own=self.keeps_io_types)
        edges = {name_of(port): sole_reader(port) for port in prepared.graph.inputs}
        types |= {name: "float32" for name, node in edges.items() if is_edge(node) and not has(node, Trait.CASTS)}
        pixels = raw_bytes(prepared, types)
        if recipe.activations.bits == 8:
            quantizers |= {name_of(behind_cast(port)): byte_quantizer() for port in pixels}
        if float_fallback:
            anchor_integer_ports(prepared, device)
        DeviceOptions(
            float_fallback,
            types,
            dict.fromkeys(map(name_of, pixels), (1.0, 0)),
            packs_weights=self.packs_weights or device.max_flash is not None or (recipe.weights.bits or 8) <= 4,
            other_sizes=other_sizes,
            class_names=list(device.class_names),
            accelerator=device.accelerator,
            max_ram=device.max_ram,
            library=bool(device.library),
        ).attach(prepared)
        for rewrite in self.rewrites:
            rewrite(prepared, quantizers)
        return prepared, quantizers


def _is_reusable(target: Target, recipe: Recipe, quantizer: PresetQuantizer) -> bool:
    """Whether an activation keeps a quantizer that the model came with, whichever rule applies to it."""
    forms = (target.activation_format(one, "the model") for one in recipe.stated_activations if one.bits)
    return all(preset_in_format(quantizer, form) for form in forms)

"""What planning needs to know of a runtime. Each back end fills in a `Target`, and overrides the rules that differ."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import onnx_ir as ir

from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import Format, QParams
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import Mode, Placement, Plan, State
from bittrue._plan.recipe import Activations, Weights
from bittrue._support.errors import InputError

_Settings = TypeVar("_Settings", Weights, Activations)
WEIGHTS_ONLY = "activations are float"


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    suffixes: tuple[str, ...]
    integer_ops: frozenset[str]
    modes: frozenset[Mode]  # in which a layer can run
    widest_bits: int  # of activations
    widest_weight_bits: int
    kernel_bits: int  # wider formats are stored as integers but computed in float
    demands: Mapping[str, object]  # recipe keys that have only one value here
    defaults: Mapping[str, object] = field(default_factory=dict)
    signed_activations: bool = True
    pair_limit: int | None = None
    float_output_ops: frozenset[str] = frozenset()  # integer kernels that can also give floats, at no cost in speed

    # How the planner and the steps treat the runtime. `FullIntegerTarget` reverses each of these.
    quantizes_every_tensor: ClassVar[bool] = False  # else only those around the layers that gain from it
    has_cheap_float: ClassVar[bool] = True  # float operators run beside integer ones, on the same processor
    requantizes_per_reader: ClassVar[bool] = True  # one tensor may have a quantizer for each of its readers
    reuses_preset_quantizers: ClassVar[bool] = False  # a model's own quantizers are taken out, and enter the plan
    shares_qparams_strictly: ClassVar[bool] = False  # also through averaging kernels, and from a state to its input
    stores_tied_weights_once: ClassVar[bool] = False
    has_wide_zero_points: ClassVar[bool] = True  # activations of over 8 bits may be asymmetric
    narrow_weights_save_bytes: ClassVar[bool] = True  # int4 weights always take less room than int8
    runs_on_host: ClassVar[bool] = True  # so that its speed on this machine says something
    reads_gguf: ClassVar[bool] = False  # the model must be a GGUF file, and its samples are windows of text
    # The only steps that apply, if the file cannot hold what the others change. They need no calibrated statistics.
    only_steps: ClassVar[frozenset[str] | None] = None
    fine_weights: ClassVar[str] = "int8"  # the format to advise where narrower weights lose too much
    weights_only_reason: ClassVar[str] = WEIGHTS_ONLY  # for the summary

    @property
    def precise_format(self) -> str:
        """The activation format to fall back on where 8 bits lose too much."""
        return "float" if self.has_cheap_float else "int16"

    def allows_float(self, model: ir.Model) -> bool:
        """Whether operators of this prepared graph may stay float."""
        return Mode.FLOAT in self.modes or DeviceOptions.of(model).float_fallback

    def activation_format(self, settings: Activations, node: str) -> Format:
        settings = self._conformed(settings, "activations", node)
        bits = self._bits(settings, "activations", self.widest_bits, node)
        symmetric = settings.symmetric or (bits > 8 and not self.has_wide_zero_points)
        return Format(
            bits, self.signed_activations, symmetric, settings.narrow, settings.power_of_two, settings.rounding
        )

    def weight_format(self, settings: Weights, axis: int | None, node: str, *, multiplied_in_pairs: bool) -> Format:
        settings = self._conformed(settings, "weights", node)
        bits = self._bits(settings, "weights", self.widest_weight_bits, node)
        # Asymmetric weights are unsigned, and the kernel for those does not saturate.
        bounded = multiplied_in_pairs and settings.symmetric and bits == self.kernel_bits
        # Below 8 bits, the extra level of the full range matters.
        narrow = settings.narrow if "narrow" in settings.model_fields_set else bits >= 8
        return Format(
            bits,
            signed=settings.symmetric,
            symmetric=settings.symmetric,
            narrow=narrow and settings.symmetric,
            power_of_two=settings.power_of_two,
            rounding=settings.rounding,
            axis=axis if settings.granularity == "channel" else None,
            pair_limit=self.pair_limit if bounded else None,
        )

    # The rules below are what most runtimes follow.

    def block_format(self, node: ir.Node, settings: Weights, model: ir.Model, *, is_usual: bool) -> Format | None:
        """The weights' format on a runtime that has block types. `is_usual` unless a rule changed the settings."""
        return None

    def has_integer_kernel(self, node: ir.Node) -> bool:
        return not node.domain and node.op_type in self.integer_ops

    def is_faster_in_float(self, layer: Layer) -> bool:
        """Whether the layer's integer kernel is the slower one."""
        return False

    def has_dynamic_kernel(self, layer: Layer) -> bool:
        """Whether the layer can run with dynamic quantization. Asked only if the target has that mode."""
        return True

    def check_min_qsnr(self) -> None:
        """Raise `InputError` unless the target can choose each tensor's width by its error."""
        raise InputError(f"{self.name} cannot choose a width for each tensor. Drop min_qsnr, or use the target pow2.")

    def weight_layout(self, form: Format, layer: Layer, placement: Placement, block: int) -> Format:
        """Adapt a weight format to the layer's kernel. `block` is the requested block size, or 0 for none."""
        return form

    def bias_format(self, *, per_channel: bool) -> Format | None:
        """The format of a layer's bias. None leaves it in float."""
        return Format(32, axis=0 if per_channel else None)

    def input_format(self, form: Format, reader: ir.Node) -> Format:
        """The format of a calibrated activation, as this reader's kernel needs it."""
        return form

    def output_qparams(self, node: ir.Node, form: Format) -> QParams | None:
        """The output's quantization parameters, if the node's kernel dictates them."""
        return None

    def is_byte_only(self, node: ir.Node) -> bool:
        """Whether its kernel takes no activation wider than 8 bits."""
        return False

    def reads_type_of_output(self, node: ir.Node) -> bool:
        """Whether its inputs must have the integer type of its output."""
        return False

    def channel_padding(self, layer: Layer, weights: Weights, activations: Activations) -> int:
        """How many zero input channels to add, so that the layer gets a faster kernel."""
        return 0

    def quantizes_result(self, result: ir.Value, *, read_as_integer: bool) -> bool:
        """Whether to quantize the output of a layer whose kernel could also write floats."""
        return read_as_integer

    def place_leftover(self, node: ir.Node, in_integer: Collection[ir.Value]) -> Placement | None:
        """Override the placement of a node that would stay in float."""
        return None

    def legalize_scales(self, state: State) -> Plan:
        """Adjust scales to the kernels' limits. It runs after calibration, and before weights are fitted."""
        return state.plan

    def _conformed(self, settings: _Settings, table: str, node: str) -> _Settings:
        changes = {}
        for key, value in {**self.defaults, **self.demands}.items():
            if not key.startswith(table):
                continue
            setting = key.removeprefix(f"{table}.")
            if setting not in settings.model_fields_set:
                changes[setting] = value
            elif key in self.demands and getattr(settings, setting) != value:
                asked, given = (str(one).lower() for one in (getattr(settings, setting), value))
                raise InputError(
                    f"{self.name} has {key} = {given}, but the recipe asks for {asked} at {node}. Remove {key}."
                )
        if settings.min_qsnr is not None:
            self.check_min_qsnr()
        return settings.model_copy(update=changes)

    def _bits(self, settings: Weights | Activations, what: str, widest: int, node: str) -> int:
        if settings.bits is None or settings.bits > widest or settings.is_block_type:
            raise InputError(
                f"{self.name} cannot hold {settings.format} {what} (at {node}). "
                f"Choose int2 to int{widest}{', or float' if Mode.FLOAT in self.modes else ''}."
            )
        return settings.bits


class FullIntegerTarget(Target):
    """A device or NPU that runs the whole graph in integers, and float operators at most as a fallback."""

    quantizes_every_tensor = reuses_preset_quantizers = shares_qparams_strictly = stores_tied_weights_once = True
    has_cheap_float = requantizes_per_reader = has_wide_zero_points = narrow_weights_save_bytes = runs_on_host = False

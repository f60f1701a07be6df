"""Lower a state to ONNX with QuantizeLinear and DequantizeLinear. A backend's dialect adds what its runtime needs."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from bittrue._graph.core import serial
from bittrue._graph.core.access import all_nodes, constant, name_of, values_by_name
from bittrue._graph.core.editing import Editor, become, hand_over, prune, remove, set_constant
from bittrue._graph.core.traits import Kind, data_inputs_by_position, kind_of, traits_of
from bittrue._graph.patterns.clamps import clamp_limits, clamps_after
from bittrue._graph.patterns.layers import is_embedding, weight_inputs
from bittrue._numerics.formats import QParams
from bittrue._plan.placement import written_values
from bittrue._plan.plan import Mode, Origin, Placement, Plan, Role, Spec, State
from bittrue._support.arrays import Array
from bittrue._tflite.extras import extras_to_onnx_metadata

WIDEST_QUANTIZER = 16


def write_onnx(model: ir.Model, path: Path, *, side_file: bool) -> None:
    """Save a lowered model, which is changed in place."""
    for value in model.graph.initializers.values():  # old releases of onnx_ir hash only contiguous arrays
        if isinstance(tensor := value.const_value, ir.Tensor) and not tensor.numpy().flags.c_contiguous:
            set_constant(value, np.ascontiguousarray(tensor.numpy()))
    common.DeduplicateHashedInitializersPass()(model)  # tied weights, and the many equal zero points
    for node in all_nodes(model.graph):
        for value in node.outputs:
            # The runtime infers these again, except past an operator from another domain.
            if node.domain == "" and not value.is_graph_output():
                value.type = value.shape = None
    for value in model.graph.initializers.values():
        if not value.is_graph_output():
            value.type = value.shape = None
    extras_to_onnx_metadata(model)
    serial.save(model, path, side_file=side_file)


class QdqLowering:
    widest_fused_clamp = 8  # in bits: a clamp before a wider quantizer stays a float operator

    def __init__(self, state: State, watched: Sequence[str] = ()) -> None:
        """`watched` tensors stay in the graph even where nothing reads them in float."""
        self.model = state.model.clone()
        self.nodes = {name_of(node): node for node in all_nodes(self.model.graph)}
        self._plan = state.plan
        self._editor = Editor(self.model)
        self._floats = {name: constant(value) for name, value in self.model.graph.initializers.items()}
        self._parameters: dict[QParams, list[ir.Value]] = {}
        self._codes: dict[str, ir.Value] = {}  # of the tensors that integer nodes write
        self._stored: dict[str, ir.Value] = {}  # the integers of each constant
        self._scales: dict[str, ir.Value] = {}
        self._packers: dict[str, Callable[[Array], Array]] = {}
        self._views: dict[tuple[str, QParams, ir.Graph | None], ir.Value] = {}
        self._lower_nodes()
        self.update(self._plan.corrections, self._plan)
        values = values_by_name(self.model) if watched else {}
        prune(self.model.graph, [values[name] for name in watched])

    def update(self, constants: Iterable[str], plan: Plan) -> None:
        """Refresh these constants' integers, scales and corrections from a later plan, without lowering again."""
        self._plan = plan
        for name in constants:
            if name in self._scales and (scale := constant(self._scales[name])) is not None:
                set_constant(self._scales[name], plan.specs[name].fitted.scale.reshape(scale.shape))
            if name in self._stored:
                set_constant(self._stored[name], self._integers(name))
            else:
                set_constant(self.model.graph.initializers[name], self._corrected(name))

    def _corrected(self, name: str) -> Array:
        array = self._floats[name]
        assert array is not None
        return array + self._plan.corrections[name] if name in self._plan.corrections else array

    def _integers(self, name: str) -> Array:
        """A constant's integers, in a 4-bit type where they fit."""
        spec = self._plan.specs[name]
        codes = spec.fitted.quantize(self._corrected(name)) if spec.codes is None else spec.codes
        codes = self._packers[name](codes) if name in self._packers else codes
        if spec.format.bits > 4 or spec.format.block:
            return codes
        return codes.astype((ir.DataType.INT4 if spec.format.signed else ir.DataType.UINT4).numpy())

    def _lower_nodes(self) -> None:
        placed = [
            (node, placement, weight_inputs(node))
            for node in self.nodes.values()
            if (placement := self._plan.nodes.get(name_of(node))) is not None
        ]
        for node, placement, _ in placed:
            if placement.mode is Mode.INTEGER:
                self._write_integers(node, placement)
        for node, placement, weights in placed:
            self._lower_inputs(node, placement)
            for index in weights if placement.mode is Mode.WEIGHTS else ():
                self._store_weight(node, index)

    def _lower_inputs(self, node: ir.Node, placement: Placement) -> None:
        if placement.mode in (Mode.INTEGER, Mode.RESIDUAL):
            self._read_integers(node)

    def _write_integers(self, node: ir.Node, placement: Placement) -> None:
        for value in written_values(node, placement):
            name, spec = name_of(value), self._plan.specs[name_of(value)]
            if _has_no_quantizer(spec):
                continue
            qparams = spec.fitted
            low, high = np.asarray(-np.inf), np.asarray(np.inf)
            # A float clamp would keep the runtime from fusing the node with its quantizer.
            for clamp in (
                clamps_after(node.outputs[0])[: len(placement.fused)]
                if qparams.format.bits <= self.widest_fused_clamp
                else []
            ):
                limits = clamp_limits(clamp)
                assert limits is not None
                low, high = np.clip(low, *limits), np.clip(high, *limits)
                value = node.outputs[0]
                hand_over(clamp.outputs[0], value)
                remove(clamp)
            restored = self._editor.append_to(value, "DequantizeLinear", *self._parameters_of(qparams, name))
            self._codes[name] = self._quantize(restored, value, name, qparams, low, high)
            restored.replace_input_with(0, self._codes[name])
            self._views[name, qparams, node.graph] = restored.outputs[0]

    def _read_integers(self, node: ir.Node) -> None:
        data = data_inputs_by_position(node)
        for index, value in enumerate(node.inputs):
            if value is None or value.name not in self._plan.specs:
                continue
            is_read = index in data or index in weight_inputs(node) or kind_of(node) is Kind.LINEAR
            if not is_read or index in traits_of(node).state_inputs:  # the state was rounded when it was written
                continue
            spec = self._plan.reading(name_of(value), name_of(node))
            if not _has_no_quantizer(spec):
                node.replace_input_with(index, self._view(node, value, spec))

    def _view(self, reader: ir.Node, value: ir.Value, spec: Spec) -> ir.Value:
        """The dequantized `value`, in the reader's own subgraph."""
        name, qparams = name_of(value), spec.fitted
        key = (name, qparams, reader.graph)
        if key not in self._views:
            if value.is_initializer():
                codes = self._stored_codes(reader, name, np.dtype(qparams.format.dtype))
            elif name in self._codes and spec is self._plan.specs[name]:
                codes = self._codes[name]
            else:
                codes = self._quantize(reader, value, name, qparams, np.asarray(-np.inf), np.asarray(np.inf))
            axis = {} if qparams.format.axis is None else {"axis": qparams.format.axis}
            inputs = [codes, *self._parameters_of(qparams, name)]
            self._scales |= {name: inputs[1]} if value.is_initializer() else {}
            self._views[key] = self._editor.before(reader, "DequantizeLinear", inputs, f"{name}_dq", **axis)
        return self._views[key]

    def _quantize(
        self, anchor: ir.Node, value: ir.Value, name: str, qparams: QParams, low: Array, high: Array
    ) -> ir.Value:
        """Quantize, and clamp to [low, high] and to the format, wherever the integer type does not."""
        editor, form = self._editor, qparams.format
        container = np.iinfo(form.dtype)
        if form.bits > 8 and (form.lowest, form.highest) != (container.min, container.max):
            ends = [editor.constant(f"{name}_limit", np.asarray(end, np.float32)) for end in qparams.bounds()]
            value = editor.before(anchor, "Clip", [value, *ends], f"{name}_clipped")
        codes = editor.before(anchor, "QuantizeLinear", [value, *self._parameters_of(qparams, name)], f"{name}_q")
        if form.bits > 8:
            return codes
        lowest, highest = qparams.quantize(low), qparams.quantize(high)
        if lowest.max() > container.min or highest.max() < container.max:
            ends = [editor.constant(f"{name}_limit", np.asarray(end.max())) for end in (lowest, highest)]
            codes = editor.before(anchor, "Clip", [codes, *ends], f"{name}_clipped")
        if highest.min() < highest.max():
            codes = editor.before(anchor, "Min", [codes, editor.constant(f"{name}_cap", highest)], f"{name}_capped")
        return codes

    def _store_weight(self, node: ir.Node, index: int) -> None:
        """Dequantize with Cast and Mul. Unlike DequantizeLinear they fold at load time, so float speed is kept."""
        value = node.inputs[index]
        array = constant(value)
        assert value is not None
        assert array is not None
        name, spec = name_of(value), self._plan.specs[name_of(value)]
        if is_embedding(node):
            _look_up(self._editor, node, self._stored_codes(node, name, np.dtype(spec.format.dtype)), spec.fitted)
            return
        steps = self._stored_codes(node, name, np.dtype(np.float32))
        node.replace_input_with(index, self._rescale(node, steps, name, spec.fitted, array.shape))

    def _rescale(
        self, reader: ir.Node, value: ir.Value, name: str, qparams: QParams, shape: tuple[int, ...]
    ) -> ir.Value:
        for op_type, operand, what in (("Sub", qparams.zero_point, "zero_point"), ("Mul", qparams.scale, "scale")):
            if operand.any():
                spread = self._editor.constant(
                    f"{name}_{what}", qparams.format.spread(operand, shape).astype(np.float32)
                )
                value = self._editor.before(reader, op_type, [value, spread], f"{name}_dq")
                self._scales |= {name: spread} if op_type == "Mul" and name in self._stored else {}
        return value

    def _stored_codes(self, reader: ir.Node, name: str, dtype: np.dtype[np.generic]) -> ir.Value:
        """A constant's integers, cast at load time to `dtype`."""
        if name not in self._stored:
            self._stored[name] = self._editor.constant(f"{name}_q", self._integers(name))
        stored, wanted = self._stored[name], ir.DataType.from_numpy(dtype)
        return (
            stored
            if stored.dtype == wanted
            else self._editor.before(reader, "Cast", [stored], f"{name}_cast", to=wanted)
        )

    def _parameters_of(self, qparams: QParams, name: str) -> list[ir.Value]:
        if qparams not in self._parameters:
            self._parameters[qparams] = [self._editor.constant(f"{name}_scale", qparams.scale)]
            if qparams.format.bits <= WIDEST_QUANTIZER:  # a bias has none
                self._parameters[qparams].append(self._editor.constant(f"{name}_zero_point", qparams.zero_point))
        return self._parameters[qparams]


def _has_no_quantizer(spec: Spec) -> bool:
    """Whether the quantizer is already in the graph, or is as fine as float and so left out."""
    return spec.origin is Origin.FIXED or (spec.role is Role.ACTIVATION and spec.format.bits > WIDEST_QUANTIZER)


def _look_up(editor: Editor, node: ir.Node, codes: ir.Value, qparams: QParams) -> None:
    """Gather integers and then dequantize, so that the table stays small in memory too."""
    name, indices = name_of(node), node.inputs[1]

    def rows(what: str, table: ir.Value) -> ir.Value:
        return editor.before(node, "Gather", [table, indices], f"{name}_{what}")

    def column(what: str, numbers: Array) -> ir.Value:
        return rows(what, editor.constant(f"{name}_{what}s", numbers.astype(np.float32)[:, None]))

    steps = editor.before(node, "Cast", [rows("row", codes)], f"{name}_cast", to=ir.DataType.FLOAT)
    if qparams.zero_point.any():
        steps = editor.before(node, "Sub", [steps, column("zero_point", qparams.zero_point)], f"{name}_centred")
    become(node, "Mul", steps, column("scale", qparams.scale))

"""Block reconstruction's training loop: fit each block's rounding, scales and biases to the float graph's outputs."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._differentiable.block import SoftBlock
from bittrue._differentiable.ops import is_supported
from bittrue._differentiable.training import Examples, find_device, train
from bittrue._differentiable.variations import vary_pictures
from bittrue._execution.pieces import PieceRunner, Stored, cut_piece, store_feeds
from bittrue._execution.session import RuntimeRefusalError
from bittrue._fitting.biases import with_correction
from bittrue._fitting.context import Context
from bittrue._fitting.plan_edits import with_qparams
from bittrue._fitting.weights import layer_specs
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.patterns.blocks import Block, cut_blocks
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.metrics import Energy
from bittrue._plan.plan import State

# Tried on the four-bit benchmark: ResNet-8, ResNet-18 and the MobileNets.
_MOST_SAMPLES = 1024
_ENOUGH_PICTURES = 640  # augmented crops fill up to this number, since a hundred pictures are easily overfitted
_VALIDATION_STRIDE = 8  # one sample in this many validates a block, and is not trained on
_BATCH_VALUES, _SMALLEST_BATCH, _LARGEST_BATCH = 1 << 19, 4, 32  # the default batch has about this many input values


def reconstruct_blocks(state: State, context: Context) -> State:
    run = _Reconstruction(state, context)
    for _ in context.progress.track(run.steps(), "Reconstructing blocks", run.total_steps):
        pass
    return run.state


class _Reconstruction:
    """Inputs come from the quantized graph so far, and targets from the float graph. Both are stored on disk."""

    def __init__(self, state: State, context: Context) -> None:
        self.state, self._context, self._settings = state, context, context.recipe.steps.reconstruction
        self._device = find_device(self._settings.device or "cpu")
        self._deadline = time.perf_counter() + (self._settings.time_budget or np.inf)
        self._blocks = cut_blocks(state.model.graph, self._settings.block_layers, is_supported)
        layers = {
            layer.node: layer
            for layer in state.quantized_layers()
            if not state.plan.specs[name_of(layer.weight)].format.block
        }
        self._layers = [
            [layers[node] for node in block.nodes if node in layers and is_supported(node)] for block in self._blocks
        ]
        self.total_steps = self._settings.steps * sum(map(bool, self._layers))
        self._exact = store_feeds(state.model, context.samples.select(context.samples.rows[:_MOST_SAMPLES]))
        first, *others = self._exact.values()
        self._validation = range(0, len(first), _VALIDATION_STRIDE)
        if not others and (sources := [row for row in range(len(first)) if row not in self._validation]):
            for picture in vary_pictures(first, sources, _ENOUGH_PICTURES - len(first), context.seed):
                first.append(picture)
        self._quantized, self._rows = dict(self._exact), range(len(first))
        size = sum(spool[0].size for spool in self._exact.values())
        fitting = int(np.clip(_BATCH_VALUES // max(size, 1), _SMALLEST_BATCH, _LARGEST_BATCH))
        self._batch = self._settings.batch or fitting

    def steps(self) -> Iterator[None]:
        for at, (block, layers) in enumerate(zip(self._blocks, self._layers, strict=True)):
            left = sum(map(len, self._layers[at:]))
            if not left or time.perf_counter() > self._deadline:
                return
            try:
                wanted = PieceRunner(self._piece(block), "float").store(self._exact, self._rows)
            except RuntimeRefusalError:  # an operator that the runtime lacks, or values that are no tensors
                return
            if layers:
                share = (self._deadline - time.perf_counter()) * len(layers) / left
                yield from self._improve(block, layers, wanted, share)
            self._quantized |= self._run_quantized(self.state, block, self._rows)
            self._exact |= wanted
            needed = {name_of(value) for later in self._blocks[at + 1 :] for value in later.inputs}
            self._exact, self._quantized = (
                {name: kept[name] for name in needed & kept.keys()} for kept in (self._exact, self._quantized)
            )

    def _improve(self, block: Block, layers: Sequence[Layer], wanted: Stored, seconds: float) -> Iterator[None]:
        """Train a block, and keep it if it validates better with hard rounding on the target's runtime."""
        validation = self._validation
        training = [row for row in self._rows if row not in validation] or validation
        quantized, exact = (
            {name_of(value): kept[name_of(value)] for value in block.inputs} for kept in (self._quantized, self._exact)
        )
        soft = SoftBlock(block, layers, self.state.plan, self._settings.drop, self._device)
        examples = Examples(quantized, exact, wanted, training)
        yield from train(soft, examples, self._settings.steps, self._batch, seconds, self._context.seed)
        if not all(parameter.isfinite().all() for parameter in soft.parameters()):
            return
        candidate = _hardened(self.state, soft)
        before, after = (
            _error(self._run_quantized(one, block, validation), wanted, validation) for one in (self.state, candidate)
        )
        if after < before:
            self.state = candidate

    def _piece(self, block: Block) -> ir.Model:
        return cut_piece(self.state.model, block.nodes, block.outputs, self._exact)

    def _run_quantized(self, state: State, block: Block, rows: Sequence[int]) -> Stored:
        piece = self._piece(block)
        corrections = {
            name: shift for name, shift in state.plan.corrections.items() if name in piece.graph.initializers
        }
        lowered = self._context.backend.lower(State(piece, replace(state.plan, corrections=corrections)))
        return PieceRunner(lowered, self._context.backend.optimization).store(self._quantized, rows)


def _hardened(state: State, soft: SoftBlock) -> State:
    for name, step in soft.steps.items():
        if step.stretch.requires_grad:
            state = with_qparams(state, name, step.hardened())
    plan = state.plan
    for trained in soft.layers:
        layer, (qparams, codes, bias) = trained.layer, trained.hardened()
        plan = plan.with_specs(layer_specs(layer, plan, qparams, codes))
        plan = plan if layer.bias is None else with_correction(plan, layer, bias - constant(layer.bias))
    return replace(state, plan=plan)


def _error(found: Stored, wanted: Stored, rows: Sequence[int]) -> float:
    total = 0.0
    for name in (name for name in found if wanted[name][0].dtype.kind == "f"):
        energy = sum((Energy.between(wanted[name][row], found[name][at]) for at, row in enumerate(rows)), Energy())
        total += energy.noise / (energy.signal or 1)
    return total

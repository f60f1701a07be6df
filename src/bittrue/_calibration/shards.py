"""Calibration in shards on an executor. Statistics merge exactly, so the plan is that of one process."""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from bittrue._calibration.collector import collect_statistics
from bittrue._data.packing import PackedSamples
from bittrue._data.samples import Samples
from bittrue._graph.layers import Layer, all_layers
from bittrue._graph.serial import flesh_out, skeleton
from bittrue._numerics.statistics import Statistics
from bittrue._support.arrays import Tensors
from bittrue._support.progress import Progress
from bittrue._support.workers import remote_map

_SHARD_BATCHES = 32


@dataclass(frozen=True)
class _Shard:
    graph: bytes
    weights: Tensors
    tensors: list[str]
    layers: set[str]
    samples: PackedSamples
    moments: bool


def collect_in_shards(
    executor: Executor,
    model: ir.Model,
    tensors: Collection[str],
    layers: Sequence[Layer],
    samples: Samples,
    progress: Progress,
    *,
    moments: bool,
) -> Statistics:
    graph, lifted = skeleton(model)
    shared = (
        graph.SerializeToString(),
        {name: tensor.numpy() for name, tensor in lifted.items()},
        list(tensors),
        {layer.name for layer in layers},
    )
    parts, total = list(samples.shards(_SHARD_BATCHES)), Statistics()
    shards = (_Shard(*shared, PackedSamples.of(part), moments) for part in parts)
    for found in progress.track(remote_map(executor, _collect, shards), "Calibrating", len(parts)):
        total = total.merge(found)
    return total


def _collect(shard: _Shard) -> Statistics:
    model = flesh_out(
        onnx.load_model_from_string(shard.graph), {name: ir.tensor(array) for name, array in shard.weights.items()}
    )
    layers = [layer for layer in all_layers(model) if layer.name in shard.layers]
    return collect_statistics(model, shard.tensors, layers, shard.samples.unpack(), Progress(), moments=shard.moments)

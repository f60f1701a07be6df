"""Calibration in shards on an executor. Statistics merge exactly, so the plan is that of one process."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from bittrue._data.samples.packing import PackedSamples
from bittrue._data.samples.samples import Samples
from bittrue._fitting.calibration.collector import FRAMES_AT_ONCE, Request, collect_into
from bittrue._fitting.calibration.subsamples import SubsampleStore
from bittrue._graph.core.annotations import dump_annotations, restore_annotations
from bittrue._graph.core.serial import flesh_out, skeleton
from bittrue._numerics.statistics import Statistics, Subsample
from bittrue._support.arrays import Tensors
from bittrue._support.process.progress import Progress
from bittrue._support.process.workers import remote_map

_SHARD_BATCHES = 2 * FRAMES_AT_ONCE


@dataclass(frozen=True)
class _Shard:
    graph: bytes
    annotations: dict[str, Any]
    weights: Tensors
    request: Request
    samples: PackedSamples


def collect_in_shards(
    executor: Executor, model: ir.Model, request: Request, samples: Samples, progress: Progress
) -> Statistics:
    graph, lifted = skeleton(model)
    weights = {name: tensor.numpy() for name, tensor in lifted.items()}
    shared = graph.SerializeToString(), dump_annotations(model), weights, request
    parts, total, store = list(samples.shards(_SHARD_BATCHES)), Statistics(), SubsampleStore()
    shards = (_Shard(*shared, PackedSamples.of(part)) for part in parts)
    for found, subsamples in progress.track(remote_map(executor, _collect, shards), "Calibrating", len(parts)):
        total = total.merge(found)
        for name, values in subsamples:
            store.add(name, values)
    return store.attach(total)


def _collect(shard: _Shard) -> tuple[Statistics, list[tuple[str, list[Subsample]]]]:
    weights = {name: ir.tensor(array) for name, array in shard.weights.items()}
    model = flesh_out(onnx.load_model_from_string(shard.graph), weights)
    restore_annotations(model, shard.annotations)
    kept: list[tuple[str, list[Subsample]]] = []
    samples = shard.samples.unpack()
    return collect_into(lambda *entry: kept.append(entry), model, shard.request, samples, Progress(), ""), kept

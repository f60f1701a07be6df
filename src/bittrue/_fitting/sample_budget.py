"""Use fewer samples where each one is large, such as a picture of 640 pixels or 30 seconds of sound."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.splits import Splits
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._graph.core.access import name_of
from bittrue._graph.core.serial import is_huge
from bittrue._graph.patterns.layers import all_layers

# Work is counted in values that the layers write. Calibration handles one in the time of about 200 multiplications.
_MULTIPLICATIONS_PER_VALUE = 200
# That of one pass over the calibration samples. MobileNetV2 keeps 125 pictures, and YOLOX-nano, Whisper-tiny and a
# Piper voice get fewer.
_WORK_OF_A_PASS = 1e9
_ENOUGH_ROWS = 4096  # for a typical layer, which is as many as the step `rounding` draws
_FEWEST_SAMPLES, _FEWEST_GUARDED, _FEWEST_SCANNED = 8, 4, 2
_GUARD_SHARE, _SCAN_SHARE = 3, 8  # they run many times, and so take a part of a pass each
_COUNTED_BATCHES = 3


def limit_large_samples(model: ir.Model, splits: Splits) -> Splits:
    """The samples that calibration no longer takes are held out for the verdict."""
    calibration, layers = splits.calibration, [*all_layers(model)]
    if calibration is None or calibration.is_stream or not layers or is_huge(model):
        return splits
    taps, counted = Taps(model, [name_of(layer.output) for layer in layers]), calibration.few(_COUNTED_BATCHES)
    values = np.zeros(len(layers))
    for batch in counted.batches():
        tapped = run_batch(taps.run, batch)
        values += [sum(array.size for array in tapped[name_of(layer.output)]) / len(counted) for layer in layers]
    sizes = np.array([layer.weights.size for layer in layers])
    rows = values / [max(layer.output_channels, 1) for layer in layers]
    affordable = int(_WORK_OF_A_PASS / max(values.sum() + rows @ sizes / _MULTIPLICATIONS_PER_VALUE, 1))
    if affordable >= len(calibration) and affordable >= _GUARD_SHARE * len(splits.guard or ()):
        return splits
    order = np.argsort(rows)
    typical_rows = rows[order[np.searchsorted(np.cumsum(sizes[order]), sizes.sum() / 2)]]  # of the median weight
    kept = calibration.few(max(affordable, int(_ENOUGH_ROWS / max(typical_rows, 1)), _FEWEST_SAMPLES))
    loud = [row for row in (splits.loud.rows if splits.loud else ()) if row not in set(kept.rows)]
    return replace(
        splits,
        calibration=calibration.select([*kept.rows, *loud]),
        guard=splits.guard and splits.guard.few(max(affordable // _GUARD_SHARE, _FEWEST_GUARDED)),
        affordable=affordable,
    )


def scanned_samples(affordable: int | None, usual: int) -> int:
    """How many samples a sensitivity analysis takes."""
    return usual if affordable is None else min(max(affordable // _SCAN_SHARE, _FEWEST_SCANNED), usual)


def can_scan(affordable: int | None) -> bool:
    """If not, a sensitivity analysis waits until the verdict shows that it is needed."""
    return affordable is None or affordable >= _SCAN_SHARE * _FEWEST_SCANNED

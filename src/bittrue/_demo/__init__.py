"""A small real classifier and its samples. README.md in this folder has the credit."""

from importlib import resources

from bittrue._api import quantize
from bittrue._pipeline.result import Result


def quantize_demo(*, progress: bool) -> Result:
    with resources.as_file(resources.files(__name__) / "digits.onnx") as model:
        folder = model.parent
        return quantize(model, folder / "calibration.npz", eval=folder / "test.npz", divisor=16, progress=progress)

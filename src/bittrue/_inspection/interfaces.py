"""Run a converted model through the float model's input and output names and layouts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue._backends.deployment import Deployment
from bittrue._data.samples.inputs import ModelInput, model_inputs
from bittrue._execution.session import FunctionRunner, Runner
from bittrue._graph.core.access import name_of
from bittrue._graph.core.variables import CONTINUES, is_variable_output
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError


class Adapter:
    """Converters rename inputs and outputs, and move channels. Where names differ, they are paired in order."""

    def __init__(self, source: SourceModel, quantized: SourceModel, outputs: Mapping[str, Any]) -> None:
        ours, theirs = source.model.graph, quantized.model.graph
        if (len(ours.inputs), len(ours.outputs)) != (len(theirs.inputs), len(theirs.outputs)):
            raise InputError(
                f"{quantized.name} has other inputs or outputs than {source.name}. Give two forms of one model."
            )
        inputs = {one.name: one for one in model_inputs(quantized.model)}
        self._inputs: dict[str, ModelInput] = {
            name: inputs[other] for name, other in _paired([*map(name_of, ours.inputs)], list(inputs)).items()
        }
        self._outputs = _paired([*map(name_of, ours.outputs)], [*map(name_of, theirs.outputs)])
        self._shapes = {name: np.shape(array) for name, array in outputs.items() if isinstance(array, np.ndarray)}

    def feeds(self, feeds: Mapping[str, Array]) -> Tensors:
        return {one.name: one.convert(one.require(feeds[name], name), name) for name, one in self._inputs.items()}

    def adapted(self, deployed: Deployment) -> Deployment:
        timed = deployed.timed
        return replace(
            deployed,
            runner=self._wrapped(deployed.runner),
            unfused=deployed.unfused and self._wrapped(deployed.unfused),
            timed=timed and (lambda feeds: timed(self.feeds(feeds))),
        )

    def _wrapped(self, runner: Runner) -> Runner:
        def run(feeds: Mapping[str, Array]) -> dict[str, Any]:
            found = runner.run(self.feeds(feeds) | {key: feeds[key] for key in feeds.keys() & {CONTINUES}})
            shown = {name: other for name, other in self._outputs.items() if not is_variable_output(name)}
            return {name: self._in_layout(found[other], self._shapes.get(name)) for name, other in shown.items()}

        return FunctionRunner(run)

    @staticmethod
    def _in_layout(array: Any, shape: tuple[int, ...] | None) -> Any:
        if shape is None or array.shape == shape or array.ndim < 3:
            return array
        return next(
            (form for form in (np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1)) if form.shape == shape), array
        )


def _paired(ours: list[str], theirs: list[str]) -> dict[str, str]:
    others = (name for name in theirs if name not in ours)
    return {name: name if name in theirs else next(others) for name in ours}

"""Tell class folders from other subfolders, such as days or speakers, by the float model's answers."""

import math

import numpy as np

from bittrue._data.samples.samples import Batch, Samples
from bittrue._data.sources.remarks import Remarks
from bittrue._execution.running import open_user_model, run_batch
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Array, Tensors
from bittrue._support.process.progress import Progress

_MOST_SAMPLES = 128  # that are run to tell
# Of Cohen's kappa, which is 0 at chance and 1 if all answers are right. The lower must also be significant.
_CLEAR_KAPPA, _WEAK_KAPPA, _SIGMAS = 0.5, 0.2, 3
_FEWEST_MISPLACED = 4  # samples of a folder that get one other answer, to show that it has another number


def confirm_folder_labels(samples: Samples, source: SourceModel) -> None:
    """Take away labels that were guessed from folders, unless the float model's answers agree with them."""
    if samples.labels is None or not samples.guessed_labels:
        return
    some = samples.select(samples.rows[:: math.ceil(len(samples) / _MOST_SAMPLES)])
    if not (some := some.without(some.non_finite_rows())):
        return
    runner = open_user_model(source.loadable, source.name, "float")

    def answer(batch: Batch) -> Tensors:
        found = {name: _classes(output, batch) for name, output in run_batch(runner.run, batch).items()}
        return {name: classes for name, classes in found.items() if classes is not None}

    labels, shares = samples.labels[list(some.rows)], []
    runs = list(some.map(answer, Progress(), "")) if answer(next(some.batches())) else [{}]
    for name in set(runs[0]).intersection(*runs):
        answers = np.concatenate([run[name] for run in runs])
        if answers.dtype.kind == "f":  # one score, which is a probability or a logit
            answers = (answers > (0.5 if answers.min() >= 0 and answers.max() <= 1 else 0)).astype(int)
        if _beats_chance(answers, labels) and not _is_misnumbered(answers, labels):
            return
        shares.append(np.mean(answers == labels))
    samples.labels = None
    if shares:
        note = (
            f"The folders were not taken for classes: by their order, the float model would get {max(shares):.0%} of "
            "the samples right. If they are classes, check the preprocessing, and number them with --classes."
        )
        samples.remarks = samples.remarks.merge(Remarks(notes=(note,)))


def _classes(output: Array, batch: Batch) -> Array | None:
    """The predicted class of each sample, from a class number, a binary score or a score for each class."""
    if not isinstance(output, np.ndarray) or output.dtype.kind not in "iufb" or not output.size:
        return None
    output, count = batch.trim(output), len(batch.rows)
    if output.size % count or output.size // count not in (1, *output.shape):
        return None
    scores = output.reshape(count, -1)
    return np.asarray(scores.argmax(axis=1)) if scores.shape[1] > 1 else scores[:, 0]


def _beats_chance(answers: Array, labels: Array) -> bool:
    count = len(labels)
    chance = np.sum(answers[:, None] == labels) / count  # right answers, with the labels shuffled
    gain, spread = np.sum(answers == labels) - chance, math.sqrt(chance * (1 - chance / count))
    return bool(gain > 0 and gain >= (_WEAK_KAPPA if gain > _SIGMAS * spread else _CLEAR_KAPPA) * (count - chance))


def _is_misnumbered(answers: Array, labels: Array) -> bool:
    """Whether the model knows a folder under another number, as when two are swapped or a class has no folder.

    A model that merely confuses two classes gives that answer in its own folder too.
    """
    folders, confirmed = np.unique(labels), labels[answers == labels]
    if len(folders) <= folders[-1]:  # with gaps, they go by their own numbers and not by their order
        return False
    for folder in np.setdiff1d(folders, confirmed):
        others, counts = np.unique(answers[labels == folder], return_counts=True)
        if counts.max() >= max(_FEWEST_MISPLACED, 0.75 * counts.sum()) and others[counts.argmax()] not in confirmed:
            return True
    return False

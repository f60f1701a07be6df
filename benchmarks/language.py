"""GPT-2's perplexity with only its weights quantized."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import scoring
from benchmarks.pages import Row
from benchmarks.peers import BLOCK_PEERS
from benchmarks.preparation import prepare
from benchmarks.processes import bittrue_command, measure, peer_command
from benchmarks.subjects import Subject

_OURS = {
    "Bittrue int8": (),
    "Bittrue int4": ("--weights", "int4"),
    "Bittrue int4, fast": ("--weights", "int4", "--effort", "fast"),
}


def _losses(subject: Subject, path: Path) -> np.ndarray:
    """The mean negative log-likelihood of the next token, for each window."""
    session = scoring.open_session(path)

    def loss(feed: dict[str, np.ndarray]) -> float:
        scores = session.run(None, feed)[0][0, :-1]
        scores -= scores.max(axis=1, keepdims=True)
        return np.mean(np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(scores)), feed["input_ids"][0, 1:]])

    with ThreadPoolExecutor(2) as pool:
        return np.array(list(pool.map(loss, subject.feeds(subject.evaluation))))


def perplexities(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    subject, path = prepare(name), folder / "model.onnx"
    wanted = _losses(subject, subject.model)
    yield {
        "Tool": "float",
        "Perplexity": f"{np.exp(wanted.mean()):.2f}",
        "MB": f"{subject.model.stat().st_size / 1e6:.0f}",
    }
    commands = {tool: bittrue_command(subject, path, "--activations", "float", *more) for tool, more in _OURS.items()}
    for tool, command in (commands | {tool: peer_command(tool, name, path) for tool in BLOCK_PEERS}).items():
        if not (cost := measure(command)).succeeded:
            yield {"Tool": tool, "Perplexity": "no working file"}
            continue
        changes = (losses := _losses(subject, path)) - wanted
        margin = 1.96 * changes.std(ddof=1) / np.sqrt(len(changes))
        yield {
            "Tool": tool,
            "Perplexity": f"{np.exp(losses.mean()):.2f} ({np.expm1(changes.mean()):+.1%} ± {margin:.1%})",
            "MB": f"{path.stat().st_size / 1e6:.0f}",
            "Tool s": f"{cost.seconds:.0f}",
        }

"""All that is known of a task is in its own file: other modules ask the task, and do not test which one it is."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bittrue
from bittrue._support.task_names import TASK_NAMES
from bittrue._tasks.common.top1 import top1_agreement
from bittrue._tasks.registry import TASKS, task_of_config

SOURCE = Path(bittrue.__file__).parent


def task_tests(code):
    """The lines that use a task's class other than to make one, or compare something called a task with a name."""
    tree = ast.parse(code)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules = {kind.__module__ for kind in TASKS.values()}
    classes = {alias.asname or alias.name for node in imports if node.module in modules for alias in node.names}
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in classes and node not in called:
            yield node.lineno
        elif isinstance(node, ast.Compare | ast.Match | ast.Subscript):
            parts = list(ast.walk(node))
            words = {getattr(part, "id", getattr(part, "attr", "")).lower() for part in parts}
            has_name = any(isinstance(part, ast.Constant) and part.value in TASK_NAMES for part in parts)
            if has_name and any("task" in word for word in words):
                yield node.lineno


@pytest.mark.parametrize(
    "code",
    [
        "quality.task == 'detection'",
        "task.name in ('audio', 'image')",
        "TASKS['language']",
        "match task.name:\n    case 'keypoints': pass",
        "from bittrue._tasks.audio import Audio\nisinstance(one, Audio)",
        "from bittrue._tasks.detection.task import Detection as D\n{D: draw}",
    ],
)
def test_the_check_finds_a_test_of_a_task(code):
    assert list(task_tests(code))


def test_no_other_module_tests_which_task_it_has():
    files = [file for file in SOURCE.rglob("*.py") if "_tasks" not in file.relative_to(SOURCE).parts]
    texts = {file: text for file in files if "task" in (text := file.read_text(encoding="utf-8")).lower()}
    assert texts
    assert [f"{file.name}:{line}" for file, text in texts.items() for line in task_tests(text)] == []


def test_every_task_module_is_registered():
    stems = {path.stem for path in (SOURCE / "_tasks").iterdir() if not path.name.startswith(("_", "."))}
    assert stems - {"common", "registry", "task"} == set(TASK_NAMES)


def test_the_names_are_listed_without_importing_numpy():
    code = "import sys; from bittrue._support.task_names import TASK_NAMES; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"architectures": ["Wav2Vec2ForCTC"]}, "transcription"),
        ({"architectures": ["ViTForImageClassification"]}, "classification"),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}, None),
        ({"architectures": ["BertForSequenceClassification"], "problem_type": "regression"}, None),
        ({}, None),
    ],
)
def test_a_hub_configuration_can_imply_a_task(config, task):
    assert task_of_config(config) == task


def test_top1_agreement_is_only_for_class_scores():
    wanted, actual = np.float32([[[0, 2, 1], [3, 0, 0]], [[1, 5, 0], [0, 0, 1]]]).reshape(2, 2, 3, 1, 1)
    assert top1_agreement(wanted, actual).tolist() == [True, False]
    for other in (np.zeros((1, 3, 4, 4), np.float32), np.zeros((4, 1), np.float32), np.zeros((4, 3), int)):
        assert top1_agreement(other, other) is None
    assert top1_agreement(wanted, actual[:1]) is None

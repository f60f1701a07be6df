"""The manual's examples run as written, on tiny models, and its links and tables are current."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import surface
from doc_files import make_files_named_in
from support import needs_runtime

import bittrue

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
SET_UP = ("make", "pip")


def title(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    """Code in the pages for contributors is not a user's, and does not stand alone."""
    found = re.findall("```(sh|python|toml|c)\n(.*?)```", page.read_text(), re.DOTALL)
    return [] if page.parent.name == "contributing" else found


def links(page):
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text())
    return [((page.parent / (target or page.name)).resolve(), anchor) for target, anchor in found]


def run_program(*words):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    subprocess.run(words, check=True)


def run_shell(text, cli):
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if not words or words[0] in SET_UP:
            continue
        if words[0] == "bittrue":
            done = cli(*words[1:])
            assert done.status == 0, (line, done.err)
        else:
            run_program(*words)
        assert "-o" not in words or Path(words[words.index("-o") + 1]).exists(), line


FOUR_BIT_PAGES = dict.fromkeys(("docs/guides/pytorch.md", "docs/reference/recipes.md"), needs_runtime(23))


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=FOUR_BIT_PAGES.get(title(page), ())) for page in PAGES if examples(page)],
    ids=title,
)
def test_examples_run_in_order(page, cli, project):
    make_files_named_in("".join(text for _, text in examples(page)), project)
    variables = {}
    for language, text in examples(page):
        if language == "sh":
            run_shell(text, cli)
        elif language == "python":
            exec(text, variables)
        elif language == "c":
            Path("example.c").write_text(text)
            run_program("cc", "-Wall", "-Werror", "-c", "example.c")
        else:
            Path("recipe.toml").write_text(text)
            assert (
                bittrue.quantize("model.onnx", "data.npz", recipe="recipe.toml").summary.size.integer_weight_share > 0
            )


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        headings = re.findall("^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, target


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links(page) if target != page.resolve()}
    assert [title(page) for page in PAGES if page != README and page.resolve() not in linked] == []


def test_every_flag_is_in_the_reference():
    text = "".join(page.read_text() for page in (ROOT / "docs/reference").rglob("*.md"))
    flags = {flag for command, found in surface.flags().items() for flag in found if command and flag[:2] == "--"}
    assert flags - set(re.findall(r"--[a-z-]+", text)) == set()


def test_the_operator_table_is_current():
    script = runpy.run_path(str(ROOT / "scripts/operator_table.py"))
    assert script["PAGE"].read_text() == script["page_text"](), "Run python scripts/operator_table.py"

"""The benchmark's own code. Its measurements are not run here."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

from benchmarks import machine
from benchmarks.__main__ import SECTIONS
from benchmarks.headline import gguf_headline, headline_rows, headline_table
from benchmarks.pages import page_of, read_table, with_table

ROOT = Path(__file__).parents[2]


def import_order(folder):
    """Imports inside functions count too."""
    graph = {}
    for file in folder.glob("*.py"):
        names = graph[f"benchmarks.{file.stem}"] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
    return list(TopologicalSorter(graph).static_order())


def test_imports_form_no_cycle(tmp_path):
    order = import_order(ROOT / "benchmarks")
    assert order.index("benchmarks.subjects") < order.index("benchmarks.samples")

    (tmp_path / "a.py").write_text("from benchmarks import b")
    (tmp_path / "b.py").write_text("def late():\n    from benchmarks.a import thing")
    with pytest.raises(CycleError):
        import_order(tmp_path)


def test_each_table_has_one_page_and_replaces_only_itself():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/benchmarks").glob("*.md"))
    shown = [name for name in re.findall(r"<!-- ([\w-]+) -->", pages) if name not in ("end", "verdict-totals")]
    assert sorted(shown) == sorted(filter(page_of, SECTIONS))
    page = "a\n<!-- x -->\nold\n<!-- end -->\n<!-- y -->\nold\n<!-- end -->\n"
    assert with_table(page, "x", "new\n") == page.replace("old", "new", 1)


@pytest.mark.parametrize(
    ("flags", "word"), [("avx2 avx512f", "without"), ("avx_vnni", "with"), ("avx512_vnni", "with")]
)
def test_the_cpu_is_described_with_or_without_vnni(monkeypatch, flags, word):
    monkeypatch.setattr(machine, "_cpuinfo", {"flags": flags, "model name": "Some CPU"}.get)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    assert machine.description() == f"Some CPU, 2 cores, {word} VNNI"


def test_the_headline_shows_the_most_accurate_peer_and_the_fastest():
    page = """<!-- x -->
| Model | Tool | SQNR dB | Latency ms | Tool s |
| --- | --- | --- | --- | --- |
| A | float |  | 12 |  |
|  | Bittrue standard | 20.0 | 4 | 5.0 |
|  | Bittrue fast | 40.0 | 1 | 1.0 |
|  | quick | 9.0 | 3 | 2.0 |
|  | middling | 10.0 | 6 | 2.0 |
|  | exact | 30.0 | 24 | 7.0 |
|  | broken | no working file |  |  |
| B | float |  | 2 |  |
|  | Bittrue standard | 8.0 | 2 | 1.0 |
|  | both | 7.0 | 1 | 3.0 |

Measured here.
<!-- end -->"""
    rows, caption = read_table(page, "x")
    assert caption == "Measured here."
    assert [list(row.values()) for row in headline_rows(rows)] == [
        ["A", "**Bittrue**", "20.0", "3.00x", "5.0"],
        ["", "exact", "30.0", "0.50x", "7.0"],
        ["", "quick", "9.0", "4.00x", "2.0"],
        ["B", "**Bittrue**", "8.0", "1.00x", "1.0"],
        ["", "both", "7.0", "2.00x", "3.0"],
    ]


def test_the_readme_has_the_figures_of_the_benchmark_pages():
    readme = page_of("headline").read_text(encoding="utf-8")
    assert readme == with_table(readme, "headline", headline_table()), "Run python -m benchmarks.headline"
    assert readme == with_table(readme, "gguf-headline", gguf_headline())

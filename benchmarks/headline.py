"""The README's table, made from the tables of docs/benchmarks/ so that it cannot differ from them."""

from itertools import takewhile

from benchmarks.pages import Row, markdown, page_of, read_table, write_table
from benchmarks.tables import DEFAULT_TOOL

_SECTIONS = ("classifiers", "transformers")


def headline_table() -> str:
    rows, machines = [], {}
    for section in _SECTIONS:
        measured, machine = read_table(page_of(section).read_text(encoding="utf-8"), section)
        rows += headline_rows(measured)
        machines[machine] = None
    return "\n".join([markdown(rows), *(f"{machine}\n" for machine in machines)])


def gguf_headline() -> str:
    """The default type, which is the first."""
    (peer, ours, *_), _ = read_table(page_of("gguf").read_text(encoding="utf-8"), "gguf")
    row = {"Model": f"SmolLM2-135M, {peer['Type']}"}
    for title, own in (("**Bittrue**'s KL", ours), ("`llama-quantize`'s", peer)):
        row[title] = ", ".join(cell.split()[0] for column, cell in own.items() if column.startswith("KL"))
    return markdown([row | {"Seconds to quantize": f"{ours['Tool s']}, against {peer['Tool s']}"}])


def headline_rows(measured: list[Row]) -> list[Row]:
    """For each model, the default effort beside the most accurate peer, and beside the fastest if that is another."""
    rows = []
    for index, baseline in enumerate(measured):
        if not baseline["Model"]:
            continue
        tools = [row for row in takewhile(lambda row: not row["Model"], measured[index + 1 :]) if row["Latency ms"]]
        shown = [row for row in tools if row["Tool"] == DEFAULT_TOOL]
        if peers := [row for row in tools if not row["Tool"].startswith("Bittrue")]:
            accurate = max(peers, key=lambda row: float(row["SQNR dB"]))
            fastest = min([accurate, *peers], key=lambda row: float(row["Latency ms"]))
            shown += [accurate] if fastest is accurate else [accurate, fastest]
        rows += [
            {
                "Model": "" if place else baseline["Model"],
                "Tool": "**Bittrue**" if row["Tool"] == DEFAULT_TOOL else row["Tool"],
                "SQNR dB": row["SQNR dB"],
                "Speed over float": f"{float(baseline['Latency ms']) / float(row['Latency ms']):.2f}x",
                "Seconds to quantize": row["Tool s"],
            }
            for place, row in enumerate(shown)
        ]
    return rows


if __name__ == "__main__":
    write_table("headline", headline_table())
    write_table("gguf-headline", gguf_headline())

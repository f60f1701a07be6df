"""Measure, and rewrite the tables of docs/benchmarks/ and the README."""

import argparse
import compileall
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import (
    cortex_m,
    devices,
    faster,
    hub,
    hub_names,
    language,
    large,
    llama_cpp,
    machine,
    npus,
    on_openvino,
    products,
    qat,
    shipped,
    speed,
    steps,
    tables,
    training,
    tuning,
)
from benchmarks.headline import gguf_headline, headline_table
from benchmarks.pages import markdown, page_of, write_table
from benchmarks.subjects import CLASSIFIERS, OTHERS, ROOT, TRANSFORMERS
from benchmarks.verdicts import registry as verdicts

SECTIONS = {
    "classifiers": (tables.side_by_side, list(CLASSIFIERS)),
    "others": (tables.side_by_side, list(OTHERS)),
    "faster": (faster.beside_the_best_peer, faster.MODELS),
    "cost-model": (faster.estimates, faster.CHECKED),
    "transformers": (tables.side_by_side, list(TRANSFORMERS)),
    "language": (language.perplexities, ["gpt2"]),
    "gguf": (llama_cpp.beside_llama_quantize, list(llama_cpp.TYPES)),
    "gguf-memory": (llama_cpp.billion_weights, ["generated"]),
    "hub": (hub.beside_peers, list(hub.SUBJECTS)),
    "hub-names": (hub_names.beside_dynamic_quantizer, list(hub_names.MODELS)),
    "large": (large.three_gigabytes, ["generated"]),
    "openvino": (on_openvino.beside_nncf, ["resnet18", "mobilenet-v2"]),
    "microcontrollers": (devices.microcontrollers, list(devices.TINY)),
    "cortex-m": (cortex_m.beside_cmsis_nn, list(devices.TINY)),
    "cycles": (products.cycles, list(devices.TINY)),
    "from-pcm": (products.from_pcm, ["dscnn"]),
    "ram-by-rows": (products.ram_by_rows, list(products.BUDGETS)),
    "phones": (devices.phones, ["mobilenet-v2"]),
    "shipped": (shipped.beside_edge_quantizer, list(shipped.SHIPPED)),
    "htp": (npus.beside_qnn_configuration, npus.HTP_MODELS),
    "ethos-u": (npus.beside_mlperf, list(devices.TINY)),
    "four-bits": (training.four_bits, training.FOUR_BIT_MODELS),
    "four-bits-max": (partial(training.four_bits, methods=training.MAX_EFFORT), training.FOUR_BIT_MODELS),
    "training": (qat.beside_torchao, list(qat.SETTINGS)),
    "plain-loop": (qat.plain_loop, list(qat.NETWORKS)),
    "tuning": (tuning.to_a_goal, ["mobilenet-v1"]),
    "comparison": (tuning.comparison_cost, ["resnet18"]),
    "steps": (steps.gains_by_step, steps.MODELS),
    "fast": (speed.fast_effort, ["resnet18", "resnet50"]),
    "growth": (speed.growth, ["fast", "standard"]),
    "verdicts": (verdicts.beside_labels, list(verdicts.CASES)),
    "help": (speed.help_time, ["help"]),
    "ranges": (tables.memory_by_samples, ["resnet18", "mobilenet-v2"]),
}
WITH_TOOLS = ("classifiers", "others", "transformers", "hub")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--models", nargs="+", help="run only these, and print without rewriting a page")
    parser.add_argument(
        "--tools",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help=f"likewise for tools, such as 'Bittrue standard' 'NNCF*'; for the tables {', '.join(WITH_TOOLS)}",
    )
    parser.add_argument("--write", action="store_true", help="rewrite the page even so, with only the rows measured")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each tool, for its median time")
    arguments = parser.parse_args()
    known = {name for section in arguments.tables for name in SECTIONS[section][1]}
    if unknown := set(arguments.models or ()) - known:
        parser.error(f"these tables have no model {', '.join(sorted(unknown))}; they have {', '.join(sorted(known))}")
    if arguments.tools and set(arguments.tables) - set(WITH_TOOLS):
        parser.error(f"--tools needs --tables with some of {', '.join(WITH_TOOLS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    compileall.compile_dir(ROOT / "src", quiet=1)  # as pip did for the peers
    print(measured_on := f"Measured on {machine.description()}.\n", flush=True)
    for section in arguments.tables:
        measure_rows, names = SECTIONS[section]
        if arguments.tools:
            measure_rows = partial(measure_rows, patterns=arguments.tools)
        rows = []
        for name in (name for name in names if name in (arguments.models or names)):
            with tempfile.TemporaryDirectory() as folder:
                measured = list(measure_rows(name, Path(folder), arguments.repeats))
            print(markdown(measured), flush=True)
            rows += measured
        if rows and page_of(section) and (arguments.write or not (arguments.models or arguments.tools)):
            write_table(section, f"{markdown(rows)}\n{measured_on}")
            write_table("headline", headline_table())
            write_table("gguf-headline", gguf_headline())
            if section == "verdicts":
                write_table("verdict-totals", verdicts.totals(rows))


if __name__ == "__main__":
    main()

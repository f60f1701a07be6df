"""bittrue run"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import bittrue
from bittrue._cli.printing import Printer
from bittrue._options.table import PREPROCESSING
from bittrue._reports.text import options_text, printable
from bittrue._support.errors import listing
from bittrue._support.files.output import check_output


def run(
    printer: Printer,
    model: Annotated[Path, Argument(metavar="MODEL|RUN.bittrue", help="A float or quantized model, or a run file.")],
    *,
    data: list[str],
    output: Path,
    **options: Any,
) -> None:
    """Run inference on samples, and save the model's outputs."""
    from bittrue._api.run import inherited_preprocessing
    from bittrue._data.decoders.array_files import write_npz
    from bittrue._pipeline.inputs.files import InputFiles
    from bittrue._pipeline.result import RUN_SUFFIX
    from bittrue._support.arrays import shape_text

    check_output(output, (".npz",), InputFiles.of([model], [data], options))
    result = bittrue.load(model) if model.suffix.lower() == RUN_SUFFIX else None
    outputs = bittrue.run(result or model, data, progress=not printer.quiet, **options)
    write_npz(output, outputs)
    described = {name: {"shape": list(array.shape), "dtype": array.dtype.name} for name, array in outputs.items()}
    shapes = [f"{name} ({shape_text(array.shape)}, {array.dtype})" for name, array in outputs.items()]
    printer.result({"output": str(output), "arrays": described}, printable(f"Wrote {output}: {listing(shapes, 6)}"))
    if result is None or any(option.name in options for option in PREPROCESSING):
        return
    if (recorded := result.summary.preprocessing) and not inherited_preprocessing(result, data, options):
        printer.warn(f"The run was calibrated with {options_text(recorded)}. Repeat that unless these samples have it.")

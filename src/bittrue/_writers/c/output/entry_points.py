"""Further ways into a model: one hop of sound at a time, and a picture by rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from bittrue._device.program.arena import Arena
from bittrue._device.program.input_stages import Spectrogram
from bittrue._writers.c.composite.row_schedule import Rows
from bittrue._writers.c.kernel import KernelCall
from bittrue._writers.c.ops.front_end import frame_function_name
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.syntax import loop, type_name


@dataclass(frozen=True)
class EntryPoints:
    declarations: Sequence[str] = ()
    definitions: Sequence[str] = ()
    # A function that runs the steps after the first: its signature, and what it does before them.
    resuming: tuple[str, str] | None = None


def extra_entry_points(interface: Interface, steps: Sequence[KernelCall], arena: Arena) -> EntryPoints:
    first = steps[0]
    if isinstance(first.op, Rows):
        return _by_rows(interface, first.op, arena)
    return _by_hops(interface, first, first.op, arena) if isinstance(first.op, Spectrogram) else EntryPoints()


def _outputs(interface: Interface) -> str:
    return ", ".join(f"{type_name(port.tensor.dtype)} {label}[]" for label, port in interface.outputs.items())


def _by_rows(interface: Interface, op: Rows, arena: Arena) -> EntryPoints:
    name, (_, rows, columns, channels) = interface.name, op.inputs[0].shape
    signature = f"void {name}_run_rows({name}_row_reader *read, void *context, {_outputs(interface)}, void *arena)"
    declaration = f"""#define {interface.prefix}_INPUT_ROWS {rows}
        #define {interface.prefix}_INPUT_ROW_SIZE {columns * channels}
        /* As the other run, without the whole picture in memory. It calls `read` for one row after another, from 0. */
        typedef void {name}_row_reader(void *context, int32_t row, {type_name(op.inputs[0].dtype)} pixels[]);
        {signature};"""
    definition = f"""{signature} {{
        bt_row_reader *const reader = (bt_row_reader *)(void *)((char *)arena + {arena.scratch[op]});
        reader->read = read, reader->context = context;
        {name}_run(0, {", ".join(interface.outputs)}, arena);
        }}"""
    return EntryPoints([declaration], [definition])


def _by_hops(interface: Interface, step: KernelCall, op: Spectrogram, arena: Arena) -> EntryPoints:
    name, front_end, (frames, width) = interface.name, op.spectrum.front_end, op.output.shape
    hop, length, stream = front_end.hop, len(front_end.window), f"{name}_stream"
    kept = max(length - hop, 0)
    reset = f"void {stream}_reset({stream} *stream)"
    push = f"void {stream}_push({stream} *stream, const int16_t hop[], void *arena)"
    run = f"void {stream}_run(const {stream} *stream, {_outputs(interface)}, void *arena)"
    declaration = f"""/* For sound that keeps coming: reset once, push each hop of samples, and run whenever you want an
        answer for the last frames. A push transforms one frame. The arena is only scratch memory for these calls. */
        #define {interface.prefix}_HOP {hop}
        typedef struct {{
        int16_t frame[{length}];
        uint16_t levels[{frames}][{width}];
        int32_t oldest;
        }} {stream};
        {reset};
        {push};
        {run};"""
    clearing = loop("i", frames, loop("j", width, "stream->levels[i][j] = 0;"))
    definitions = [
        f"{reset} {{\n{loop('i', length, 'stream->frame[i] = 0;')}\n{clearing}\nstream->oldest = 0;\n}}",
        f"""{push} {{
        {loop("i", kept, f"stream->frame[i] = stream->frame[i + {hop}];") if kept else ""}
        {loop("i", length - kept, f"stream->frame[{kept} + i] = hop[{hop - length + kept} + i];")}
        {frame_function_name(step.kernel)}(stream->frame, stream->levels[stream->oldest], (int8_t *)arena);
        stream->oldest = stream->oldest + 1 < {frames} ? stream->oldest + 1 : 0;
        }}""",
    ]
    copying = loop("j", width, "*levels++ = stream->levels[row][j];")
    start = f"uint16_t *levels = (uint16_t *)(void *)(memory + {arena.offsets[op.output]});\n"
    start += loop("i", frames, f"const int32_t row = (stream->oldest + i) % {frames};\n{copying}")
    return EntryPoints([declaration], definitions, (run, start))

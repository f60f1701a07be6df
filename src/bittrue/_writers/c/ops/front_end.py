"""A front end in C, with the arithmetic of `_numerics/front_ends/fixed_point.py`."""

import numpy as np

from bittrue._device.program.input_stages import Features, Spectrogram
from bittrue._device.program.operation import Op
from bittrue._numerics.front_ends.fixed_point import DIRECTIONS, EXP2_TABLE, LOG2_TABLE, SUM_TABLE, GainControl
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import loop, plus, round_up


def _spectrogram(kernel: Kernel, op: Spectrogram) -> str:
    front_end = op.spectrum.front_end
    length, samples, frame = len(front_end.window), front_end.samples, _frame_function(kernel, op)
    first = f"const int32_t first = {plus(f'frame * {front_end.hop}', front_end.start)};\nconst int16_t *pcm;"
    own = _spectrum_bytes(op)
    scratch = kernel.scratch(own + 2 * length * any(front_end.padding))
    if any(front_end.padding):
        mirrored = f"x[at < 0 ? -at : at < {samples} ? at : {2 * samples - 2} - at]"
        value = mirrored if front_end.reflects else f"at >= 0 && at < {samples} ? x[at] : 0"
        first += f"""
            if (first < 0 || first > {samples - length}) {{
            int16_t *padded = (int16_t *)(void *)({scratch} + {own});
            for (int32_t i = 0, at = first; i < {length}; ++i, ++at) padded[i] = {value};
            pcm = padded;
            }} else {{
            pcm = x + first;
            }}"""
    else:
        first += "\npcm = x + first;"
    width, end = op.output.shape[1], front_end.start + (front_end.frames - 1) * front_end.hop + length
    frames = loop("frame", front_end.frames, f"{first}\n{frame}(pcm, y + frame * {width}, {scratch});")
    if end >= samples:
        return frames
    # The samples after the last frame count for its peak.
    last, table = f"y[{op.output.size - 1}]", f"{kernel.name}_logarithms"
    tail = loop("i", samples - end, f"peak = BT_MAX(peak, x[{end} + i]);")
    return f"{frames}\nint32_t peak = 1;\n{tail}\n{last} = BT_MAX({last}, bt_level((uint64_t)peak, {table}));"


def _spectrum_bytes(op: Spectrogram) -> int:
    """The FFT's values, and the magnitudes."""
    fft = op.spectrum.front_end.fft
    return 4 * fft + round_up(4 * (fft // 2 + 1), 8)


def frame_function_name(kernel: Kernel) -> str:
    return f"{kernel.name}_frame"


def _frame_function(kernel: Kernel, op: Spectrogram) -> str:
    """The function from one frame to its levels, which a stream calls too."""
    spectrum, front_end = op.spectrum, op.spectrum.front_end
    tables = {"window": spectrum.window, "places": spectrum.places, "circle": spectrum.circle, "spans": spectrum.spans}
    tables |= {"weights": spectrum.weights, "logarithms": LOG2_TABLE, "directions": DIRECTIONS.astype(np.uint32)}
    window, places, circle, spans, weights, logarithms, directions = (kernel.constant(*one) for one in tables.items())
    size, length, stages, span = front_end.fft, len(front_end.window), "", 1
    for radix in spectrum.radices:
        call = (
            f"bt_radix_four(values, {size}, {span}" if radix == 4 else f"bt_any_radix(values, {size}, {span}, {radix}"
        )
        stages += f"{call}, {circle});\n"
        span *= radix
    odd = f"2 * i + 1 < {length} ? pcm[2 * i + 1] : 0" if length % 2 else "pcm[2 * i + 1]"
    windowing = f"""const int32_t even = pcm[2 * i], odd = {odd};
        bt_complex *to = values + {places}[i];
        peak = BT_MAX(peak, even), peak = BT_MAX(peak, odd);
        to->re = even * {window}[2 * i] >> {spectrum.headroom};
        to->im = odd * {window}[2 * i + 1] >> {spectrum.headroom};"""
    unused = np.setdiff1d(np.arange(size // 2), spectrum.places).astype(np.uint16)
    zeros = (
        f"bt_complex *to = values + {kernel.constant('unused', unused)}[i];\nto->re = to->im = 0;"
        if unused.size
        else ""
    )
    low, high = int(spectrum.spans[:, 0].min()), int(spectrum.spans.sum(axis=1).max())
    term = "(uint64_t)(uint32_t)*bin++ * *weight++"
    squared = f"const uint32_t root = (uint32_t)({term} >> 16);\nsum += (uint64_t)root * root;"
    summing = f"sum += {term};" if front_end.power == 1 else squared
    band = f"""const int32_t *bin = magnitudes + {spans}[2 * band];
        uint64_t sum = 0;
        for (const int32_t *end = bin + {spans}[2 * band + 1]; bin != end;) {{
        {summing}
        }}
        y[band] = bt_level(sum, {logarithms});"""
    kernel.include("spectrum.h")
    kernel.functions.append(
        f"""BT_STEP void {frame_function_name(kernel)}(const int16_t *pcm, uint16_t *y, int8_t *scratch) {{
        bt_complex *const values = (bt_complex *)(void *)scratch;
        int32_t *const magnitudes = (int32_t *)(void *)(scratch + {4 * size}), peak = 1;
        const uint16_t *weight = {weights};
        {zeros and loop("i", unused.size, zeros)}
        {loop("i", len(spectrum.places), windowing)}
        {stages}
        for (int32_t bin = {low}; bin < {high}; ++bin) {{
        magnitudes[bin] = bt_magnitude(values, {size}, bin, {circle}, {directions});
        }}
        {loop("band", len(spectrum.spans), band)}
        y[{len(spectrum.spans)}] = bt_level((uint64_t)peak, {logarithms});
        }}"""
    )
    return frame_function_name(kernel)


def _features(kernel: Kernel, op: Features) -> str:
    finishing, front_end = op.finishing, op.finishing.front_end
    frames, bands, lines = front_end.frames, len(front_end.bands), ["int32_t peak = 0;"]
    level, biases = (
        f"x[frame * {bands + 1} + band] - peak",
        kernel.constant("biases", finishing.biases.astype(np.int64)),
    )
    if front_end.divides_by_peak:
        lines.append(
            loop("frame", frames, f"peak = BT_MAX(peak, {front_end.power} * x[frame * {bands + 1} + {bands}]);")
        )
    if not front_end.is_logarithmic:
        doubled = f"bt_value(BT_MIN({plus(level, finishing.exponent)}, 17408), {kernel.constant('powers', EXP2_TABLE)})"
        body = f"*y++ = {kernel.clamped(f'(({doubled} + 1) >> 1) + {biases}[0]')};"
        return "\n".join([*lines, loop("frame", frames, loop("band", bands, body))])
    lines.append(f"int32_t lowest = {finishing.floor};")
    if finishing.depth is not None:
        lines.append(
            loop("frame", frames, loop("band", bands, f"lowest = BT_MAX(lowest, {level} - {finishing.depth});"))
        )
    scratch_bytes = 4 * bands * ((finishing.matrix is not None) + front_end.controls_gain)
    scratch = f"(int32_t *)(void *){kernel.scratch(scratch_bytes)}" if scratch_bytes else ""
    floored = f"int32_t level = {level};\n"
    if front_end.controls_gain:
        lines += [f"int32_t *const noises = {scratch};", loop("band", bands, "noises[band] = 0;")]
        floored += _gain_control(kernel, GainControl(front_end))
    floored += "int32_t value = BT_MAX(level, lowest);"
    if front_end.adds_floor:
        floored += f"""\nconst int32_t gap = {plus("level", -finishing.floor)}, distance = gap < 0 ? -gap : gap;
            value += bt_interpolate({kernel.constant("sums", SUM_TABLE)}, BT_MIN(distance, 12288), 8);"""
    multiplier, shift = finishing.multiplier_and_shift

    def store(total: str) -> str:
        return f"*y++ = {kernel.clamped(f'shift_half_up({total} * {multiplier}, {shift})')};"

    if finishing.matrix is None:
        frame = loop("band", bands, f"{floored}\n{store(f'({biases}[0] + value)')}")
    else:
        lines.append(f"int32_t *const values = {plus(scratch, bands * front_end.controls_gain)};")
        product = "BT_UNROLLED " + loop("band", bands, "sum += (int64_t)values[band] * *weight++;")
        frame = f"const int16_t *weight = {kernel.constant('matrix', finishing.matrix)};\n"
        frame += loop("band", bands, f"{floored}\nvalues[band] = value;") + "\n"
        frame += loop("feature", len(finishing.matrix), f"int64_t sum = {biases}[feature];\n{product}\n{store('sum')}")
    return "\n".join([*lines, loop("frame", frames, frame)])


def _gain_control(kernel: Kernel, control: GainControl) -> str:
    """It replaces `level`."""
    powers, logarithms = kernel.constant("powers", EXP2_TABLE), kernel.constant("logarithms", LOG2_TABLE)
    return f"""const int64_t signal = bt_value(({plus("level", control.signal_bias)}) >> 1, {powers});
        const int64_t share = band & 1 ? {control.shares[1]} : {control.shares[0]};
        const int32_t noise = noises[band] = (int32_t)(((signal << 10) * share + noises[band] * (16384 - share)) >> 14);
        const int64_t kept = BT_MAX(((signal << 10) - noise) >> 10, signal * {control.least_kept} >> 14);
        level = bt_level((uint64_t)noise + {control.offset}, {logarithms});
        level = {control.ratio_bias} - (level * {control.strength} >> 14);
        const int32_t ratio = kept ? bt_value(level + bt_level((uint64_t)kept, {logarithms}), {powers}) : 0;
        const int32_t shrunk = ratio < 8192 ? ratio * ratio >> 20 : (ratio >> 6) - 64;
        level = bt_level((uint64_t)shrunk * {control.step}, {logarithms});
        """


KERNELS: dict[type[Op], KernelWriter] = {Spectrogram: _spectrogram, Features: _features}

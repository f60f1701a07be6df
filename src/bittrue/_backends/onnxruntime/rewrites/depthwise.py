"""Pad depthwise convolutions to a multiple of 16 channels, which the fast kernel needs, where that saves time."""

import onnx_ir as ir

from bittrue._backends.onnxruntime.rewrites.channel_padding import channel_spans, pad_channels
from bittrue._graph.core.editing import Editor

_KERNEL_WIDTH = 16
# Each weight on the slow kernel costs at least as much extra time as this many weights of an ordinary convolution.
# On x86 with VNNI, blocks of 8 to 232 channels gained 12% to 52%, and still did at twice this figure.
_SLOW_KERNEL_COST = 8


def pad_depthwise_channels(lowered: ir.Model) -> None:
    editor = Editor(lowered)
    for span in channel_spans(lowered):
        added, (depthwise, others) = -span.channels % _KERNEL_WIDTH, span.weight_counts()
        if 0 < added <= span.channels and others * added / span.channels < _SLOW_KERNEL_COST * depthwise:
            pad_channels(editor, span, span.channels + added)

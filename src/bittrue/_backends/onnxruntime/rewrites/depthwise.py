"""The fast depthwise kernel takes channels in sixteens, so other numbers are padded where that pays."""

import onnx_ir as ir

from bittrue._backends.onnxruntime.channel_padding import channel_spans, pad_channels
from bittrue._graph.core.editing import Editor

_KERNEL_WIDTH = 16
# A weight of the slow kernel wastes at least the time of this many weights of an ordinary convolution.
# On x86 with VNNI, blocks of 8 to 232 channels gained 12% to 52%, and still did at twice this figure.
_SLOW_KERNEL_COST = 8


def pad_depthwise_channels(lowered: ir.Model) -> None:
    editor = Editor(lowered)
    for span in channel_spans(lowered):
        added, (depthwise, others) = -span.channels % _KERNEL_WIDTH, span.weight_counts()
        if 0 < added <= span.channels and others * added / span.channels < _SLOW_KERNEL_COST * depthwise:
            pad_channels(editor, span, span.channels + added)

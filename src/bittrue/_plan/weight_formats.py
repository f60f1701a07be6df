"""The format of each weight, from the settings, the target and the kernel that will read it."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.indirect_weights import indirect_weights
from bittrue._graph.patterns.layers import as_layer, is_embedding
from bittrue._numerics.formats import Format
from bittrue._plan.plan import Mode, Placement
from bittrue._plan.recipe import Weights
from bittrue._plan.target import Target

_DEFAULT_BLOCK = 32  # weights per scale; the benchmark compares all tools at this size on GPT-2


@dataclass(frozen=True)
class ModelFacts:
    """What a weight's format depends on beyond its own node."""

    model: ir.Model
    vocabularies: set[int]
    huge: bool
    usual: Weights  # what the recipe asks where no rule applies


def weight_format(
    node: ir.Node, axis: int | None, placement: Placement, settings: Weights, target: Target, facts: ModelFacts
) -> Format:
    if (in_blocks := target.block_format(node, settings, facts.model, is_usual=settings == facts.usual)) is not None:
        return in_blocks
    layer, mode = as_layer(node), placement.mode
    is_matrix = layer is not None and not layer.is_convolution
    # Embeddings and the output head keep 8 bits: their errors do not average out in a later sum.
    scores_words = layer is not None and is_matrix and layer.output_channels in facts.vocabularies
    if (
        (is_embedding(node) or scores_words or indirect_weights(node))
        and settings == facts.usual
        and (settings.bits or 8) < 8
    ):
        settings = settings.model_copy(update={"format": "int8"})
    in_pairs = layer is not None and (mode is Mode.DYNAMIC or (mode is Mode.INTEGER and not layer.is_depthwise))
    form = target.weight_format(settings, axis, name_of(node), multiplied_in_pairs=in_pairs)
    if is_embedding(node):
        return replace(form, axis=0)
    if layer is None:
        return form
    # Without blocks, weights beside float activations become floats again in memory.
    needs_blocks = form.bits == 4 or (facts.huge and mode is Mode.WEIGHTS)
    return target.weight_layout(
        form, layer, placement, _DEFAULT_BLOCK * needs_blocks if settings.block is None else settings.block
    )

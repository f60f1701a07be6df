"""Quantization-aware training, and recording of a module's activations. This needs the extra `torch`."""

from bittrue._support.extras import require_torch as _require_torch

_require_torch("bittrue.torch")

from bittrue.torch._conversion.convert import convert  # noqa: E402
from bittrue.torch._preparation import prepare_qat  # noqa: E402
from bittrue.torch._prepared import Prepared  # noqa: E402
from bittrue.torch._quantizers.hooks import Pact, Site  # noqa: E402
from bittrue.torch._recording import Recording, record  # noqa: E402

__all__ = ["Pact", "Prepared", "Recording", "Site", "convert", "prepare_qat", "record"]

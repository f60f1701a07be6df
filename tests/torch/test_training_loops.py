"""Training with no options, compiled and on several ranks, and what `convert` then tells."""

import copy
import re
import sys
import warnings

import numpy as np
import pytest
import torch
from devices import as_c, header_values, needs_compiler
from modules import IMAGES, LABELS, Classifier, Uneven, file_scores, fit, scores
from support import require_runtime, sqnr
from torch import nn

from bittrue.torch import convert, prepare_qat

TARGET = {"target": "onnxruntime", "effort": "fast"}


@pytest.fixture(scope="module")
def model():
    require_runtime(23)
    return fit(Classifier(), 40)


def freezers(prepared):
    return [key for key in prepared.state_dict() if key.endswith("freezer.codes")]


def test_oscillating_weights_are_held_at_four_bits_and_below(model):
    assert freezers(prepare_qat(model, IMAGES[:32], weights="int4", **TARGET))
    assert not freezers(prepare_qat(model, IMAGES[:32], weights="int5", **TARGET))


def test_a_checkpoint_that_held_no_weights_resumes_without_holding_them(model):
    loose = fit(prepare_qat(model, IMAGES[:32], weights="int4", freeze_oscillations=False, **TARGET), 3)
    resumed = prepare_qat(model, IMAGES[:32], weights="int4", **TARGET)
    resumed.load_state_dict(loose.state_dict())
    assert np.array_equal(scores(fit(loose, 3)), scores(fit(resumed, 3)))


def test_a_missing_target_is_told_before_training(model):
    with pytest.warns(UserWarning, match='No target was given.*target="tflite-micro"'):
        prepare_qat(model, IMAGES[:8], effort="fast")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prepare_qat(model, IMAGES[:8], **TARGET)
    assert not [one for one in caught if "target" in str(one.message)]


@pytest.mark.parametrize(("labels", "told"), [(LABELS, "Training made"), (None, "Training may have made")])
def test_a_model_that_training_made_worse_is_told_first(model, labels, told):
    prepared = prepare_qat(model, IMAGES[:64], **TARGET)
    assert not [one for one in convert(prepared, IMAGES, labels=labels).summary.warnings if "worse" in one]
    with torch.no_grad():
        prepared.head.weight.neg_()
    with pytest.warns(UserWarning, match=f"^{told} the model worse"):
        summary = convert(prepared, IMAGES, labels=labels).summary
    assert summary.warnings[0].startswith(told)


def test_a_checkpoint_is_not_judged_against_the_random_weights_that_it_replaced(model):
    blank = copy.deepcopy(model)
    for part in blank.modules():
        getattr(part, "reset_parameters", lambda: None)()
    resumed = prepare_qat(blank, IMAGES[:64], **TARGET)
    resumed.load_state_dict(prepare_qat(model, IMAGES[:64], **TARGET).state_dict())
    assert not [one for one in convert(resumed, IMAGES).summary.warnings if "worse" in one]


def test_stale_batch_norms_are_measured_again_in_the_result_and_not_in_the_module(model):
    prepared = prepare_qat(model, IMAGES[:128], **TARGET).train()
    prepared.freeze_ranges()
    with torch.no_grad():
        for _ in range(30):
            prepared(IMAGES[:32] + torch.tensor([4.0, -4, 0]).reshape(3, 1, 1))
    stale, before = np.mean(scores(prepared).argmax(1) == LABELS.numpy()), copy.deepcopy(prepared.state_dict())
    result = convert(prepared, IMAGES, labels=LABELS)
    assert np.mean(file_scores(result).argmax(1) == LABELS.numpy()) > stale + 0.2
    assert any("measured again" in one for one in result.summary.warnings)
    assert all(torch.equal(tensor, before[key]) for key, tensor in prepared.state_dict().items())


@pytest.mark.parametrize("order", ["prepare first", "compile first", "compile a part first"])
def test_a_compiled_module_trains_and_converts_as_the_plain_one_does(model, order):
    given = copy.deepcopy(model)
    if order == "compile a part first":
        given.block = torch.compile(given.block, backend="eager")
    given = torch.compile(given, backend="eager") if order == "compile first" else given
    prepared, plain = (prepare_qat(one, IMAGES[:32], **TARGET) for one in (given, model))
    trained = torch.compile(prepared, backend="eager") if order == "prepare first" else prepared
    assert np.array_equal(scores(fit(trained, 4)), scores(fit(plain, 4)))
    assert sqnr(scores(plain), file_scores(convert(trained))) > 30


@needs_compiler
def test_the_codes_that_differ_on_the_device_are_counted(tmp_path):
    prepared = fit(prepare_qat(Uneven(), IMAGES[:64], target="tflite-micro", effort="fast"), 3)
    prepared.estimate_batch_norm([IMAGES])
    result = convert(prepared, IMAGES[:64])
    result.export(path := tmp_path / "net.c")
    stated = header_values(path)
    pixels = np.rint(IMAGES[:64].numpy().transpose(0, 2, 3, 1) / np.float32(stated["INPUT_SCALE"]))
    (codes,) = as_c(path, [np.clip(pixels + stated["INPUT_ZERO_POINT"], -128, 127).astype(np.int8)])
    gaps = np.abs(np.rint(scores(prepared)[:64] / stated["OUTPUT_SCALE"]) + stated["OUTPUT_ZERO_POINT"] - codes)
    (told,) = (
        re.match(r"(\d+)% of the codes.* by up to (\d+)", one) for one in result.summary.warnings if "codes" in one
    )
    assert gaps.any()
    assert (int(told[1]), int(told[2])) == (pytest.approx(100 * np.mean(gaps > 0), abs=1), gaps.max())


class SkipsLayers(nn.Module):
    """As with stochastic depth, or experts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.branches = (
            nn.Linear(8, 8),
            nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in "ab"),
        )
        self.last, self.skipped = nn.Linear(8, 3), None

    def forward(self, x):
        x = self.first(x)
        for at, branch in enumerate(self.branches):
            x = x if self.training and at == self.skipped else branch(x)
        return self.last(x)


def train_with_gaps(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    prepared = prepare_qat(SkipsLayers(), IMAGES[:16, 0, 0], **TARGET).train()
    first = torch.stack([part.ends for part in prepared.quantizers.children()])
    parallel = nn.parallel.DistributedDataParallel(prepared, find_unused_parameters=True)
    for step, batch in enumerate(IMAGES[rank::2, 0, 0].split(8)):
        prepared.skipped = step % 3 if rank else None
        parallel(batch * (1 + 3 * rank)).square().mean().backward()
    torch.save([first, torch.stack([part.ends for part in prepared.quantizers.children()])], f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


def test_ranks_that_skip_different_layers_keep_equal_ranges(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_with_gaps, (tmp_path,), 2)
    (start, first), (_, second) = (torch.load(tmp_path / str(rank)) for rank in range(2))
    assert torch.equal(first, second)
    assert first[0, 1] > 2 * start[0, 1]  # from the louder rank

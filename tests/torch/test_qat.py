"""A prepared module is the user's own, starts as the calibrated model, and converts to what it computes."""

import copy
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from modules import IMAGES, LABELS, Attention, Classifier, Recurrent, Uneven, file_scores, fit, scores
from support import needs_runtime, require_runtime, sqnr
from torch import nn
from torch.nn import functional

import bittrue
from bittrue import InputError
from bittrue.torch import Prepared, convert, prepare_qat
from bittrue.torch._quantizers.oscillation import OscillationFreezer

FOUR_BITS = {"weights": "int4", "activations": "int4"}
SAME_DB = 35  # at 4 bits, where the float model is some 17 dB away, and a single flipped code shows


@pytest.fixture(scope="module")
def classifier():
    model = fit(Classifier(), 30)
    model.stem[1].eval().requires_grad_(False)
    model.last.requires_grad_(False)
    return model


@pytest.fixture(scope="module")
def original(classifier):
    require_runtime(23)
    return prepare_qat(classifier, IMAGES[:64], weight_range="lsq", distill=2, freeze_oscillations=True, **FOUR_BITS)


@pytest.fixture
def prepared(original):
    return copy.deepcopy(original)


def gradients(model):
    model.zero_grad()
    functional.cross_entropy(model(IMAGES[:32].clone().requires_grad_()), LABELS[:32]).backward()
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def test_it_keeps_its_class_its_methods_its_keys_and_any_size(classifier, prepared):
    assert isinstance(prepared, Classifier)
    assert isinstance(prepared, Prepared)
    assert inspect.signature(prepared.forward) == inspect.signature(classifier.forward)
    assert prepared.eval().name_of(IMAGES[0]) == prepared.classes[scores(prepared)[0].argmax()]
    own = prepared.state_dict()
    assert all(torch.equal(own[key], tensor) for key, tensor in classifier.state_dict().items())
    assert all("quantizer" in key for key in own.keys() - classifier.state_dict().keys())
    larger = functional.interpolate(IMAGES, (11, 14))
    assert 10 < sqnr(scores(classifier, larger), scores(prepared, larger)) < 30


def test_a_branch_of_training_runs_and_moves_no_quantizer(prepared):
    plain, seen = copy.deepcopy(prepared), []
    for model in (plain, prepared):
        model.last.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    prepared.noisy = True
    plain(IMAGES)
    first, early = prepared(IMAGES)
    early.sum().backward()
    assert prepared.auxiliary.weight.grad.any()
    assert torch.equal(*seen)
    assert all(map(torch.equal, plain.quantizers.buffers(), prepared.quantizers.buffers()))
    prepared.freeze_ranges()
    prepared.freeze_batch_norm()
    assert not torch.equal(prepared(IMAGES)[0], prepared(IMAGES)[0])  # functional dropout
    assert first.shape == early.shape


def test_frozen_layers_stay_frozen(prepared):
    before, optimizer = copy.deepcopy(prepared.state_dict()), torch.optim.Adam(prepared.parameter_groups(), 0.01)
    for _ in range(3):
        gradients(prepared)
        optimizer.step()
    prepared.estimate_batch_norm(IMAGES.split(64))
    moved = {key for key, tensor in prepared.state_dict().items() if not torch.equal(tensor, before[key])}
    assert {"block.norm.running_mean", "head.weight", "head.weight_quantizer.stretch"} <= moved
    assert not [key for key in moved if key.startswith(("stem.1", "last.weight_quantizer.stretch", "last.bias"))]


@pytest.mark.parametrize("checkpointing", ["modules", "a method"])
def test_gradient_checkpointing_changes_no_gradient_and_no_range(prepared, checkpointing):
    plain, prepared.checkpointing = copy.deepcopy(prepared), checkpointing
    for model in (plain, prepared):
        model.freeze_batch_norm()  # which PyTorch itself would update twice
    torch.testing.assert_close(gradients(prepared), gradients(plain))
    torch.testing.assert_close(prepared.state_dict(), plain.state_dict())


def test_it_can_be_saved_whole_and_averaged(prepared, tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(fit(prepared, 2))
    for _ in range(2):
        averaged.update_parameters(fit(prepared, 2))
    torch.save(averaged, tmp_path / "whole.pt")
    loaded = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert np.array_equal(scores(loaded), scores(averaged))
    assert not np.array_equal(scores(loaded), scores(prepared))
    assert sqnr(scores(averaged), file_scores(convert(loaded))) > SAME_DB


def test_every_tensor_follows_device_and_type(prepared):
    wanted = scores(prepared)
    with torch.autocast("cpu", torch.bfloat16):
        assert prepared(IMAGES).dtype == torch.bfloat16
        assert all(one.isfinite().all() for one in gradients(prepared).values())
    assert sqnr(wanted, scores(prepared.double(), IMAGES.double())) > 10
    for device, dtype in (("cpu", torch.bfloat16), ("meta", torch.float32)):
        prepared.to(device, dtype)
        tensors = [one for one in (*prepared.parameters(), *prepared.buffers()) if one.is_floating_point()]
        assert {(one.device.type, one.dtype) for one in tensors} == {(device, dtype)}
        for training in (False, True):
            found = prepared.train(training)(IMAGES.to(device, dtype))
            assert (found.device.type, found.dtype) == (device, dtype)
        (found.sum() + prepared.distillation_loss()).backward()
    with pytest.raises(InputError, match="meta device"):
        convert(prepared)


def test_the_distillation_loss_is_the_noise_ratio_against_the_float_model(classifier, prepared):
    with pytest.raises(InputError, match="distill=1"):
        prepared.distillation_loss()
    found, wanted = prepared(IMAGES).detach().numpy(), scores(classifier)
    assert prepared.distillation_loss().item() == pytest.approx(2 * np.mean((found - wanted) ** 2) / wanted.var(), 1e-4)
    prepared.distillation_loss().backward()
    assert prepared.head.weight.grad.any()
    copy.deepcopy(prepared)


def test_batch_norm_statistics_become_those_of_the_quantized_layer(prepared):
    seen = []
    fit(prepared, 2).eval().block.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    prepared.estimate_batch_norm(zip(IMAGES.split(64), LABELS.split(64), strict=True))
    torch.testing.assert_close(prepared.block.norm.running_mean, torch.cat(seen).mean((0, 2, 3)))
    assert (prepared.block.norm.momentum, prepared.block.norm.training) == (0.1, False)
    with pytest.raises(InputError, match="no batches"):
        prepared.estimate_batch_norm([])


def test_a_weight_that_oscillates_is_held_where_it_mostly_was():
    freezer, step = OscillationFreezer(torch.zeros(2)), torch.tensor(0.5)
    for at in range(40):
        found = freezer(torch.tensor([at % 3 == 0, at // 10]) * step, step, observe=True)
    assert found.tolist() == [0, 1.5]


@pytest.fixture(scope="module")
def uneven():
    require_runtime(23)
    return prepare_qat(Uneven().eval(), IMAGES[:64], **FOUR_BITS)


def test_step_zero_is_the_calibrated_model(uneven):
    calibrated = bittrue.quantize(Uneven().eval(), IMAGES[:64], **FOUR_BITS)
    assert {"equalization", "rounding"} <= {stage.name for stage in calibrated.summary.stages if stage.kept}
    assert sqnr(file_scores(calibrated), scores(uneven)) > SAME_DB
    assert (len(uneven), type(uneven[-1])) == (6, nn.Linear)
    assert np.array_equal(scores(nn.Sequential(uneven[:-1], uneven[-1])), scores(uneven))


def test_a_checkpoint_brings_its_own_equalization(uneven):
    trained, other = fit(copy.deepcopy(uneven), 5), prepare_qat(Uneven(seed=1), IMAGES[:8], effort="fast", **FOUR_BITS)
    other.load_state_dict(state := trained.state_dict())
    assert np.array_equal(scores(other), scores(trained))
    assert sqnr(scores(trained), file_scores(convert(other))) > SAME_DB
    with pytest.raises(InputError, match="damaged"):
        other.load_state_dict(state | {"quantizers.rescaling": state["quantizers.rescaling"][:200]})


def test_a_stored_checkpoint_gives_the_same_outputs(uneven):
    stored = {
        key: torch.tensor(array) for key, array in np.load(Path(__file__).parents[1] / "samples/qat-v1.npz").items()
    }
    wanted, prepared = stored.pop("outputs").numpy(), copy.deepcopy(uneven)
    prepared.load_state_dict(stored)
    assert sqnr(wanted, scores(prepared, IMAGES[:8])) > SAME_DB
    assert sqnr(wanted, file_scores(convert(prepared), IMAGES[:8])) > SAME_DB


@pytest.mark.parametrize(
    ("make", "options"),
    [(Recurrent, {"weights": "int4"}), (Attention, FOUR_BITS), (lambda: Uneven(nn.SiLU), FOUR_BITS)],
    ids=["recurrent", "attention", "silu"],
)
@needs_runtime(23)
def test_layers_and_activations_within_one_call_train_and_convert(make, options):
    model = make()
    prepared = fit(prepare_qat(model, IMAGES[:32], **options), 5)
    assert not any(torch.equal(one, prepared.get_parameter(name)) for name, one in model.named_parameters())
    model.load_state_dict(prepared.state_dict(), strict=False)
    assert sqnr(scores(prepared), file_scores(convert(prepared))) > sqnr(scores(prepared), scores(model)) + 15


def test_bad_arguments_are_refused_before_any_work(classifier, original):
    for module, options, cause in (
        (original, {}, "already prepared"),
        ("model.onnx", {}, "Expected a PyTorch module"),
        (copy.deepcopy(classifier).to("meta"), {}, "meta device"),
        (nn.ModuleDict({"quantizers": nn.ReLU()}), {}, "Rename"),
        (classifier, {"effort": "fats"}, "Did you mean 'fast'"),
        (classifier, {"distill": -1}, "distill cannot be"),
    ):
        with pytest.raises(InputError, match=cause):
            prepare_qat(module, IMAGES, **options)

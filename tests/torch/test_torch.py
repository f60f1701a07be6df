"""Modules as input, recording, and training under simulated quantization."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from modules import IMAGES, LABELS, file_scores, fit, scores
from support import exported, formats, kernels, needs_runtime, normal, outputs, sqnr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bittrue
from bittrue import InputError
from bittrue.torch import Pact, convert, prepare_qat, record


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU6(inplace=True))
        self.body, self.drop, self.head = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Dropout(0.1), nn.Linear(32, 3)

    def forward(self, image):
        x = self.stem(image)
        x = nn.functional.max_pool2d((x + self.body(x)).relu(), 4)
        return self.head(self.drop(x.flatten(1)))


@pytest.fixture(scope="module")
def net():
    return fit(Net(), 60)


def test_a_module_keeps_its_names_its_batch_and_its_state(net):
    before = copy.deepcopy(net.state_dict())
    result = bittrue.quantize(net, DataLoader(TensorDataset(IMAGES, LABELS), 16), skip="body")
    written = exported(result)
    assert all(torch.equal(tensor, before[name]) for name, tensor in net.state_dict().items())
    assert net.training
    assert {"stem.0", "head"} <= {row["operator"] for row in result.formats() if row["role"] == "weight"}
    assert list(result.summary.left_in_float.values()) == [["body"]]
    assert result.summary.accuracy.quantized_top1 > 0.8
    assert [(value.name, value.type.tensor_type.shape.dim[0].dim_param) for value in written.graph.input] == [
        ("image", "batch")
    ]
    assert sqnr(scores(net), outputs(written, IMAGES.numpy())[0]) > 30
    assert Path(__file__).name.encode() not in written.SerializeToString()


@pytest.mark.parametrize(
    "data",
    [
        lambda: IMAGES.numpy(),
        lambda: (image for image in IMAGES),
        lambda: TensorDataset(IMAGES, LABELS),
        lambda: {"image": IMAGES},
    ],
)
def test_no_sample_is_lost_to_tracing(net, data):
    summary = bittrue.quantize(net, data(), effort="fast").summary
    assert summary.samples.calibration + summary.samples.verification == len(IMAGES)
    assert (summary.kernels.integer_layers, summary.kernels.float) == (3, {})


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Embedding(20, 16), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, tokens, mask=None):
        x = self.norm(self.mix(self.embed(tokens)))
        return {"pooled": (x * mask[..., None]).mean(1), "all": x}


def test_keyword_inputs_of_any_length_and_named_outputs():
    torch.manual_seed(0)
    items = [
        {"tokens": torch.randint(20, (4, length)), "mask": torch.ones(4, length, dtype=torch.int64)}
        for length in range(3, 12)
    ]
    summary = bittrue.quantize(Text(), items, effort="fast").summary
    assert list(summary.outputs) == ["pooled", "all"]
    assert summary.outputs["all"].sqnr_db > 30
    prepared = prepare_qat(Text(), items[0])
    assert prepared(**items[5])["all"].shape == (4, 8, 16)
    assert convert(prepared, items).summary.outputs["all"].sqnr_db > 40


def test_a_pt2_file(net, cli):
    torch.export.save(
        torch.export.export(copy.deepcopy(net).eval(), (IMAGES[:2],), dynamic_shapes=[{0: torch.export.Dim.AUTO}]),
        "net.pt2",
    )
    np.save("data.npy", IMAGES.numpy())
    assert cli("quantize", "net.pt2", "--data", "data.npy", "--skip", "head", "-o", "q.onnx").status == 0
    assert sqnr(scores(net), outputs("q.onnx", IMAGES.numpy())[0]) > 30
    Path("net.pt2").write_bytes(b"PK broken")
    assert "torch.export.save" in cli("quantize", "net.pt2", "--data", "data.npy", "-o", "q.onnx").err


def test_a_module_that_cannot_run_or_be_traced_is_explained(net):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(InputError, match=r"Net fails on the first sample .image of 1x5x8x8"):
        bittrue.quantize(net, normal(20, 5, 8, 8))
    with pytest.raises(InputError, match="cannot export Branching"):
        bittrue.quantize(Branching(), IMAGES)


def test_without_pytorch_the_extra_is_named(project):
    code = """
import sys; sys.modules["torch"] = None
import bittrue
for attempt in (lambda: bittrue.torch, lambda: bittrue.quantize("model.onnx", "data.npz", effort="max")):
    try: attempt()
    except bittrue.InputError as error: print(error)"""
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=project, capture_output=True, text=True).stdout.count(
            ".[torch]"
        )
        == 2
    )


def test_two_sweeps_leave_two_records_for_each_batch(net):
    for model in (copy.deepcopy(net), prepare_qat(net, IMAGES[:32])):
        with record(model.eval()) as recording:
            for batch in [*IMAGES.split(64)] * 2:
                last = model(batch)
        model(IMAGES)
        assert {len(recording[name]) for name in ("stem.0", "stem.2", "body", "head")} == {8}
        assert torch.equal(recording["head"][-1], last)
        assert not recording["head"][0].requires_grad
        assert not any(part._forward_hooks for part in model.modules())


def test_records_are_copies_within_limits(net):
    layer = nn.Linear(8, 2)
    recording = record(layer, max_calls=2)
    results = [layer(IMAGES) for _ in range(3)]
    assert len(recording[""]) == 2
    assert torch.equal(recording[""][0], results[0])
    with record(model := copy.deepcopy(net), "stem.[12]", max_bytes=2 * 8 * 64 * 4) as recording:
        model(IMAGES[:1]), model(IMAGES[:1])
        assert recording.full
        assert [len(found) for found in recording.values()] == [1, 1]
        assert recording["stem.1"][0].min() < 0  # before the ReLU that works in place
        recording.reset()
        assert not recording["stem.1"]
    with pytest.raises(InputError, match="Did you mean 'head'"):
        record(net, "haed")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_range": "abs_max", "activation_range": "range_abs_max", "window": 4},
        {"weight_range": "moving_average_abs_max", "target": "tflite-micro"},
        {"weight_range": "range_abs_max", "target": "pow2"},
        pytest.param(
            {"weight_range": "lsq", "activation_range": "lsq", "weights": "int4", "activations": "int4"},
            marks=needs_runtime(23),
        ),
        pytest.param(
            {"activation_preprocess": Pact, "weights": "int4", "activations": "int4"}, marks=needs_runtime(23)
        ),
        {"operators": ["Linear"]},
    ],
    ids=str,
)
def test_the_export_has_the_learned_scales_and_agrees_with_the_module(net, options):
    prepared = fit(prepare_qat(net, IMAGES[:64], **options))
    prepared.freeze_batch_norm()
    result = convert(fit(prepared, 5), IMAGES, labels=LABELS)
    assert sqnr(scores(prepared), file_scores(result)) > (35 if "weights" not in options else 25)
    assert result.summary.accuracy.quantized_top1 > 0.8
    assert formats(result)["head.weight"]["scale"] == prepared.head.weight_quantizer.scale.tolist()
    assert result.summary.kernels.integer_layers == (1 if "operators" in options else 3)


@needs_runtime(23)
def test_four_bits_on_litert_differ_from_the_module_by_a_code_now_and_then(net):
    """TFLite's kernels round twice, which with a right shift of three bits moves one value in sixteen."""
    options = {"activation_preprocess": Pact, "weights": "int4", "activations": "int4", "target": "litert"}
    prepared = fit(prepare_qat(net, IMAGES[:64], **options))
    prepared.freeze_batch_norm()
    result = convert(fit(prepared, 5), IMAGES, labels=LABELS)
    codes = np.rint(np.abs(scores(prepared) - file_scores(result)) / formats(result)["output"]["scale"])
    assert codes.max() <= 1
    assert codes.mean() < 0.1
    assert result.summary.accuracy.quantized_top1 > 0.8
    assert formats(result)["head.weight"]["scale"] == prepared.head.weight_quantizer.scale.tolist()
    assert result.summary.kernels.integer_layers == 3


@needs_runtime(24)
def test_abs_max_activations_export_as_dynamic(net):
    prepared = fit(prepare_qat(net, IMAGES[:64], activation_range="abs_max"))
    written = exported(convert(prepared))
    assert kernels(written)["ConvInteger"] == 2
    assert (
        sqnr(
            np.concatenate([scores(prepared, image[None]) for image in IMAGES[:20]]),
            outputs(written, IMAGES[:20].numpy())[0],
        )
        > 50
    )
    with pytest.raises(InputError, match="dynamic"):
        prepare_qat(net, IMAGES[:8], activation_range="abs_max", target="tflite-micro")


def test_ranges_follow_their_rules_and_freeze():
    def peaks(kind, **options):
        prepared, found = (
            prepare_qat(
                nn.Linear(2, 2),
                torch.tensor([[0.0, 1]]),
                activation_range=kind,
                recipe={"activations": {"range": "minmax"}},
                **options,
            ),
            [],
        )
        for peak, mode in ((4.0, True), (2.0, True), (3.0, True), (9.0, False)):
            prepared.train(mode)(torch.tensor([[0, peak]]))
            found.append(prepared.quantizers.input.scale.item() * 255)
        prepared.freeze_ranges()
        prepared.train()(torch.tensor([[0, 50.0]]))
        return [*found, prepared.quantizers.input.scale.item() * 255]

    assert peaks("range_abs_max", window=2) == pytest.approx([4, 4, 3, 3, 3])
    assert peaks("moving_average_abs_max", moving_rate=0.5) == pytest.approx(
        [4.5 / 1.5, 4.25 / 1.75, *[5.125 / 1.875] * 3]
    )


def test_batch_norm_learns_until_it_is_frozen_and_the_original_is_left_alone(net):
    before, prepared = copy.deepcopy(net.state_dict()), prepare_qat(net, IMAGES[:64])
    norm = prepared.stem[1]
    assert sqnr(scores(net), scores(prepared)) > 25
    assert not torch.equal(fit(prepared, 2).stem[1].running_mean, before["stem.1.running_mean"])
    mean = norm.running_mean.clone()
    prepared.freeze_batch_norm()
    assert torch.equal(fit(prepared, 2).stem[1].running_mean, mean)
    assert not torch.equal(prepared(IMAGES), prepared(IMAGES))  # dropout
    assert all(torch.equal(tensor, before[name]) for name, tensor in net.state_dict().items())


class OwnPact(nn.Module):
    optimizer_settings = {"lr": 0.05}  # noqa: RUF012

    def __init__(self, site):
        super().__init__()
        self.u = nn.Parameter(torch.tensor(site.high / 3))

    def forward(self, x):
        return x - torch.relu(x - self.u) + torch.relu(-self.u - x)


class Steps(nn.Module):
    def __init__(self, site):
        super().__init__()
        self.step = max(site.high, -site.low) / 7

    def forward(self, x):
        return x + ((x / self.step).round().clamp(-7, 7) * self.step - x).detach()


@pytest.mark.parametrize("target", ["onnxruntime", "sq8"])
@pytest.mark.parametrize(
    "hooks",
    [
        {"activation_preprocess": OwnPact, "weight_preprocess": lambda _: nn.Tanh()},
        {"activation_quantizer": Steps, "weight_quantizer": Steps},
    ],
    ids=["before", "instead"],
)
def test_hooks_are_present_in_training_evaluation_and_export(net, hooks, target):
    prepared = prepare_qat(net, IMAGES[:64], target=target, **hooks)
    before = [parameter.item() for parameter in prepared.hook_parameters()]
    assert sqnr(scores(net), scores(prepared)) < 20
    fit(prepared, 3)
    assert (
        sum(old != new.item() for old, new in zip(before, prepared.hook_parameters(), strict=True)) >= len(before) / 2
    )
    assert [group["lr"] for group in prepared.parameter_groups()[1:]] == [0.05] * len(before)
    assert sqnr(scores(prepared), file_scores(convert(prepared))) > 24


@pytest.mark.parametrize("kind", ["activation_preprocess", "activation_quantizer", "weight_quantizer"])
def test_a_hook_that_cannot_be_exported_is_refused_by_name(net, kind):
    with pytest.raises(InputError, match=r"The hook Softsign on \S+ cannot be exported"):
        convert(prepare_qat(net, IMAGES[:8], **{kind: lambda _: nn.Softsign()}))


def test_a_checkpoint_resumes_exactly(net, tmp_path):
    def fresh():
        prepared = prepare_qat(
            net, IMAGES[:16], weight_range="lsq", activation_range="range_abs_max", window=3, activation_preprocess=Pact
        )
        return prepared, torch.optim.Adam(prepared.parameter_groups(), 0.01)

    (whole, optimizer), (resumed, again) = fresh(), fresh()
    fit(whole, 5, optimizer).freeze_batch_norm()
    torch.save([whole.state_dict(), optimizer.state_dict()], tmp_path / "checkpoint")
    for part, state in zip((resumed, again), torch.load(tmp_path / "checkpoint"), strict=True):
        part.load_state_dict(state)
    assert np.array_equal(scores(fit(whole, 5, optimizer, 5)), scores(fit(resumed, 5, again, 5)))


def train_on_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    prepared = prepare_qat(Net(), IMAGES[:16], activation_preprocess=Pact)
    parallel, optimizer = (
        nn.parallel.DistributedDataParallel(prepared),
        torch.optim.SGD(prepared.parameter_groups(), 0.01),
    )
    for batch in IMAGES[rank::2].split(32):
        optimizer.zero_grad()
        parallel(batch * (1 + 3 * rank)).square().mean().backward()
        optimizer.step()
    torch.save(torch.stack([part.ends for part in prepared.quantizers.children()]), f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


def test_two_ranks_keep_equal_ranges(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_on_one_rank, (tmp_path,), 2)
    first, second = (torch.load(tmp_path / str(rank)) for rank in range(2))
    assert torch.equal(first, second)
    assert first[0, 1] > IMAGES[0::2].max() * 0.8


def test_a_module_in_bfloat16_is_taken_and_stays_so(net):
    halved = copy.deepcopy(net).bfloat16().eval()
    written = exported(bittrue.quantize(halved, IMAGES.bfloat16(), effort="fast"))
    assert halved.head.weight.dtype == torch.bfloat16
    assert sqnr(scores(halved.float()), outputs(written, IMAGES.numpy())[0]) > 25

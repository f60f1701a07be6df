"""GGUF files, with llama.cpp's programs and the gguf package as the oracles."""

import gguf
import numpy as np
import pytest
from gguf_models import llama_cpp, needs_llama_cpp, on_llama_cpp, tensors, text, write_model
from support import small_cnn

import bittrue
from bittrue._backends.llama_cpp import programs
from bittrue._execution.layerwise import open_model
from bittrue._pipeline.inputs.language import _window_reader
from bittrue._readers.gguf.file import read_gguf

TYPES = ("q4_0", "iq4_nl", "q4_k_m", "q5_k_m", "q6_k", "q8_0")
METADATA = {"general.name": "Tiny é", "general.tags": ["a", "b"], "own.flag": True, "own.rates": [0.5, 0.25]}
PROMPT = text(24, seed=5)


@pytest.fixture
def not_installed(monkeypatch):
    monkeypatch.setattr(programs, "are_installed", lambda: False)


@pytest.fixture
def words(tmp_path):
    (path := tmp_path / "text.txt").write_text(text(1500))
    return path


def written(result, path):
    result.export(path)
    return path


def divergence(wanted, found):
    wanted, found = (one - np.logaddexp.reduce(one, axis=-1, keepdims=True) for one in (wanted, found))
    return float((np.exp(wanted) * (wanted - found)).sum(axis=-1).mean())


def metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


def as_float(path, quantized, **options):
    """A float file with the values that the package reads from the quantized one."""
    found = tensors(quantized)
    return write_model(path, dtype="F32", edit=lambda name, _: found[name][1], **options)


@pytest.mark.usefixtures("not_installed")
@pytest.mark.parametrize(("weights", "options"), [("q4_k_m", {"architecture": "qwen2"}), ("iq4_nl", {"tied": False})])
def test_the_file_holds_what_was_measured_and_all_the_metadata(weights, options, words, tmp_path):
    model = write_model(tmp_path / "model.gguf", metadata=METADATA, **options)
    (tmp_path / "eval.txt").write_text(PROMPT[:60])
    result = bittrue.quantize(model, words, eval=tmp_path / "eval.txt", weights=weights)
    path, summary = written(result, tmp_path / "out.gguf"), result.summary
    assert (summary.verified_by, summary.speed, summary.size.quantized_bytes) == ("estimate", None, path.stat().st_size)
    assert any("not on the PATH" in warning for warning in summary.warnings)
    own, carried = metadata(model), metadata(path)
    assert {key: carried[key] for key in own} == own
    assert gguf.LlamaFileType(carried["general.file_type"][1]).name == f"MOSTLY_{weights.upper()}"

    for name, (kind, values) in tensors(path).items():
        if (spec := result._state.plan.specs.get(name)) is None:
            assert (kind, values.tolist()) == ("F32", tensors(model)[name][1].tolist())
        else:
            chosen = spec.fitted.dequantize(spec.codes)
            assert np.array_equal(values, chosen.T if name.startswith("blk") else chosen)

    (window,) = _window_reader(read_gguf(model).language).read([tmp_path / "eval.txt"], 1)
    files = model, as_float(tmp_path / "back.gguf", path, **options)
    logits = [open_model(read_gguf(one).model).run({"input_ids": window.tokens[None]})["logits"] for one in files]
    assert summary.outputs["logits"].metric.value == pytest.approx(divergence(*logits), rel=0.02)

    result.save(tmp_path / "run.bittrue")
    assert written(bittrue.load(tmp_path / "run.bittrue"), tmp_path / "again.gguf").read_bytes() == path.read_bytes()


@needs_llama_cpp
@pytest.mark.usefixtures("not_installed")
@pytest.mark.parametrize("weights", TYPES)
@pytest.mark.parametrize(
    "options", [{"blocks": 9}, {"width": 256, "heads": (8, 2), "tied": False}], ids=["narrow", "wide"]
)
def test_the_types_and_bytes_are_those_of_llama_quantize(weights, options, words, tmp_path):
    model, theirs = write_model(tmp_path / "model.gguf", **options), tmp_path / "theirs.gguf"
    ours = written(bittrue.quantize(model, words, weights=weights, effort="fast"), tmp_path / "ours.gguf")
    llama_cpp("quantize", model, theirs, weights)
    kinds = [{name: kind for name, (kind, _) in tensors(path).items()} for path in (ours, theirs)]
    if weights == "iq4_nl" and "blocks" in options:  # which llama-quantize widens only without an importance matrix
        kinds[1]["blk.0.ffn_down.weight"] = "IQ4_NL"
    assert kinds[0] == kinds[1]
    assert ours.stat().st_size <= theirs.stat().st_size


@needs_llama_cpp
@pytest.mark.parametrize("weights", ["q4_0", "q4_k_m"])
def test_the_file_runs_on_llama_cpp_and_beats_its_quantizer(weights, words, tmp_path):
    model, theirs = write_model(tmp_path / "model.gguf"), tmp_path / "theirs.gguf"
    result = bittrue.quantize(model, words, weights=weights)
    ours, summary = written(result, tmp_path / "ours.gguf"), result.summary
    assert (summary.verified_by, summary.runtime) == ("file", "llama.cpp")
    assert summary.speed.decoding.quantized_ms > 0
    assert "tokens a second" in str(summary)
    llama_cpp("imatrix", "-m", model, "-f", words, "-c", 32, "-t", 1, "-o", tmp_path / "imatrix.gguf")
    llama_cpp("quantize", "--imatrix", tmp_path / "imatrix.gguf", model, theirs, weights)
    wanted, *found = (on_llama_cpp(path, PROMPT)[1] for path in (model, ours, theirs))
    assert divergence(wanted, found[0]) < 0.75 * divergence(wanted, found[1])
    assert 0.4 < summary.outputs["logits"].metric.value / divergence(wanted, found[0]) < 2.5


@pytest.mark.usefixtures("not_installed")
def test_a_mix_widens_the_tensor_that_matters_in_the_same_bytes(words, tmp_path):
    def quiet_but_one(name, values):
        writes = name.endswith(("ffn_down.weight", "attn_output.weight"))
        return values * (0.02 if writes and name != "blk.1.ffn_down.weight" else 1)

    model = write_model(tmp_path / "model.gguf", blocks=4, edit=quiet_but_one)
    usual = written(bittrue.quantize(model, words, effort="fast"), tmp_path / "usual.gguf")
    measured = written(bittrue.quantize(model, words, recipe={"steps": {"rounding": False}}), tmp_path / "own.gguf")
    assert [tensors(path)["blk.1.ffn_down.weight"][0] for path in (usual, measured)] == ["Q4_K", "Q6_K"]
    assert measured.stat().st_size <= usual.stat().st_size


@pytest.mark.usefixtures("not_installed")
def test_the_command_needs_no_text_and_says_whose_text_it_judged(cli, tmp_path):
    model = write_model(tmp_path / "model.gguf", tokenizer="spm")
    done = cli("quantize", str(model), "--weights", "Q4_0", "-o", str(tmp_path / "out.gguf"))
    assert done.status == 0
    assert "rounding" in done.out
    assert "text that the model generated" in " ".join(done.err.split())
    assert {kind for kind, _ in tensors(tmp_path / "out.gguf").values()} == {"F32", "Q4_0", "Q8_0"}


@pytest.mark.usefixtures("not_installed")
def test_rules_choose_types_and_rows_without_whole_blocks_stay_float(words, tmp_path):
    model = write_model(tmp_path / "model.gguf", hidden=80, dtype="BF16", metadata={"general.alignment": 256})
    rules = {"rule": [{"name": "*attn_k", "weights": {"format": "q8_0"}}]}
    result = bittrue.quantize(
        model, words, weights="q4_0", skip=["blk.1.attn_q", "token_embd"], recipe=rules, effort="fast"
    )
    found = tensors(written(result, tmp_path / "out.gguf"))
    roles = ("attn_q", "attn_k", "attn_v", "ffn_down")
    assert [found[f"blk.1.{role}.weight"][0] for role in roles] == ["BF16", "Q8_0", "Q4_0", "BF16"]
    assert found["token_embd.weight"][0] == "BF16"
    assert np.array_equal(found["blk.1.attn_q.weight"][1], tensors(model)["blk.1.attn_q.weight"][1])


def test_a_llama_cpp_that_fails_leaves_an_estimate(words, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "PROGRAMS", ("false", "false"))
    summary = bittrue.quantize(write_model(tmp_path / "model.gguf"), words, effort="fast").summary
    assert summary.verified_by == "estimate"
    assert any("did not run the file" in warning for warning in summary.warnings)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"weights": "int4"}, "llama.cpp has no int4 weights. Choose q4_k_m"),
        ({"activations": "int8"}, "Leave --activations out"),
        ({"tokenizer": "gpt2"}, "--tokenizer is not for a GGUF model"),
        ({"report": "page.html"}, "--report is not for a GGUF model"),
        ({"max_flash": "1MB"}, "--max-flash is for TFLite and C"),
        ({"target": "litert"}, "only quantized, to another .gguf file"),
        ({"data": np.zeros((4, 8), int)}, "samples are text"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(options, told, tmp_path):
    with pytest.raises(bittrue.InputError, match=told):
        bittrue.quantize(write_model(tmp_path / "model.gguf"), **options)


def test_other_models_and_targets_do_not_take_its_part():
    with pytest.raises(bittrue.InputError, match="takes a float GGUF file"):
        bittrue.quantize(small_cnn(), target="llama.cpp")
    with pytest.raises(bittrue.InputError, match="onnxruntime cannot hold q4_0 weights"):
        bittrue.quantize(small_cnn(), weights="q4_0", activations="float")

"""A Hugging Face folder in, and a folder out."""

import base64
import io
import json
import re
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image
from support import build, needs_runtime, session, small_cnn, sqnr, weights
from tiny_folders import WIDTH, WORDS, piper_folder, speech_folder, text_encoder, write_clips, write_folder, write_texts

import bittrue
from bittrue._data.samples.inputs import model_inputs
from bittrue._hub.folder import configuration
from bittrue._hub.folder.companions import companions
from bittrue._hub.folder.layout import float_models
from bittrue._hub.folder.model_folder import names_folder, open_folder
from bittrue._hub.generation.greedy import Generator, find_roles
from bittrue._readers.models import read_model
from bittrue._support.process.progress import Progress

FAST = ("--effort", "fast")


@pytest.fixture
def embedder(tmp_path):
    folder = write_folder(
        tmp_path / "float",
        {"onnx/model.onnx": text_encoder(), "onnx/model_quantized.onnx": text_encoder()},
        config={"max_position_embeddings": 16, "auto_map": {"AutoModel": "custom.Model"}},
    )
    (folder / "custom.py").write_text("open('executed', 'w')")
    (folder / "model.safetensors").write_text("weights")
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/model.safetensors").write_text("weights")
    write_texts(tmp_path / "texts.txt", length=30)  # more than the model has positions for
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_keeps_its_layout_and_nothing_of_it_runs(cli, embedder, tmp_path):
    done = cli("quantize", "float", "-o", "int8", "--data", "texts.txt", "--json", *FAST)
    assert done.status == 0, done.err
    before, after = files_in(embedder), files_in(tmp_path / "int8")
    copied = {"config.json", "vocab.txt", "custom.py", "2_Dense/model.safetensors"}
    assert after.keys() == copied | {"onnx/model.onnx", "bittrue.json"}
    assert all(after[name] == before[name] for name in copied)
    assert not (tmp_path / "executed").exists()
    feeds = {"input_ids": np.arange(5, 17)[None], "attention_mask": np.ones((1, 12), np.int64)}
    assert 30 < sqnr(*(session(files["onnx/model.onnx"]).run(None, feeds)[0] for files in (before, after))) < 60
    assert done.json["files"] == json.loads(after["bittrue.json"])["files"]
    assert done.json["files"]["onnx/model.onnx"]["size"]["quantized_bytes"] == len(after["onnx/model.onnx"])


def test_only_an_earlier_result_is_replaced_and_only_as_a_whole(embedder, tmp_path, monkeypatch):
    result = bittrue.quantize(embedder, activations="dynamic")
    result.export(tmp_path / "out")
    result.export(tmp_path / "out")
    earlier = files_in(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr("bittrue._backends.onnx_common.file_format.write_onnx", lambda *_, **__: open(tmp_path))  # noqa: PTH123, SIM115
        for name in ("out", "new"):
            with pytest.raises(bittrue.InputError, match="Cannot write"):
                result.export(tmp_path / name)
    assert files_in(tmp_path / "out") == earlier
    assert {path.name for path in tmp_path.iterdir()} == {"float", "out", "texts.txt"}
    (tmp_path / "out/notes.txt").write_text("mine")
    for path, reason in (
        (tmp_path / "out", "notes.txt"),
        (embedder, "float model"),
        (tmp_path / "texts.txt", "a file"),
    ):
        with pytest.raises(bittrue.InputError, match=reason):
            result.export(path)


@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_damaged_configuration_is_named(content, embedder, tmp_path):
    (embedder / "config.json").write_text(content)
    with pytest.raises(bittrue.InputError, match=r"config\.json"):
        bittrue.quantize(embedder, tmp_path / "texts.txt")


def test_derived_copies_and_other_runtimes_are_left_behind():
    copies = ["O4", "qint8_avx512_vnni", "quint8_avx2", "fp16", "q4f16", "bnb4", "uint8", "uint8f16"]
    names = ["onnx/model.onnx", "onnx/model.onnx_data", *(f"onnx/model_{kind}.onnx" for kind in copies)]
    names += [
        "openvino/openvino_model.xml",
        "pytorch_model.bin",
        "onnx/._model.onnx",
        ".gitattributes",
        "1_Pooling/config.json",
    ]
    assert float_models(names, "it") == ["onnx/model.onnx"]
    assert companions(names, ["onnx/model.onnx"], lambda _: "{}") == ["1_Pooling/config.json"]


def test_only_owner_and_name_go_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert names_folder("timm/resnet18.a1_in1k")
    assert not any(map(names_folder, ["missing", "gone/model.onnx", "models/missing", "a/b/c", "/a/b", "../b"]))


def test_images_follow_the_processor_and_a_model_that_they_do_not_feed_is_quantized_too(tmp_path, rng):
    processor = {"size": {"shortest_edge": 10}, "crop_size": {"height": 8, "width": 8}, "rescale_factor": 1 / 255}
    processor |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.2, 0.2]}
    models = {"vision_model.onnx": small_cnn(), "text_model.onnx": text_encoder()}
    write_folder(tmp_path / "clip", models, preprocessor_config=processor)
    (tmp_path / "images").mkdir()
    for number in range(4):
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).save(tmp_path / f"images/{number}.png")
    files = bittrue.quantize(tmp_path / "clip", tmp_path / "images", effort="fast", std=0.25, skip="head").files
    vision, text = files["vision_model.onnx"].summary, files["text_model.onnx"].summary
    assert vision.preprocessing == {"preprocess": "BitImageProcessor", "std": [0.25]}
    assert [*vision.left_in_float.values()] == [["head"]]
    rows = len(WORDS) + 16  # of the two embedding tables, which have a float scale for each
    integers = rows * WIDTH + 2 * WIDTH**2
    assert text.size.integer_weight_share == pytest.approx(integers / (integers + rows))
    assert "do not feed this model" in text.warnings[0]
    assert str(tmp_path) not in text.warnings[0]


def test_a_clip_is_normalized_for_wav2vec2(tmp_path):
    model = build(
        "(float[1,T] input_values) => (float[1,T,4] y) { u = Unsqueeze(input_values, a) y = MatMul(u, w) }",
        a=[2],
        w=weights(1, 4),
    )
    write_folder(
        tmp_path / "f",
        {"model.onnx": model},
        preprocessor_config={"feature_extractor_type": "Wav2Vec2FeatureExtractor"},
    )
    result = bittrue.quantize(tmp_path / "f", write_clips(tmp_path / "clips", rate=22050), effort="fast")
    step = next(row["scale"] for row in result.formats() if row["name"] == "u")
    assert 255 * np.ravel(step)[0] == pytest.approx(2 * np.sqrt(2), rel=0.2)  # a sine of variance 1


def test_generation_is_the_same_with_every_set_of_decoders(tmp_path, rng):
    folder = open_folder(speech_folder(tmp_path), Progress())
    feeds, found = {"input_features": rng.normal(size=(1, 8, 100)).astype(np.float32)}, []
    for kinds in (["model_merged"], ["model", "with_past_model"]):
        files = {
            name: tmp_path / f"onnx/{name}.onnx" for name in ["encoder_model", *(f"decoder_{one}" for one in kinds)]
        }
        interfaces = {name: model_inputs(read_model(path).model) for name, path in files.items()}
        generator = Generator(find_roles(interfaces), files, interfaces, configuration.generation_settings(folder))
        found.append((run := generator.generate(feeds)).tokens)
        calls = generator.calls(run, f"decoder_{kinds[-1]}")[-2:]
        assert [(call["past_self"].shape[1], call["past_cross"].shape[1]) for call in calls] == [(3, 100), (6, 100)]
    assert found[0] == found[1]
    assert found[0][:3] in ([2, 7, 9], [2, 8, 9])
    assert len(found[0]) == 12


def test_a_speech_model_needs_only_sound(cli, tmp_path):
    speech_folder(tmp_path / "float")
    done = cli("quantize", "float", "-o", "int8", "--data", write_clips(tmp_path / "clips"), "--json")
    assert done.status == 0, done.err
    files = done.json["files"]
    assert files.keys() == {"onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"}
    assert done.json["total_size"]["quantized_bytes"] == sum(one.stat().st_size for one in tmp_path.glob("int8/onnx/*"))
    assert min(done.json["generation"]["speed"]["real_time_factor"]) > 0
    for name, summary in files.items():
        assert (tmp_path / "int8" / name).stat().st_size == summary["size"]["quantized_bytes"]
        assert summary["size"]["integer_weight_share"] == 1
        assert min(output["sqnr_db"] for output in summary["outputs"].values()) > 20
        assert summary["samples"]["held_out"] == ("decoder" in name)
    assert done.json["generation"]["identical"] == done.json["generation"]["samples"] == 2
    assert "one model" in cli("quantize", "float", "-o", "one.onnx", "--data", "clips").err


@needs_runtime(23)
def test_a_speech_model_is_judged_by_its_text(tmp_path):
    folder = speech_folder(tmp_path / "float")
    for name in ("decoder_model", "decoder_with_past_model"):
        (folder / f"onnx/{name}.onnx").unlink()
    clips = write_clips(tmp_path / "clips", 8)
    summary = bittrue.quantize(folder, eval=clips, weights="int2", activations="float", effort="fast").summary
    assert (summary.verdict != "good", summary.outputs["generated text"].metric.value > 0.15) == (True, True)
    assert "'generated text' " in summary.verdict_reason


def test_only_picks_models_by_a_pattern(cli, tmp_path):
    speech_folder(tmp_path / "float")
    common = "quantize", "float", "-o", "int8", "--activations", "dynamic", "--json"
    assert [*cli(*common, "--only", "encoder*").json["files"]] == ["onnx/encoder_model.onnx"]
    assert "Choose from onnx/decoder_model.onnx" in cli(*common, "--only", "vocoder").json["error"]
    single = cli("quantize", "float/onnx/encoder_model.onnx", "-o", "one.onnx", "--activations", "float", "--only", "a")
    assert (single.status, "--only is for a Hub name or a folder" in single.err) == (2, True)


def test_a_stopped_run_goes_on_after_its_finished_models(cli, tmp_path, monkeypatch):
    speech_folder(tmp_path / "float")
    command = "quantize", "float", "--data", write_clips(tmp_path / "clips"), *FAST, "-o"
    module, begun = sys.modules["bittrue._api.quantize"], []
    quantize_job = module.quantize_job

    def stopping(job, **options):
        begun.append(job.source.name)
        if len(begun) == 2:
            raise KeyboardInterrupt
        return quantize_job(job, **options)

    monkeypatch.setattr(module, "quantize_job", stopping)
    assert cli(*command, "int8").status == 130
    assert cli(*command, "int8").status == 0
    assert begun[2:] == begun[1:2]
    assert not (tmp_path / "int8.unfinished").exists()
    assert cli(*command, "afresh").status == 0
    assert files_in(tmp_path / "int8/onnx") == files_in(tmp_path / "afresh/onnx")


def test_finished_models_are_not_taken_for_other_settings_or_samples(tmp_path):
    folder, clips = speech_folder(tmp_path / "float"), write_clips(tmp_path / "clips")
    for data, weights_format in ((clips, "int8"), (clips, "int8"), (clips, "int7"), (clips / "[1-5].wav", "int8")):
        bittrue.quantize(folder, data, weights=weights_format, effort="fast", workdir=tmp_path / "work")
    assert len([*(tmp_path / "work").iterdir()]) == 3 * 2


def test_a_piper_voice_reads_sentences_and_the_report_plays_it(tmp_path):
    folder = piper_folder(tmp_path / "voice")
    (tmp_path / "s.txt").write_text("\n".join(f"It is {number} degrees outside." for number in range(20)))
    result = bittrue.quantize(folder, tmp_path / "s.txt", effort="fast", report=tmp_path / "r.html")
    assert result.summary.outputs["output"].task == "audio"
    played = re.findall(r'<audio controls src="data:audio/wav;base64,([^"]+)', (tmp_path / "r.html").read_text())
    (before, rate), (after, _) = (soundfile.read(io.BytesIO(base64.b64decode(one))) for one in played[:2])
    assert rate == 22050
    assert 20 < sqnr(before, after) < 80
    result.export(tmp_path / "out")
    voice = pytest.importorskip("piper").PiperVoice.load(tmp_path / "out/voice.onnx")
    assert sum(len(chunk.audio_float_array) for chunk in voice.synthesize("Hello.")) > 0

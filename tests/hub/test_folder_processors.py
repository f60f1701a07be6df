"""A folder's samples are those that transformers gives the model in the user's own pipeline."""

import json
import socket

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from support import build, session, sqnr, weights
from tiny_folders import WORDS, text_encoder, write_clips, write_folder

import bittrue
from bittrue._data.decoders.geometry import placement
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._hub.folder import configuration
from bittrue._hub.folder.model_folder import open_folder
from bittrue._hub.generation.greedy import Generation, next_token
from bittrue._hub.samples.model_data import feed_models
from bittrue._support.process.progress import Progress

SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "EfficientNet": {"size": SQUARE, "rescale_offset": True, "include_top": True},
    "Levit": {"size": {"shortest_edge": 32}, "crop_size": SQUARE},
    "Sam": {"size": {"longest_edge": 32}, "pad_size": SQUARE},
    "Owlv2": {"size": SQUARE},
    "Donut": {"size": {"height": 48, "width": 32}, "do_align_long_axis": True},
    "Detr": {"size": {"shortest_edge": 32, "longest_edge": 40}},
    "Yolos": {"size": {"shortest_edge": 32, "longest_edge": 64}},
    "DPT": {"size": SQUARE, "keep_aspect_ratio": True, "ensure_multiple_of": 14},
    "MobileViT": {"size": {"shortest_edge": 40}, "crop_size": SQUARE},
}
PIXELS = ModelInput("pixel_values", np.dtype(np.float32), ("batch", 3, None, None))
TOKENS = ModelInput("input_ids", np.dtype(np.int64), ("batch", None))


@pytest.fixture
def pictures(tmp_path, rng):
    (tmp_path / "pictures").mkdir()
    for number in range(4):
        pixels = rng.integers(0, 256, (60, 90, 3) if number % 2 else (70, 50, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"pictures/{number}.png")
    return tmp_path / "pictures"


def image_folder(tmp_path, kind, **settings):
    model = build(
        "(float[1,3,H,W] pixel_values) => (float[1,8,H,W] y) { y = Conv(pixel_values, w) }", w=weights(8, 3, 1, 1)
    )
    stated = {"image_processor_type": f"{kind}ImageProcessor", **PROCESSORS.get(kind, {}), **settings}
    return write_folder(tmp_path / "float", {"model.onnx": model}, preprocessor_config=stated)


def feeding(folder, inputs, data, **options):
    opened = open_folder(folder, Progress())
    return feed_models(opened, {"model.onnx": inputs}, (data, None), options, 0, Progress())[0]["model.onnx"]


def processed(folder, picture, **settings):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **settings)
    return processor(images=Image.open(picture), return_tensors="np")


@pytest.mark.parametrize("kind", PROCESSORS)
def test_pictures_are_those_of_the_folders_processor(kind, pictures, tmp_path):
    folder = image_folder(tmp_path, kind)
    column = feeding(folder, [PIXELS], pictures).data.columns["pixel_values"]
    for row in range(2):
        np.testing.assert_array_equal(column.read(row), processed(folder, pictures / f"{row}.png")["pixel_values"][0])


@pytest.mark.parametrize("nested", [False, True])
def test_the_told_error_is_the_one_in_the_users_pipeline(nested, pictures, tmp_path):
    folder = image_folder(tmp_path, "EfficientNet")
    feeds = [dict(processed(folder, picture)) for picture in sorted(pictures.iterdir())]
    if nested:  # as transformers 5 saves it
        stated = json.loads((folder / "preprocessor_config.json").read_text())
        (folder / "preprocessor_config.json").unlink()
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": stated}))
    result = bittrue.quantize(folder, pictures, eval=pictures, effort="fast")
    result.export(tmp_path / "out")
    sessions = [session((one / "model.onnx").read_bytes()) for one in (folder, tmp_path / "out")]
    real = sqnr(*(np.concatenate([one.run(None, feed)[0] for feed in feeds]) for one in sessions))
    assert real > 30
    assert result.summary.outputs["y"].sqnr_db == pytest.approx(real, abs=0.1)


@pytest.mark.parametrize("form", ["arguments", "dict"])
def test_every_output_is_fed_also_beside_other_sources(form, pictures, tmp_path):
    folder = image_folder(tmp_path, "Detr", pad_size={"height": 48, "width": 48})
    inputs = [PIXELS, ModelInput("pixel_mask", np.dtype(np.int64), ("batch", None, None)), TOKENS]
    (texts := tmp_path / "texts.txt").write_text("w0 w1\n" * 4)
    data = {"pixel_values": pictures, "input_ids": texts} if form == "dict" else [f"pixel_values={pictures}", texts]
    columns, wanted = feeding(folder, inputs, data).data.columns, processed(folder, pictures / "1.png")
    assert 0 < wanted["pixel_mask"].mean() < 1
    for name in ("pixel_values", "pixel_mask"):
        np.testing.assert_array_equal(columns[name].read(1), wanted[name][0])
    assert columns["input_ids"].read(0).tolist() == [2, 5, 6, 3]


def test_a_mask_of_a_fixed_size_is_all_ones(pictures, tmp_path):
    inputs = [PIXELS, ModelInput("pixel_mask", np.dtype(np.int64), ("batch", 64, 64))]
    mask = feeding(image_folder(tmp_path, "Detr"), inputs, pictures).data.columns["pixel_mask"].read(0)
    np.testing.assert_array_equal(mask, np.ones((64, 64)))


def test_the_users_numbers_replace_the_processors(pictures, tmp_path):
    folder = image_folder(tmp_path, "Sam")
    fed = feeding(folder, [PIXELS], pictures, std=0.5, divisor=128)
    wanted = processed(folder, pictures / "0.png", image_std=[0.5] * 3, rescale_factor=1 / 128)["pixel_values"][0]
    np.testing.assert_allclose(fed.data.columns["pixel_values"].read(0), wanted, atol=1e-6)
    assert not {"std", "divisor"} & fed.options.keys()


@pytest.mark.parametrize("kind", ["Sam", "Owlv2", "Donut", "Detr"])
def test_the_users_size_replaces_the_processors(kind, pictures, tmp_path):
    folder = image_folder(tmp_path, kind, image_mean=[0.5] * 3, image_std=[0.25] * 3)
    found = feeding(folder, [PIXELS], pictures, size="20x24").data.columns["pixel_values"].read(0)
    pixels = np.asarray(Image.open(pictures / "0.png").resize((24, 20), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(found, (np.moveaxis(pixels, -1, 0) / 255 - 0.5) / 0.25, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("EfficientNet", (32, 32, 0, 0)),
        ("Sam", (16, 32, 0, 0)),
        ("Owlv2", (16, 32, 0, 0)),
        ("MobileViT", (40, 80, -4, -24)),
    ],
)
def test_labels_go_where_the_processor_puts_the_picture(kind, wanted, pictures, tmp_path):
    options = feeding(image_folder(tmp_path, kind), [PIXELS], pictures).options
    assert placement(100, 200, (32, 32), Preprocessing.parse(**options))[:4] == wanted


def test_labels_are_refused_where_the_processor_turns_pictures(pictures, tmp_path):
    with pytest.raises(bittrue.InputError, match="boxes and masks"):
        feeding(image_folder(tmp_path, "Donut"), [PIXELS], pictures, labels=tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("ViT", {"auto_map": {"AutoImageProcessor": "custom.Own"}}, "custom code custom.Own"),
        ("Unheard", {}, "Unheard|Unrecognized"),
        ("ViT", {"size": {"height": 10**6, "width": 10**6}}, "longest side"),
        ("ViT", {"image_mean": [1, 2]}, "fails on"),
        ("OneFormer", {"class_info_file": "absent.json", "repo_path": "owner/name"}, "Cannot load"),
    ],
)
def test_a_processor_that_cannot_run_is_refused_without_code_or_network(
    kind, settings, cause, pictures, tmp_path, monkeypatch
):
    folder, lookups = image_folder(tmp_path, kind, **settings), []
    (folder / "config.json").write_text('{"model_type": "vit"}')
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: lookups.append(host) or [])
    with pytest.raises(bittrue.InputError, match=cause):
        feeding(folder, [PIXELS], pictures)
    assert not lookups
    assert not (tmp_path / "executed").exists()


def test_a_full_set_of_options_needs_no_processor(pictures, tmp_path):
    folder, options = image_folder(tmp_path, "Unheard"), {"size": 16, "divisor": 255, "mean": 0.5, "std": 0.5}
    fed = feeding(folder, [PIXELS], pictures, **options)
    assert fed.options == options
    assert fed.data.columns["pixel_values"].read(0).shape == (3, 16, 16)


@pytest.mark.parametrize(
    ("kind", "settings", "shape"),
    [
        ("Whisper", {"chunk_length": 1}, (80, 100)),
        ("Wav2Vec2", {}, (None,)),
        ("AST", {"max_length": 64, "num_mel_bins": 32}, (64, 32)),
        ("SeamlessM4T", {}, (None, 160)),
    ],
)
def test_sound_is_that_of_the_folders_extractor(kind, settings, shape, tmp_path):
    extractor = getattr(transformers, f"{kind}FeatureExtractor")(**settings)
    stated = {"feature_extractor": json.loads(extractor.to_json_string())}
    folder = write_folder(tmp_path / "float", {"model.onnx": text_encoder()}, processor_config=stated)
    inputs = [ModelInput(extractor.model_input_names[0], np.dtype(np.float32), ("batch", *shape))]
    inputs += [ModelInput("attention_mask", np.dtype(np.int64), ("batch", None))] * (kind != "AST")
    columns = feeding(folder, inputs, write_clips(tmp_path / "clips")).data.columns
    wave = soundfile.read(tmp_path / "clips/1.wav", dtype="float32")[0]
    wanted = extractor(wave, sampling_rate=16000, return_attention_mask=True, return_tensors="np")
    for one in inputs:
        np.testing.assert_allclose(columns[one.name].read(1), wanted[one.name][0], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "text", "wanted"),
    [
        ({"tokenizer_class": "BertTokenizer", "strip_accents": False}, "wé", [2, 1, 3, 0]),
        ({"tokenizer_class": "BertTokenizer", "cls_token": "w0", "pad_token": "w2"}, "w1", [5, 6, 3, 7]),
    ],
)
def test_texts_follow_the_tokenizers_settings(settings, text, wanted, tmp_path):
    folder = write_folder(tmp_path / "float", {"model.onnx": text_encoder()}, tokenizer_config=settings)
    (folder / "vocab.txt").write_text("\n".join([*WORDS, "we"]))
    (tmp_path / "texts.txt").write_text(text, encoding="utf-8")
    inputs = [ModelInput("input_ids", np.dtype(np.int64), ("batch", 4))]
    assert feeding(folder, inputs, tmp_path / "texts.txt").data.columns["input_ids"].read(0).tolist() == wanted


def generation_settings(tmp_path, stated):
    folder = write_folder(tmp_path, {"model.onnx": text_encoder()}, generation_config=stated)
    return configuration.generation_settings(open_folder(folder, Progress()))


@pytest.mark.parametrize(
    "stated",
    [
        {"no_repeat_ngram_size": 2, "min_length": 9},
        {"repetition_penalty": 3.0, "min_new_tokens": 12},
        {"bad_words_ids": [[4], [3, 3], [5, 5]], "suppress_tokens": [6], "min_new_tokens": 5},
        {"begin_suppress_tokens": [2, 3, 4, 5, 6], "min_new_tokens": 2},
    ],
)
def test_tokens_are_picked_as_by_transformers(stated, tmp_path):
    torch.manual_seed(0)
    stated = {**stated, "eos_token_id": 1, "pad_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)).eval()
    settings = generation_settings(tmp_path, stated)
    for first in range(2, 8):
        config = transformers.GenerationConfig(
            **stated, max_new_tokens=14, output_logits=True, return_dict_in_generate=True
        )
        wanted, run = (
            model.generate(torch.tensor([[2, first]]), generation_config=config),
            Generation([2, first], 2, {}),
        )
        for scores in wanted.logits:
            run.tokens.append(next_token(scores[0].numpy(), run, settings))
        assert run.tokens == wanted.sequences[0].tolist()


@pytest.mark.parametrize(
    ("stated", "start", "after_language"),
    [
        ({"forced_decoder_ids": [[1, None], [2, 10]]}, (2,), (10, 11)),
        ({"forced_decoder_ids": [[1, 8], [2, 9], [3, 11]]}, (2, 8, 9, 11), ()),
        ({"forced_decoder_ids": [[1, None], [2, 9]], "language": "french", "task": "translate"}, (2, 8, 10, 11), ()),
        ({"language": "<|en|>"}, (2, 7, 9, 11), ()),
    ],
)
def test_whisper_starts_with_the_stated_language_and_task(stated, start, after_language, tmp_path):
    whisper = {"decoder_start_token_id": 2, "no_timestamps_token_id": 11, "lang_to_id": {"<|en|>": 7, "<|fr|>": 8}}
    settings = generation_settings(tmp_path, whisper | {"task_to_id": {"transcribe": 9, "translate": 10}} | stated)
    assert (settings.start, settings.after_language) == (start, after_language)
    assert settings.languages == ((7, 8) if after_language else ())


def test_run_prepares_pictures_with_the_processor_of_a_result(pictures, tmp_path):
    folder, picture = image_folder(tmp_path, "Levit"), pictures / "1.png"
    result = bittrue.quantize(folder, pictures, effort="fast")
    (wanted,) = session(folder / "model.onnx").run(None, dict(processed(folder, picture)))
    for options in ({}, result.summary.preprocessing):
        assert sqnr(wanted, bittrue.run(result, picture, **options)["y"]) > 30

"""Tiny stand-ins for the files that the manual's examples read. The fixture `project` has model.onnx and data.npz."""

import json

import gguf_models
import numpy as np
import onnx
import soundfile
from PIL import Image
from support import build, normal, outputs, small_cnn, weights
from task_cases import tiny_detector
from tiny_folders import piper_folder, speech_folder, text_encoder, write_clips, write_folder

import bittrue

_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "is", "good", "bad", "very", "not"]


def _images(folder, count=24):
    folder.mkdir(parents=True)
    for index, pixels in enumerate(np.random.default_rng(count).integers(0, 256, (count, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")


def _class_folders(folder):
    for label in range(5):
        _images(folder / str(label), label + 1)


def _labelled_arrays(path):
    x = normal(16, 3, 8, 8)
    np.savez(path, x=x, y=outputs(small_cnn(), x)[0].argmax(axis=1))


def _encoder(path):
    text = """(int64[N,T] input_ids) => (float[N,2] logits) {
        e = Gather(words, input_ids)
        h = MatMul(e, up)
        t = Tanh(h)
        m = ReduceMean<axes=[1], keepdims=0>(t)
        logits = MatMul(m, head)
    }"""
    onnx.save(build(text, words=weights(len(_WORDS), 64), up=weights(64, 64), head=weights(64, 2)), path)


def _tokenizer(folder):
    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(_WORDS))


def _sentences(path):
    path.write_text("\n".join(" ".join(row) for row in np.random.default_rng(0).choice(_WORDS[5:], (24, 6))))


def _detector(path):
    onnx.save(tiny_detector(), path)


def _boxes(folder):
    folder.mkdir()
    (folder / "0.txt").write_text("0 0.25 0.4 0.4 0.25")


def _keyword_model(path):
    onnx.save(build("(float[N,49,10] x) => (float[N,4] y) { f = Flatten(x) y = Gemm(f, w) }", w=weights(490, 4)), path)


def _words(folder):
    folder.mkdir()
    for index, noise in enumerate(normal(24, 16000)):
        soundfile.write(folder / f"{index}.wav", 0.5 * np.sin(np.arange(16000) * index / 20) + noise / 50, 16000)


def _autoencoder(path):
    text = """(float[N,132] x) => (float[N,1] score) {
        h = Gemm(x, down) r = Gemm(h, up) d = Sub(x, r) s = Mul(d, d) score = ReduceMean<axes=[1]>(s)
    }"""
    onnx.save(build(text, down=weights(132, 8), up=weights(132, 8).T), path)


def _float_tflite(path):
    bittrue.quantize(small_cnn(), target="litert", weights="float", activations="float").export(path)


_MAKERS = {
    "float.gguf": gguf_models.write_model,
    "text.txt": lambda path: path.write_text(gguf_models.text(1500)),
    "chats.jsonl": lambda path: path.write_text(json.dumps({"messages": [{"role": "user", "content": "the model"}]})),
    "keras.tflite": _float_tflite,
    "kws.onnx": _keyword_model,
    "words/": _words,
    "autoencoder.onnx": _autoencoder,
    "healthy.npy": lambda path: np.save(path, normal(100, 256)),
    "yolox.onnx": _detector,
    "photos/": _images,
    "boxes/": _boxes,
    "images/": _images,
    "validation/": _class_folders,
    "validation.npz": _labelled_arrays,
    "bert.onnx": _encoder,
    "minilm/": lambda folder: write_folder(folder, {"onnx/model.onnx": text_encoder()}),
    "smollm/": lambda folder: write_folder(folder, {"model.onnx": text_encoder()}),
    "whisper/": speech_folder,
    "voice/": piper_folder,
    "clips/": lambda folder: write_clips(folder, 3),
    "bert/": _tokenizer,
    "sentences.txt": _sentences,
}


def make_files_named_in(text, folder):
    for name, make in _MAKERS.items():
        if name in text:
            make(folder / name)

"""Tiny models in the layouts of Hugging Face's exporters."""

import json

import numpy as np
import onnx
import soundfile
from onnx import helper
from support import build, weights

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(295))]
WIDTH = 64


def write_folder(folder, models, **configurations):
    """`models` are by relative path, and each keyword is a JSON file."""
    for name, model in models.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / name)
    for name, content in configurations.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


def write_texts(path, count=24, length=10):
    path.write_text("\n".join(map(" ".join, np.random.default_rng(count).choice(WORDS[5:], (count, length)))))
    return path


def write_clips(folder, count=6, rate=16000):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        rng, times = np.random.default_rng(number), np.arange(rate // 2 + 500 * number) / rate
        wave = np.sin(2 * np.pi * rng.uniform(200, 3000) * times) / 3 + rng.normal(size=len(times)) / 50
        soundfile.write(folder / f"{number}.wav", wave, rate, "FLOAT")
    return folder


def text_encoder(positions=16):
    return build(
        """(int64[batch,length] input_ids, int64[batch,length] attention_mask)
            => (float[batch,length,64] last_hidden_state) {
            size = Shape<start=1>(input_ids)
            count = Squeeze(size)
            places = Range(zero, count, one)
            w = Gather(words, input_ids)
            p = Gather(position_table, places)
            e = Add(w, p)
            [up] h = MatMul(e, w0)
            t = Tanh(h)
            [down] last_hidden_state = MatMul(t, w1)
        }""",
        zero=0,
        one=1,
        words=weights(len(WORDS), WIDTH) * 12,
        position_table=weights(positions, WIDTH),
        w0=weights(WIDTH, WIDTH),
        w1=weights(WIDTH, WIDTH, seed=1),
    )


def speech_encoder():
    return build(
        """(float[batch,8,100] input_features) => (float[batch,100,128] last_hidden_state) {
            t = Transpose<perm=[0,2,1]>(input_features)
            h = MatMul(t, w0)
            r = Tanh(h)
            last_hidden_state = MatMul(r, w1)
        }""",
        w0=weights(8, WIDTH),
        w1=weights(WIDTH, 128),
    )


_INPUTS = "int64[batch,length] input_ids, float[batch,frames,128] encoder_hidden_states"
_CACHES = "float[batch,past,128] past_self, float[batch,frames,128] past_cross"
_OUTPUTS = "float[batch,length,600] logits, float[batch,total,128] present_self, float[batch,kept,128] present_cross"


def _decoding(cached, suffix=""):
    """With a cache, the encoder's part is not computed again, and its output is empty, as Optimum has it."""
    own = "Concat<axis=1>(past_self, k#)" if cached else "Identity(k#)"
    cross = "Identity(past_cross)" if cached else "MatMul(encoder_hidden_states, w_cross)"
    kept = "Slice(c#, zero, zero, one)" if cached else "Identity(c#)"
    return f"""
        x# = Gather(table, input_ids)
        k# = MatMul(x#, w_self)
        present_self# = {own}
        c# = {cross}
        present_cross# = {kept}
        all# = Concat<axis=1>(present_self#, c#)
        t# = Transpose<perm=[0,2,1]>(all#)
        s# = MatMul(x#, t#)
        p# = Softmax(s#)
        a# = MatMul(p#, all#)
        o# = MatMul(a#, w_out)
        logits# = MatMul(o#, head)
    """.replace("#", suffix)


def decoders():
    """One without a cache, one with, and both merged. The head is the table of words, transposed."""
    table = weights(600, 128) * 8
    constants = {"table": table, "head": table.T, "zero": [0], "one": [1]}
    constants |= {name: weights(128, 128, seed=at) for at, name in enumerate(("w_self", "w_cross", "w_out"))}

    def branch(cached, suffix):
        results = "float logits#, float present_self#, float present_cross#".replace("#", suffix)
        return f"body{suffix} () => ({results}) {{{_decoding(cached, suffix)}}}"

    merged = build(
        f"""({_INPUTS}, {_CACHES}, bool[1] use_cache_branch) => ({_OUTPUTS}) {{
            logits, present_self, present_cross = If<
                then_branch={branch(True, "_a")}, else_branch={branch(False, "_b")}
            >(use_cache_branch)
        }}""",
        **constants,
    )
    for body in merged.graph.node[0].attribute:
        for output in body.g.output:
            output.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return {
        "decoder_model.onnx": build(f"({_INPUTS}) => ({_OUTPUTS}) {{{_decoding(False)}}}", **constants),
        "decoder_with_past_model.onnx": build(
            f"(int64[batch,1] input_ids, {_CACHES}) => ({_OUTPUTS}) {{{_decoding(True)}}}", **constants
        ),
        "decoder_model_merged.onnx": merged,
    }


def speech_folder(folder):
    return write_folder(
        folder,
        {f"onnx/{name}": model for name, model in {"encoder_model.onnx": speech_encoder(), **decoders()}.items()},
        config={"decoder_start_token_id": 2, "eos_token_id": 3, "max_target_positions": 12},
        generation_config={"lang_to_id": {"<|en|>": 7, "<|fr|>": 8}, "task_to_id": {"transcribe": 9}},
        preprocessor_config={"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1, "feature_size": 8},
    )


def piper_folder(folder):
    """A voice that gives 512 samples for each phoneme."""
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    model = build(
        """(int64[batch,phonemes] input, int64[batch] input_lengths, float[3] scales)
            => (float[batch,1,1,time] output) {
            e = Gather(table, input)
            h = MatMul(e, w)
            t = Tanh(h)
            output = Reshape(t, shape)
        }""",
        table=weights(256, WIDTH) * 4,
        w=weights(WIDTH, 512),
        shape=[1, 1, 1, -1],
    )
    settings = {"audio": {"sample_rate": 22050}, "espeak": {"voice": "en-us"}, "num_symbols": 256, "num_speakers": 1}
    write_folder(folder, {"voice.onnx": model}, **{"voice.onnx": settings | {"phoneme_id_map": DEFAULT_PHONEME_ID_MAP}})
    return folder


def safetensors_folder(folder, architecture, dtype=None):
    """A random model of transformers, with the files that prepare its samples."""
    import torch
    import transformers

    words, tokens = {"vocab_size": len(WORDS)}, {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    mlp, start = {"intermediate_size": 96}, {"decoder_start_token_id": 2}
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}
    whisper = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in halves.items()}
    whisper |= {"d_model": WIDTH, "max_source_positions": 50, "max_target_positions": 32, "begin_suppress_tokens": []}
    kind = getattr(transformers, architecture)
    settings = {
        "bert": words | sizes | mlp,
        "vit": sizes | mlp | {"image_size": 32, "patch_size": 8},
        "gpt2": words | sizes | tokens,
        "llama": words | sizes | mlp | tokens | {"num_key_value_heads": 2},
        "t5": words | start | {"d_model": WIDTH, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4},
        "whisper": words | tokens | start | whisper,
    }[family := kind.config_class.model_type]
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval().to(dtype)
    model.save_pretrained(folder)
    if family == "vit":
        processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    elif family == "whisper":
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    else:
        write_folder(folder, {}, tokenizer_config={"tokenizer_class": "BertTokenizer"})
    return model

"""GGUF files beside those of llama-quantize, scored by llama.cpp's own programs, which must be on the PATH."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks.pages import Row
from benchmarks.processes import measure
from benchmarks.subjects import CACHE, CORPUS

NAME, TYPES = "HuggingFaceTB/SmolLM2-135M-Instruct", ("q4_k_m", "iq4_nl", "q4_0")
FOLDER, CALIBRATION_CHARACTERS = CACHE / "gguf", 64_000
WINDOWS = {"prose": 8, "reviews": 4, "code": 4}
_KEYS = {  # GGUF's, and those of config.json
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stdout


def fetched(file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(NAME, file))


def write_float(path: Path, config: dict, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """With SmolLM2's tokenizer, filled up to the model's vocabulary."""
    tokenizer, writer = json.loads(fetched("tokenizer.json").read_bytes()), gguf.GGUFWriter(path, "llama", True)
    for key, own in _KEYS.items():
        (writer.add_float32 if own in ("rms_norm_eps", "rope_theta") else writer.add_uint32)(
            f"llama.{key}", config[own]
        )
    tokens = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    control, numbers = {one["id"] for one in tokenizer["added_tokens"]}, range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens.get(number, f"[PAD{number}]") for number in numbers])
    writer.add_token_types([3 if number in control else 1 for number in numbers])
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    for name, values in tensors:
        writer.add_tensor(name, values.astype(np.float16 if values.ndim > 1 else np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def pretrained_tensors(config: dict) -> Iterator[tuple[str, np.ndarray]]:
    from safetensors.torch import load_file

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    size = config["hidden_size"] // config["num_attention_heads"]
    paired = np.arange(size).reshape(2, -1).T.ravel()  # llama.cpp has each rotated pair side by side
    for name, tensor in load_file(fetched("model.safetensors")).items():
        values = tensor.float().numpy()
        if re.search("[qk]_proj", name):
            values = values[(np.arange(0, len(values), size)[:, None] + paired).ravel()]
        yield names.get_name(name, (".weight",)), values


def prepare() -> None:
    if (FOLDER / "ready").exists():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    config = json.loads(fetched("config.json").read_bytes())
    write_float(FOLDER / "f16.gguf", config, pretrained_tensors(config))
    data = CORPUS / "data"
    texts = {
        "calibration": (data / "wikitext2/valid_head.txt").read_text()[:CALIBRATION_CHARACTERS],
        "prose": (data / "wikitext2/test.txt").read_text(),
        "reviews": re.sub(r"\t.*", "", (data / "sst2/dev.tsv").read_text().partition("\n")[2]),
        "code": Path(argparse.__file__).read_text(),
    }
    for kind, text in texts.items():
        (FOLDER / f"{kind}.txt").write_text(text)
    for kind, count in WINDOWS.items():
        source = ("-m", FOLDER / "f16.gguf", "-f", FOLDER / f"{kind}.txt", "--chunks", count, "-c", 512)
        llama("perplexity", *source, "--kl-divergence-base", FOLDER / f"{kind}.logits")
    started = time.perf_counter()
    llama(
        "imatrix", "-m", FOLDER / "f16.gguf", "-f", FOLDER / "calibration.txt", "-c", 512, "-o", FOLDER / "imatrix.gguf"
    )
    (FOLDER / "ready").write_text(str(time.perf_counter() - started))


def divergences(path: Path) -> dict[str, float]:
    def of(kind: str) -> float:
        printed = llama(
            "perplexity", "-m", path, "-c", 512, "--kl-divergence", "--kl-divergence-base", FOLDER / f"{kind}.logits"
        )
        return float(re.search(r"Mean +KLD: +([\d.]+)", printed)[1])

    return {kind: of(kind) for kind in WINDOWS}


def quantize_command(model: Path, written: Path, *options: object) -> list[str]:
    return [*map(str, (sys.executable, "-m", "bittrue", "quantize", model, "-o", written, *options))]


def beside_llama_quantize(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    prepare()
    model, written, peer = FOLDER / "f16.gguf", folder / "model.gguf", None
    commands = {
        "llama-quantize": [*map(str, ("llama-quantize", "--imatrix", FOLDER / "imatrix.gguf", model, written, name))],
        "Bittrue": quantize_command(model, written, "--weights", name, "--data", FOLDER / "calibration.txt"),
    }
    if name == TYPES[0]:
        commands["Bittrue, no text"] = quantize_command(model, written)
    for tool, command in commands.items():
        seconds, found = measure(command).seconds, divergences(written)
        speeds = json.loads(llama("bench", "-m", written, "-p", 128, "-n", 32, "-r", 3, "-t", 2, "-o", "json"))
        yield {
            "Type": "" if peer else f"`{name}`",
            "Tool": tool,
            **{
                f"KL, {kind}": f"{kl:.3f}" + (f" ({kl / peer[kind]:.2f}x)" if peer else "")
                for kind, kl in found.items()
            },
            "Bytes": f"{written.stat().st_size:,}",
            "Tokens/s, prefill and decoding": ", ".join(f"{one['avg_ts']:.0f}" for one in speeds),
            "Tool s": f"{seconds + (0 if peer else float((FOLDER / 'ready').read_text())):.0f}",
        }
        peer = peer or found


def generated_tensors(config: dict) -> Iterator[tuple[str, np.ndarray]]:
    rng, width, hidden = np.random.default_rng(0), config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    blocks = [f"blk.{block}" for block in range(config["num_hidden_layers"])]
    shapes = {f"{block}.{role}": shape for block in blocks for role, shape in shapes.items()}
    for name, shape in ({"token_embd": (config["vocab_size"], width)} | shapes).items():
        yield f"{name}.weight", rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
    for name in ("output_norm", *(f"{block}.{role}" for block in blocks for role in ("attn_norm", "ffn_norm"))):
        yield f"{name}.weight", np.ones(width)


def billion_weights(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    config = json.loads(fetched("config.json").read_bytes()) | _BILLION
    write_float(model := folder / "f16.gguf", config, generated_tensors(config))
    text, written = CORPUS / "data/wikitext2/valid_head.txt", folder / "model.gguf"
    cost = measure(quantize_command(model, written, "--weights", "q4_0", "--data", text))
    yield {
        "F16 MB": f"{model.stat().st_size / 1e6:.0f}",
        "Written MB": f"{written.stat().st_size / 1e6:.0f}",
        "Tool peak MB": f"{cost.peak_mb:.0f}",
    }

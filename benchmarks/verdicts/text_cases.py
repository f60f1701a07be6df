"""Language models, rerankers, taggers, translation and embeddings, against labels."""

import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks.scoring import open_session
from benchmarks.subjects import CACHE
from benchmarks.verdicts import text_data
from benchmarks.verdicts.case import DEFAULT_RUN, Case, formats
from benchmarks.verdicts.text_exports import exported

_SAMPLES, _CANDIDATES = 100, 5
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_DYNAMIC = formats("int8", "dynamic")
_INT8, _INT4, _INT3, _INT2 = (formats(f"int{bits}", "float") for bits in (8, 4, 3, 2))
Text = str | tuple[str, str]


def _tokenizer(source: Path):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def _runner(source: Path, model: Path) -> Callable[[Text], np.ndarray]:
    session, tokenizer = open_session(model), _tokenizer(source)

    def run(text: Text) -> np.ndarray:
        encoding = tokenizer.encode_batch([text])[0]
        feeds = {one.name: np.array([getattr(encoding, _FIELDS[one.name])]) for one in session.get_inputs()}
        return session.run(None, feeds)[0][0]

    return run


def _written(folder: Path, lines: Sequence[str]) -> Path:
    (path := folder / "samples.txt").write_text("\n".join(lines[:_SAMPLES]), encoding="utf-8")
    return path


def _bare(title: str, source: Path, data: Path, score: Callable, name: str, runs: tuple) -> Case:
    return Case(title, source / "model.onnx", data, score, name, runs, {"tokenizer": source})


def _language(folder: Path) -> Case:
    source = exported("distilbert/distilgpt2", "CausalLM")
    texts, tokenizer = text_data.paragraphs("test.txt", 24)[::20], _tokenizer(source)

    def score(model: Path) -> float:
        run, losses = _runner(source, model), []
        for text in texts:
            scores, following = run(text)[:-1], tokenizer.encode(text).ids[1:]
            scores -= scores.max(axis=1, keepdims=True)
            losses += [*np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(scores)), following]]
        return float(np.exp(np.mean(losses)))

    data = _written(folder, text_data.paragraphs("valid_head.txt", 24))
    case = _bare("DistilGPT2", source, data, score, "perplexity", (DEFAULT_RUN, _INT8, _INT4))
    return replace(case, lower_is_better=True)


def candidate_lists(name: str) -> list[list[tuple[str, str]]]:
    """For each query, its own passage and then others of the same article."""
    lists = []
    for _, found in groupby(text_data.sections(name), lambda section: section.article):
        if len(own := list(found)) >= _CANDIDATES:
            for at, section in enumerate(own):
                lists.append([(section.query, own[at - back].passage) for back in range(_CANDIDATES)])
    return lists


def _reranker(name: str, runs: tuple, every: int, folder: Path) -> Case:
    source, lists = exported(f"cross-encoder/{name}", "SequenceClassification"), candidate_lists("test.txt")[::every]

    def score(model: Path) -> float:
        run = _runner(source, model)
        scores = np.array([[run(pair)[0] for pair in pairs] for pairs in lists])
        return float(np.mean(2 / (1 + (scores > scores[:, :1]).sum(axis=1) + (scores >= scores[:, :1]).sum(axis=1))))

    some = candidate_lists("valid_head.txt")
    with (data := folder / "pairs.csv").open("w", encoding="utf-8", newline="") as stream:
        rows = [pair for pairs in some[:: len(some) * _CANDIDATES // _SAMPLES] for pair in pairs]
        csv.writer(stream).writerows([("query", "passage"), *rows[:_SAMPLES]])
    return _bare(name, source, data, score, "MRR", runs)


def _entities_in(source: Path, model: Path, texts: Sequence[str]) -> set[tuple]:
    """Each word has the tag of its first token."""
    run, tokenizer, found = _runner(source, model), _tokenizer(source), []
    names = json.loads((source / "config.json").read_bytes())["id2label"]
    for number, text in enumerate(texts):
        words, previous = tokenizer.encode(text).word_ids, "O"
        for at, best in enumerate(run(text).argmax(axis=1)):
            if words[at] is None or words[at] == words[at - 1]:
                continue
            if (tag := names[str(best)])[0] == "I" and previous[2:] == tag[2:]:
                found[-1][-1] = words[at]
            elif tag != "O":
                found.append([number, tag[2:], words[at], words[at]])
            previous = tag
    return set(map(tuple, found))


def _tagger(folder: Path) -> Case:
    """The labels are model-labelled, by the larger bert-base-NER."""
    source, texts = exported("dslim/distilbert-NER", "TokenClassification"), text_data.sentences("test.txt")[:400]
    if not (stored := CACHE / "text/entities.json").exists():
        teacher = exported("dslim/bert-base-NER", "TokenClassification")
        stored.write_text(json.dumps(sorted(_entities_in(teacher, teacher / "model.onnx", texts))))
    truth = set(map(tuple, json.loads(stored.read_bytes())))

    def score(model: Path) -> float:
        found = _entities_in(source, model, texts)
        return 2 * len(found & truth) / (len(found) + len(truth))

    data = _written(folder, text_data.sentences("valid_head.txt"))
    return _bare("DistilBERT NER", source, data, score, "F1", (_DYNAMIC, _INT4, _INT2))


def translated(source: Path, model: Path, texts: Sequence[str]) -> list[list[int]]:
    encoder, decoder = (open_session(model / f"{name}_model.onnx") for name in ("encoder", "decoder"))
    found = []
    for encoding in _tokenizer(source).encode_batch(texts):
        mask, tokens = np.ones((1, len(encoding)), np.int64), [0]
        (states,) = encoder.run(None, {"input_ids": np.array([encoding.ids]), "attention_mask": mask})
        context = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        while tokens[-1] != 1 and len(tokens) < 32:
            tokens.append(int(decoder.run(None, {"input_ids": np.array([tokens]), **context})[0][0, -1].argmax()))
        found.append(tokens)
    return found


def _translator(folder: Path) -> Case:
    from sacrebleu import corpus_chrf

    source = exported("google-t5/t5-small", "Seq2SeqLM")
    english, german = zip(*text_data.translations(), strict=True)
    texts = [f"translate English to German: {text}" for text in english]

    def score(model: Path) -> float:
        found = _tokenizer(source).decode_batch(translated(source, model, texts[_SAMPLES:]))
        return corpus_chrf(found, [german[_SAMPLES:]]).score / 100

    data, runs = _written(folder, texts), (DEFAULT_RUN, _INT4, _INT2)
    return Case("T5-small", source, data, score, "chrF", runs, written="t5")


def _embedder(name: str, prefixes: tuple[str, str], runs: tuple, folder: Path) -> Case:
    source = exported(name)

    def texts(file: str) -> list[str]:
        pairs = ((one.query, one.passage) for one in text_data.sections(file))
        return [prefix + text for pair in pairs for prefix, text in zip(prefixes, pair, strict=True)]

    def score(model: Path) -> float:
        run = _runner(source, model)
        vectors = np.array([run(text).mean(axis=0) for text in texts("test.txt")])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        similar = vectors[::2] @ vectors[1::2].T
        return float(np.mean(1 / (similar >= similar.diagonal()[:, None]).sum(axis=1)))

    return _bare(name.split("/")[1], source, _written(folder, texts("valid_head.txt")), score, "MRR", runs)


CASES = {
    "distilgpt2": _language,
    "tinybert-reranker": partial(_reranker, "ms-marco-TinyBERT-L2-v2", (DEFAULT_RUN, _INT4, _INT3, _INT2), 1),
    "minilm-reranker": partial(_reranker, "ms-marco-MiniLM-L6-v2", (DEFAULT_RUN, _INT4, _INT2), 2),
    "distilbert-ner": _tagger,
    "t5-small": _translator,
    "minilm-retrieval": partial(
        _embedder, "sentence-transformers/all-MiniLM-L6-v2", ("", ""), (_DYNAMIC, _INT4, _INT2)
    ),
    "e5-retrieval": partial(_embedder, "intfloat/e5-small-v2", ("query: ", "passage: "), (_DYNAMIC, _INT4, _INT2)),
}

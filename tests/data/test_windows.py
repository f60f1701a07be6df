"""Texts and chats become windows of tokens."""

import json
from dataclasses import replace

import pytest

from bittrue import InputError
from bittrue._data.decoders.windows import WindowReader

TEMPLATE = (
    "{{ bos_token }}{% for one in messages %}{% if one.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ one.role }}]{{ one.content }}{% endfor %}"
)
READER = WindowReader(lambda texts: [[*map(ord, one)] for one in texts], 64, (94,), TEMPLATE, {"bos_token": "^"})
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


def windows(folder, files, most=10, reader=READER):
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8")
    return ["".join(map(chr, one.tokens)) for one in reader.read([folder / name for name in files], most)]


def test_a_text_is_cut_across_its_lines_and_each_window_is_opened(tmp_path):
    text = "".join(f"line {at:03}\n" for at in range(19))
    assert windows(tmp_path, {"a.txt": text}) == [f"^{text[at : at + 63]}" for at in (0, 63, 126)]


def test_a_long_text_is_drawn_from_all_over_and_a_short_file_gets_its_share(tmp_path):
    found = windows(tmp_path, {"long.raw": "".join(letter * 50_000 for letter in "abcd"), "short.py": "z" * 63}, 9)
    assert (len(found), {one[1] for one in found}) == (9, {*"abcdz"})
    assert {*map(len, found)} == {64}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"messages": CHAT})),
        ("a.JSONL", "\n" + json.dumps({"Messages": [{"Role": "User", "Content": [{"text": "Hi"}]}, CHAT[1]]}) + "\n\n"),
        (
            "a.json",
            json.dumps([{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]}]),
        ),
        ("a.json", json.dumps(CHAT)),
        ("a.json", json.dumps([CHAT])),
    ],
)
def test_a_chat_goes_through_the_template(name, content, tmp_path):
    assert windows(tmp_path, {name: content}) == ["^[user]Hi[assistant]Yes?"]


def test_a_model_without_a_template_gets_chatml(tmp_path):
    found = windows(tmp_path, {"a.json": json.dumps(CHAT[:1])}, reader=replace(READER, chat_template=None))
    assert found == ["^<|im_start|>user\nHi<|im_end|>\n"]


def test_a_table_gives_only_its_texts(tmp_path):
    assert windows(tmp_path, {"a.csv": "Label;Text\n1;good\n\n0;bad\n"}) == ["^good\nbad\n"]


@pytest.mark.parametrize(
    ("files", "template", "told"),
    [
        ({"a.txt": " \n"}, TEMPLATE, "it is empty"),
        ({"a.json": json.dumps([{"role": "tool", "content": "1"}])}, TEMPLATE, "Chat 1 of .* template.*no tools"),
        ({"a.json": json.dumps(CHAT)}, "{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
    ],
)
def test_bad_text_is_refused_with_the_cause(files, template, told, tmp_path):
    with pytest.raises(InputError, match=told):
        windows(tmp_path, files, reader=replace(READER, chat_template=template))

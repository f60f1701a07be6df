"""A .pt2 file is read as data. The altered files here would create a marker file if their code ran."""

import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._export.serde.serialize import serialize

from bittrue import InputError
from bittrue._execution.session import Session
from bittrue._readers.models import read_model

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
TOUCH = "open('marker','w').close()"
PROGRAM, WEIGHTS, CONSTANTS = "models/model.json", "data/weights/", "data/constants/"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"my layer": nn.Linear(6, 6), "tied-1": nn.Linear(6, 6)})
        self.parts["tied-1"].weight = self.parts["my layer"].weight
        self.register_buffer("shift", torch.arange(12.0)[::2], persistent=False)
        self.gain = torch.full((6,), 2.0)

    def forward(self, x):
        y = self.parts["tied-1"](nn.functional.gelu(self.parts["my layer"](x), approximate="tanh"))
        with torch.no_grad():
            y = (y * self.gain + self.shift).clamp(min=-float("inf"))
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))
        return {"it's (all)": torch.cat([y, y]).reshape(x.shape[0] * 2, 2, 3)[: x.shape[0] // 2 + 1]}


class Marker:
    def __reduce__(self):
        return eval, (f"{TOUCH} or __import__('torch').zeros(4, 6)",)


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def exported():
    net = Net().eval()
    return net, torch.export.export(net, (X,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])


@pytest.fixture
def members(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(exported[1], "net.pt2")
    with zipfile.ZipFile("net.pt2") as archive:
        found = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(content) if name.endswith(".json") else content for name, content in found.items()}


def write(members, root="net/"):
    with zipfile.ZipFile("net.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(root + name, json.dumps(content) if isinstance(content, dict) else content)


def until_2_7(program, **changed):
    parts = vars(serialize(program)) | changed
    files = {"serialized_exported_program.json": parts.pop("exported_program"), "version": "8.8"}
    return files | {f"serialized_{name}.pt": content for name, content in parts.items()}


def assert_computes_the_module(net):
    session = Session(read_model("net.pt2").model)
    for x in (X, -X, torch.cat([X, X])):
        (found,) = session.run({"x": x.numpy()}).values()
        (wanted,) = net(x).values()
        np.testing.assert_allclose(found, wanted.detach(), atol=1e-5)


def test_an_ordinary_file_computes_what_its_module_does(exported, members):
    assert_computes_the_module(exported[0])


def test_the_format_of_pytorch_2_7_opens_unless_it_needs_code(exported, members):
    write(until_2_7(exported[1]), "")
    assert_computes_the_module(exported[0])
    for part in ("state_dict", "constants", "example_inputs"):
        write(until_2_7(exported[1], **{part: saved({"x": Marker()})}), "")
        with pytest.raises(InputError, match="--trust-code"):
            read_model("net.pt2")
    assert not Path("marker").exists()


def payload(folder, name, content):
    def alter(members):
        entry = {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}
        members[f"{folder}model_{folder.split('/')[1]}_config.json"]["config"]["extra"] = entry
        members[folder + name] = content

    return alter


def replacing(old, new):
    def alter(members):
        text = json.dumps(members[PROGRAM])
        assert old in text
        members[PROGRAM] = json.loads(text.replace(old, new))

    return alter


def signature(**fields):
    return lambda members: members[PROGRAM]["graph_module"]["module_call_graph"][0]["signature"].update(fields)


def tree(kind, context, *children):
    return {"type": kind, "context": context, "children_spec": children}


LEAF = tree(None, None)
ENUM = json.dumps([{"__enum__": True, "fqn": "marking:Kind", "name": "A"}])
FACTORY = {"default_factory_module": "marking", "default_factory_name": "Kind", "dict_context": ["a"]}
KEYWORDS = tree("builtins.tuple", "null", tree("builtins.tuple", "null"), tree("builtins.dict", f'["x={TOUCH}"]', LEAF))
ALTERED = {
    "example inputs": lambda members: members.update({"data/sample_inputs/model.pt": saved(((Marker(),), {}))}),
    "all weights": lambda members: members.update({f"{WEIGHTS}model.pt": saved({"x": Marker()})}),
    "all constants": lambda members: members.update({f"{CONSTANTS}model.pt": saved({"x": Marker()})}),
    "a weight": payload(WEIGHTS, "weight_9", saved(Marker())),
    "a constant": payload(CONSTANTS, "tensor_9", saved(Marker())),
    "an object": payload(CONSTANTS, "opaque_obj_0", pickle.dumps(Marker())),
    "a shape": replacing('"expr_str": "Symbol(', f'"expr_str": "{TOUCH} or Symbol('),
    "text in a shape": replacing('"expr_str": "Symbol(', f'"expr_str": "Max(\\"{TOUCH} or 1\\", 1) * Symbol('),
    "a function": replacing("torch.ops.aten.gelu.default", "torch.os.mkdir"),
    "a file operator": replacing("torch.ops.aten.gelu.default", "torch.ops.aten.from_file.default"),
    "an input's name": replacing('"name": "x"', f'"name": "x={TOUCH}"'),
    "a weight's name": replacing("my layer.bias", f'my layer\\"+str({TOUCH})+\\".bias'),
    "an argument's name": signature(forward_arg_names=[f"x={TOUCH}"]),
    "a keyword": signature(in_spec=json.dumps([1, KEYWORDS]), forward_arg_names=None),
    "an enum": signature(out_spec=json.dumps([1, tree("builtins.dict", ENUM, LEAF)])),
    "a factory": signature(out_spec=json.dumps([1, tree("collections.defaultdict", FACTORY, LEAF)])),
}


@pytest.mark.parametrize("part", ALTERED)
def test_a_file_that_could_run_code_is_refused(part, members, tmp_path, monkeypatch):
    Path("marking.py").write_text(TOUCH)
    monkeypatch.syspath_prepend(tmp_path)
    ALTERED[part](members)
    write(members)
    with pytest.raises(InputError, match="--trust-code"):
        read_model("net.pt2")
    assert not Path("marker").exists()
    assert "marking" not in sys.modules


def test_guards_libraries_and_other_programs_are_not_loaded(exported, members):
    members[PROGRAM]["guards_code"] = [f"{TOUCH} is None"]
    members |= {"models/other.json": members[PROGRAM], "data/sample_inputs/other.pt": saved(Marker())}
    write(members | {"data/aotinductor/model/model.so": b"no library"})
    assert_computes_the_module(exported[0])
    assert not Path("marker").exists()


def test_a_trusted_file_is_loaded_with_its_code(members):
    members["data/sample_inputs/model.pt"] = saved(((Marker(),), {}))
    write(members)
    assert [value.name for value in read_model("net.pt2", trust_code=True).model.graph.inputs] == ["x"]
    assert Path("marker").exists()

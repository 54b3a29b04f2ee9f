"""A .pt2 file loads without running code that it holds, or is refused."""

import io
import json
import os
import signal
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import normfuse
from normfuse import cli
from normfuse.frontends.torch import files

PROGRAM, INPUTS = "models/model.json", "data/sample_inputs/model.pt"
MARK = "__import__('os').mkdir('ran')"


class Marks:
    """Leaves a folder behind when it is unpickled."""

    def __reduce__(self):
        return os.makedirs, ("ran", 0o700, True)


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"fc-1": nn.Linear(4, 4), "norm (1)": nn.BatchNorm1d(4)})
        self.constant = torch.ones(4)

    def forward(self, x, *, mode):
        y = self.layers["norm (1)"](self.layers["fc-1"](x["rows"])) * self.constant
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return {"y (half)": torch.einsum("...i,...i->...", y, y)[: y.shape[0] // 2] * len(mode)}


@pytest.fixture(scope="module")
def ordinary():
    example = ({"rows": torch.randn(8, 4)},), {"mode": "fast"}
    sizes = {"x": {"rows": {0: Dim.AUTO}}, "mode": None}
    torch.export.save(
        torch.export.export(Ordinary().eval(), *example, dynamic_shapes=sizes), out := io.BytesIO()
    )
    with zipfile.ZipFile(out) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(parts):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in parts.items():
            archive.writestr(f"archive/{name}", content)


def pickled(value):
    torch.save(value, out := io.BytesIO())
    return out.getvalue()


def with_program(change):
    def changed(parts):
        change(program := json.loads(parts[PROGRAM]))
        return {PROGRAM: json.dumps(program)}

    return changed


def with_payload(kind, name):
    def changed(parts):
        config = json.loads(parts[path := f"data/{kind}/model_{kind}_config.json"])
        next(iter(config["config"].values())).update(use_pickle=True, path_name=name)
        return {path: json.dumps(config), f"data/{kind}/{name}": pickled(Marks())}

    return changed


def signature(program):
    return program["graph_module"]["module_call_graph"][0]["signature"]


def test_an_ordinary_file_loads(ordinary):
    write(ordinary)
    assert json.loads(ordinary[PROGRAM])["guards_code"]
    assert files.load("m.pt2").module()({"rows": torch.randn(6, 4)}, mode="fast")["y (half)"].shape == (3,)


ENUM = json.dumps([{"__enum__": True, "fqn": "a_module_nobody_has_imported:Kind", "name": "A"}])
TREE = json.dumps([1, {"type": "builtins.dict", "context": ENUM, "children_spec": []}])
CHANGES = {
    "inputs": lambda _: {INPUTS: pickled(((Marks(),), {}))},
    "old weights": lambda _: {"data/weights/model.pt": pickled({"w": Marks()})},
    "weight": with_payload("weights", "weight_99"),
    "constant": with_payload("constants", "tensor_99"),
    "object": with_payload("constants", "opaque_obj_0"),
    "library": lambda _: {"data/aotinductor/model/model.so": b""},
    "size": lambda parts: {PROGRAM: parts[PROGRAM].replace(b'"Symbol(', f'"{MARK} or Symbol('.encode())},
    "weight's name": lambda parts: {PROGRAM: parts[PROGRAM].replace(b"fc-1", b'fc\\" + \\"1')},
    "guard": with_program(lambda program: program["guards_code"].append(MARK)),
    "argument": with_program(lambda program: signature(program).update(forward_arg_names=[f"x={MARK}"])),
    "import": with_program(lambda program: signature(program).update(out_spec=TREE)),
    "operator": with_program(
        lambda p: p["graph_module"]["graph"]["nodes"][0].update(target="torch.os.mkdir")
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_holds_code_is_refused(ordinary, change):
    write(ordinary | CHANGES[change](ordinary))
    with pytest.raises(normfuse.NormfuseError, match="trust=True"):
        files.load("m.pt2")
    assert os.listdir() == ["m.pt2"]


def test_the_older_format_is_screened_too(ordinary):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        archive.writestr("version", "8.2")
        archive.writestr("serialized_exported_program.json", ordinary[PROGRAM])
        archive.writestr("serialized_state_dict.pt", pickled({"w": Marks()}))
    with pytest.raises(normfuse.NormfuseError, match="pickled objects in serialized_state_dict"):
        files.load("m.pt2")


def test_trust_loads_it_for_one_call(monkeypatch):
    program = torch.export.export(nn.LayerNorm(4), (x := torch.randn(2, 4),))
    x.note = Marks()
    program.example_inputs = ((x,), {})
    torch.export.save(program, "m.pt2")
    assert normfuse.inspect("m.pt2", trust=True).remarks
    assert Path("ran").exists()
    with pytest.raises(normfuse.NormfuseError, match="trust=True"):
        normfuse.verify("m.pt2", "m.pt2")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for command in ("verify m.pt2 m.pt2", "bench m.pt2 m.pt2 --seconds 0", "optimize m.pt2 -o out.pt2"):
        with pytest.raises(SystemExit, match="0"):
            cli.main([*command.split(), "--trust"])

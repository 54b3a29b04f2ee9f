import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from torch import nn

import normfuse
from normfuse.kernels.cuda import bundle

FOLDER = Path(__file__).parent / "1"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
X = torch.from_numpy(EXPECTED["x"])


def assert_same(found, name="y"):
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-5, atol=1e-5)


@torch.no_grad()
def test_a_saved_module():
    outputs = torch.load(FOLDER / "module.pt", weights_only=False)(X)
    assert list(outputs) == ["y", "total"]
    for name, output in outputs.items():
        assert_same(output, name)


@torch.no_grad()
def test_a_saved_graph_module():
    assert_same(torch.load(FOLDER / "graph_module.pt", weights_only=False)(X))


@torch.no_grad()
def test_a_program_with_kernels():
    assert_same(normfuse.optimize(FOLDER / "program.pt2").model.module()(X))


def test_an_onnx_model_with_kernels(tmp_path):
    normfuse.optimize(FOLDER / "cpu.onnx").save(tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(tmp_path / "model.ops.so"))
    assert_same(*ort.InferenceSession(FOLDER / "cpu.onnx", options).run(None, {"x": EXPECTED["x"]}))


def test_a_bundle_has_its_models_kernels(monkeypatch):
    monkeypatch.setattr(bundle, "_loaded", {})
    bundle.load(FOLDER / "bundle.zip")
    program = normfuse.optimize(FOLDER / "program.pt2", verify=False).model
    specs = list(bundle.specs_in(program))
    assert [spec.kind for spec in specs] == ["group", "layer"]
    assert all(
        bundle.find(bundle.Variant(spec, layout), 90) for spec in specs for layout in ("first", "last")
    )


def fields(document, path=""):
    if isinstance(document, dict):
        return {field for name, value in document.items() for field in fields(value, f"{path}/{name}")}
    if isinstance(document, list):
        return {path}.union(*(fields(item, path) for item in document))
    return {path}


def test_a_report_has_every_field_that_it_had():
    released = json.loads((FOLDER / "report.json").read_text())
    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8), nn.GroupNorm(2, 8)).eval()
    today = normfuse.optimize(model, X).report.to_dict()
    assert today["schema_version"] == released["schema_version"]
    assert fields(today) >= fields(released)

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn

import normfuse
from normfuse.kernels.cuda import bundle

FIRST, SECOND, THIRD = (Path(__file__).parent / name for name in "123")
EXPECTED = {folder: dict(np.load(folder / "expected.npz")) for folder in (FIRST, SECOND, THIRD)}
in_each_release = pytest.mark.parametrize("folder", EXPECTED, ids=lambda folder: folder.name)
from_the_second_on = pytest.mark.parametrize("folder", [SECOND, THIRD], ids=["2", "3"])


def example(folder):
    return torch.from_numpy(EXPECTED[folder]["x"])


def assert_same(found, folder, name="y"):
    np.testing.assert_allclose(found, EXPECTED[folder][name], rtol=1e-5, atol=1e-5)


def kernels_run_by(model, x):
    model(x)
    with torch.profiler.profile() as profile:
        model(x)
    return sum(event.name.startswith("normfuse::") for event in profile.events())


@torch.no_grad()
def test_a_saved_module_of_version_1():
    outputs = torch.load(FIRST / "module.pt", weights_only=False)(example(FIRST))
    assert list(outputs) == ["y", "total"]
    for name, output in outputs.items():
        assert_same(output, FIRST, name)
    assert_same(torch.load(FIRST / "graph_module.pt", weights_only=False)(example(FIRST)), FIRST)


@from_the_second_on
@pytest.mark.parametrize("name", ["module.pt", "graph_module.pt"])
@torch.no_grad()
def test_a_saved_module_is_still_optimized(folder, name):
    model = torch.load(folder / name, weights_only=False)
    assert_same(model(example(folder)), folder, "module")
    assert kernels_run_by(model, example(folder))


@from_the_second_on
@torch.no_grad()
def test_a_saved_float16_module_is_still_rescaled(folder):
    """A plain cast of this model overflows."""
    found = torch.load(folder / "float16_module.pt", weights_only=False)(example(folder).half())
    assert found.dtype == torch.float16
    np.testing.assert_allclose(found, EXPECTED[folder]["float16"], atol=0.02)


@in_each_release
@torch.no_grad()
def test_a_program_with_kernels(folder):
    assert_same(normfuse.optimize(folder / "program.pt2").model.module()(example(folder)), folder)


@in_each_release
def test_an_onnx_model_with_kernels(folder, tmp_path):
    normfuse.optimize(folder / "cpu.onnx").save(tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(tmp_path / "model.ops.so"))
    (found,) = ort.InferenceSession(folder / "cpu.onnx", options).run(None, {"x": EXPECTED[folder]["x"]})
    assert_same(found, folder)


@from_the_second_on
def test_a_cuda_model_runs_its_function_bodies(folder):
    (found,) = ort.InferenceSession(folder / "cuda.onnx").run(None, {"x": EXPECTED[folder]["x"]})
    assert_same(found, folder)


@pytest.mark.parametrize(
    ("folder", "kinds"),
    [(FIRST, "group layer"), (SECOND, "group rms rms"), (THIRD, "group rms rms")],
    ids=["1", "2", "3"],
)
def test_a_bundle_has_its_models_kernels(folder, kinds, monkeypatch):
    monkeypatch.setattr(bundle, "_loaded", {})
    bundle.load(folder / "bundle.zip")
    program = normfuse.optimize(folder / "program.pt2", verify=False).model
    specs = [replace(spec, pads=(), pad_mode="zeros") for spec in bundle.specs_in(program)]
    assert [spec.kind for spec in specs] == kinds.split()
    for spec in specs:
        layouts = ("last",) if spec.needs_rows else ("first", "last")
        assert all(bundle.find(bundle.Variant(spec, layout), 90) for layout in layouts)


def fields(document, path=""):
    if isinstance(document, dict):
        return {field for name, value in document.items() for field in fields(value, f"{path}/{name}")}
    if isinstance(document, list):
        return {path}.union(*(fields(item, path) for item in document))
    return {path}


@pytest.mark.parametrize(("folder", "dtype"), [(FIRST, None), (THIRD, "float16")], ids=["1", "3"])
@torch.no_grad()
def test_a_report_has_every_field_that_it_had(folder, dtype):
    released = json.loads((folder / "report.json").read_text())
    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8), nn.GroupNorm(2, 8)).eval()
    model[0].weight *= 1e6 if dtype else 1
    today = normfuse.optimize(model, example(folder), dtype=dtype).report.to_dict()
    assert today["schema_version"] == released["schema_version"]
    assert fields(today) >= fields(released)

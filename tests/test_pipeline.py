"""The public functions: what they take, what they give back and what they refuse."""

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import normfuse
from tests.passes.frontends import export, randomized

EXAMPLE = (torch.randn(2, 4, 5, 5),)


@pytest.fixture(scope="module")
def module():
    return randomized(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU(), nn.GroupNorm(2, 4)))


@pytest.fixture(scope="module")
def proto(module):
    return export(module, EXAMPLE)


def test_the_result_is_of_the_kind_that_came_in(module, proto, tmp_path):
    onnx.save(proto, tmp_path / "model.onnx")
    kinds = [
        (module, nn.Module, "cpu"),
        (torch.fx.symbolic_trace(module), torch.fx.GraphModule, "cpu"),
        (torch.export.export(module, EXAMPLE), torch.export.ExportedProgram, "portable"),
        (proto, onnx.ModelProto, "portable"),
        (ir.from_proto(proto), ir.Model, "portable"),
        (tmp_path / "model.onnx", onnx.ModelProto, "portable"),
    ]
    for model, kind, target in kinds:
        result = normfuse.optimize(model, EXAMPLE)
        assert isinstance(result.model, kind)
        assert result.report.target == target and result.report.verdict
        assert result.report.remarks[0].outcome == "folded"


def test_inspect_tells_what_optimize_does(proto):
    report = normfuse.inspect(proto)
    assert report.verdict is None
    assert report.remarks == normfuse.optimize(proto).report.remarks


def test_save_writes_the_model_as_the_user_has_changed_it(proto, tmp_path):
    result = normfuse.optimize(proto, verify=False)
    result.model.doc_string = "release 7"
    assert result.save(tmp_path / "out.onnx") == [tmp_path / "out.onnx"]
    assert onnx.load(tmp_path / "out.onnx").doc_string == "release 7"


def test_save_refuses_the_other_format(module, proto, tmp_path):
    for model, name in ((module, "out.onnx"), (proto, "out.pt2")):
        with pytest.raises(normfuse.NormfuseError, match=name):
            normfuse.optimize(model, EXAMPLE, verify=False).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_skip_that_names_nothing_is_noted(module):
    report = normfuse.inspect(module, EXAMPLE, skip=["1", "fuse", "no.such.layer"])
    assert [remark.reason for remark in report.remarks] == ["skipped", "skipped"]
    (note,) = (note for note in report.notes if "skipped" in note)
    assert "no.such.layer" in note


def test_bad_arguments_name_their_cause(module):
    for model, options, cause in [
        (module, {"target": "tpu"}, "no target 'tpu'"),
        (module, {"opset": 17}, "Only an ONNX model"),
        (module.state_dict(), {}, "is no model"),
        (None, {}, "is no model"),
    ]:
        with pytest.raises(normfuse.NormfuseError, match=cause):
            normfuse.optimize(model, EXAMPLE, **options)

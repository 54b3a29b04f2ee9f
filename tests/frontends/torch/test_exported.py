from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.export import Dim

import normfuse
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import files
from normfuse.modules.capture import capture
from tests.frontends.torch.models import Lambda, assert_agree, conv_block, needs_torchscript, optimized

IMAGES = torch.randn(2, 4, 6, 6)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = conv_block()
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.offset = torch.ones(1)
        self.eval()

    def forward(self, x, repeats, *, seen):
        self.total += 1
        seen.add_(1)
        y = self.block(x) * self.total + self.offset
        return {"y": torch.cond(y.sum() > 0, lambda v: v * repeats, lambda v: -v, (y,)), "repeats": repeats}


def test_a_program_keeps_its_shapes_state_and_structure(tmp_path):
    shapes = {"x": {0: Dim("batch", max=8)}, "repeats": None, "seen": None}
    program = torch.export.export(Streaming(), (IMAGES, 3), {"seen": torch.zeros(1)}, dynamic_shapes=shapes)
    result = optimized(program, {"seen": torch.zeros(1), "x": IMAGES.numpy()})
    assert result.range_constraints == program.range_constraints
    files.save(result, tmp_path / "a b.pt2")
    for ours in (result.module(), optimized(files.load(tmp_path / "a b.pt2")).module()):
        theirs = Streaming()
        theirs.load_state_dict(program.state_dict)
        seen, x = torch.zeros(1), torch.randn(5, 4, 6, 6)
        for _ in range(2):
            torch.testing.assert_close(ours(x, 3, seen=seen), theirs(x, 3, seen=seen))
        assert seen == 4
    assert program.constants["total"] == 0


def test_a_program_without_an_example_is_captured_from_its_declared_inputs():
    program = torch.export.export(conv_block(), (IMAGES,), dynamic_shapes=({0: Dim("batch")},))
    program.example_inputs = None
    assert capture(program).parts[0].inputs[0].shape == IMAGES.shape


def test_the_module_of_a_program_gives_a_graph_module():
    model = conv_block()
    result = optimized(torch.export.export(model, (IMAGES,)).module(), IMAGES)
    assert isinstance(result, torch.fx.GraphModule)
    assert_agree(result, model, IMAGES)


@pytest.mark.parametrize("prepare", [lambda model: model, torch.fx.symbolic_trace])
def test_a_saved_module_keeps_its_free_sizes(prepare, tmp_path):
    model = conv_block().to(memory_format=torch.channels_last)
    normfuse.optimize(prepare(model), IMAGES[:1], verify=False).save(tmp_path / "model.pt2")
    program = files.load(tmp_path / "model.pt2")
    assert_agree(program.module(), model, torch.randn(3, 4, 7, 9))
    assert len(program.state_dict) + len(program.constants) == 2


def test_memory_layout_does_not_tie_the_batch_size_of_a_saved_module(tmp_path):
    model = nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(36, 2, 8, batch_first=True)).eval()
    normfuse.optimize(model, IMAGES[:1], verify=False).save(tmp_path / "model.pt2")
    assert_agree(files.load(tmp_path / "model.pt2").module(), model, torch.randn(3, 4, 6, 6))


def test_python_state_is_not_frozen_into_a_file(tmp_path):
    def forward(self, x):
        self.steps += 1
        return self.block(x) * self.steps

    result = normfuse.optimize(Lambda(forward, block=conv_block(), steps=0), IMAGES, verify=False)
    with pytest.raises(NormfuseError, match="would freeze"):
        result.save(tmp_path / "model.pt2")


def test_a_result_that_the_format_cannot_describe_is_not_written(tmp_path):
    model = Lambda(lambda self, x: [SimpleNamespace(keys=x + 1)])
    with pytest.raises(NormfuseError, match="cannot describe a SimpleNamespace"):
        normfuse.optimize(model, IMAGES, verify=False).save(tmp_path / "model.pt2")


def test_a_model_in_parts_is_not_written(tmp_path):
    model = Lambda(lambda self, x: self.block(x) if x.sum() != 0 else x, block=conv_block())
    with pytest.raises(NormfuseError, match=r"torch\.save"):
        normfuse.optimize(model, IMAGES, verify=False).save(tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(b"PK\3\4 and no more"), "truncated"),
        (lambda path: torch.save(conv_block().state_dict(), path), "pickled checkpoint"),
        pytest.param(
            lambda path: torch.jit.script(conv_block()).save(path), "TorchScript", marks=needs_torchscript
        ),
    ],
)
def test_other_files_are_refused(write, message, tmp_path):
    write(tmp_path / "model.pt2")
    with pytest.raises(NormfuseError, match=message):
        files.load(tmp_path / "model.pt2")


def test_no_map_crosses_a_squeeze_that_may_drop_a_free_axis():
    weight = nn.Parameter(torch.randn(4, 1))
    model = Lambda(
        lambda self, x: self.conv(x).squeeze(-1) * self.weight, conv=nn.Conv1d(4, 4, 1), weight=weight
    )
    program = torch.export.export(model, (torch.randn(4, 4, 5),), dynamic_shapes=[({2: Dim.AUTO},)])
    result = normfuse.optimize(program, verify=False).model
    assert_agree(model, result.module(), torch.randn(4, 4, 1))

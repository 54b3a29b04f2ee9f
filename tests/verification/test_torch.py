import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from normfuse.errors import NormfuseError
from normfuse.modules.capture import capture
from normfuse.passes.regions import Port, Region
from normfuse.verification import check_regions, compare_outputs, verify


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x, extras=None):
        return self.function(x) if extras is None else self.function(x, extras)


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator) / 2
            tensor.copy_(values.exp() if "var" in name else values)
    return module.eval()


def fold_pair(dtype=torch.float32):
    a = randomized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())).to(dtype)
    wide = copy.deepcopy(a).double()
    return a, nn.Sequential(fuse_conv_bn_eval(wide[0], wide[1]), nn.ReLU()).to(dtype).eval()


def example(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_fold_is_equivalent_and_a_lost_bias_is_not(dtype):
    a, b = fold_pair(dtype)
    x = example(1, 3, 8, 8, dtype=dtype)
    verdict = verify(a, b, x)
    assert verdict, verdict
    assert verdict.outputs[0].noise > 0
    assert [check.status for check in verdict.regions] == ["equivalent"]
    b[0].bias.data.zero_()
    assert compare_outputs(a, b, x).status == "different"


def test_a_long_sum_that_starts_from_a_folded_bias_is_no_difference():
    a = randomized(nn.Sequential(nn.Conv2d(1024, 16, 3, bias=False), nn.BatchNorm2d(16)))
    a[0].weight.data /= 1e4
    b = fuse_conv_bn_eval(a[0], a[1])
    assert verify(a, b, example(2, 1024, 8, 8))
    b.bias.data *= 1 + 2e-5
    assert verify(a, b, example(2, 1024, 8, 8)).status == "different"


def test_every_dropped_epsilon_is_found():
    def build(eps):
        layers = [layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.LayerNorm(8, eps), nn.Dropout())]
        return randomized(nn.Sequential(nn.Embedding(20, 8), *layers))

    verdict = verify(build(1e-12), build(0), torch.tensor([[3, 1, 4, 15]]))
    assert verdict.outputs[0].error == 0
    assert [check.name for check in verdict.regions if check.status == "different"] == ["2", "5", "8"]


def test_an_unset_epsilon_keeps_its_value_in_float64():
    a, b = (randomized(nn.RMSNorm(8, eps)) for eps in (None, 1e-8))
    assert verify(a, b, example(2, 8)).status == "different"


def test_a_fault_at_larger_batches_is_found_from_an_example_of_one_and_replays(tmp_path):
    a = Function(lambda x, extras: x - x.mean(1, keepdim=True) + extras["shift"][0])
    b = Function(lambda x, extras: x - x.mean() + extras["shift"][0])
    verdict = verify(a, b, (example(1, 8), {"shift": [example(8)]}))
    verdict.save_failing_input(tmp_path / "failing.npz")
    assert list(verdict.failing_input) == ["x", "extras/shift/0"]
    assert compare_outputs(a, b, tmp_path / "failing.npz").outputs[0].case.startswith("example 3x8")


@pytest.mark.parametrize(
    ("second", "culprit"),
    [
        (lambda x: {"a": x, "b": (x > 0, 2)}, None),
        (lambda x: {"a": x, "b": (x > 0.5, 2)}, "output/b/0"),
        (lambda x: {"a": x, "b": (x > 0, 3)}, "output/b/1"),
        (lambda x: {"c": x, "b": (x > 0, 2)}, "output/a"),
        (lambda x: {"a": x.double(), "b": (x > 0, 2)}, "output/a"),
    ],
)
def test_nested_outputs(second, culprit):
    verdict = compare_outputs(Function(lambda x: {"a": x, "b": (x > 0, 2)}), Function(second), example(4, 8))
    assert next((each.name for each in verdict.outputs if each.status == "different"), None) == culprit


def test_nothing_of_the_callers_changes():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            random.random()
            return x.add_(self.calls), torch.rand_like(x)

    module, x = Restless().eval(), example(2, 4)
    states = torch.get_rng_state(), random.getstate()
    verdict = verify(module, module, x)
    statuses = {each.name: each.status for each in verdict.outputs}
    assert (statuses["output/0"], statuses["output/1"]) == ("equivalent", "inconclusive")
    assert "random" in verdict.cause + "".join(verdict.notes)
    assert module.calls == 0
    assert torch.equal(x, example(2, 4))
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


def test_noise_is_measured_where_python_code_refuses_float64():
    module = randomized(nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 8)))
    output = compare_outputs(module, module, example(5, 2, 8)).outputs[0]
    assert 1.2e-7 * module(example(5, 2, 8))[0].abs().max() < output.noise < 1e-5


def test_programs_files_and_onnx_exports(tmp_path):
    a, b = fold_pair()
    x, batch = example(2, 3, 8, 8), ({0: torch.export.Dim("batch")},)
    program = torch.export.export(a, (x,), dynamic_shapes=batch)
    torch.export.save(program, tmp_path / "a.pt2")
    assert verify(tmp_path / "a.pt2", b)
    assert compare_outputs(program, b, shapes={"input": (5, 3, 8, 8)}).cases[0] == "generated 5x3x8x8"
    exported = torch.onnx.export(program, verbose=False).model
    assert verify(b, exported)
    b[0].weight.data[1] *= 1.01
    assert verify(exported, b, x).status == "different"


def test_refusals():
    a, _ = fold_pair()
    for inputs in (None, example(1, 4, 8, 8), {"unknown": example(1, 3, 8, 8)}):
        with pytest.raises(NormfuseError, match="inputs"):
            verify(a, a, inputs)
    with pytest.raises(NormfuseError, match="no model"):
        verify(a, example(1))
    with pytest.raises(NormfuseError, match="eval"):
        verify(a.train(), a, example(1, 3, 8, 8))


@pytest.mark.parametrize(("dim", "status"), [([1, 2], "equivalent"), ([0, 1, 2], "different")])
def test_regions_get_two_rows_and_sizes_that_fit(dim, status):
    module = Function(
        lambda x: (x - x.mean([2, 1], keepdim=True)).reshape(x.shape[0], x.shape[1] * x.shape[2])
    )
    free = [dict.fromkeys(range(3), torch.export.Dim.AUTO)]
    program = torch.export.export(module, (example(2, 4, 6),), dynamic_shapes=free)
    (part,) = capture(program, example(1, 4, 6)).parts
    after = copy.deepcopy(part.graph)
    after.graph.find_nodes(op="call_function", target=torch.ops.aten.mean.dim)[0].update_arg(1, dim)
    nodes = list(part.graph.graph.nodes)
    inputs = [
        node for node in nodes if node.op == "placeholder" or isinstance(node.meta.get("val"), torch.SymInt)
    ]
    region = Region(
        tuple(Port(node.name, None, None) for node in inputs), (Port(nodes[-2].name, None, None),), ()
    )
    assert check_regions(part.graph, after, [region], part.inputs)[0].status == status

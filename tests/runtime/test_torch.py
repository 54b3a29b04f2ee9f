import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import permutations

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from normfuse.errors import NormfuseError
from normfuse.runtime import cpu
from normfuse.runtime.torch import _plans, operator_call
from normfuse.runtime.torch.standard import standard
from tests.frontends.torch.models import needs_torchscript
from tests.kernels.cases import ADJACENT, AFFINE, BLOCK, CASES, CHANNELS, GROUP, LAYER, T5, Case, assert_right
from tests.runtime.tensors import call, to_numpy, to_torch

ROWS = Case(LAYER, (4, 768))


@pytest.fixture
def kernel_runs(monkeypatch):
    runs, launcher = [], cpu.launcher

    def counting_launcher(variant, sizes, device):
        launch = launcher(variant, sizes, device)
        return lambda *addresses: runs.append(variant) or launch(*addresses)

    monkeypatch.setattr(cpu, "launcher", counting_launcher)
    _plans.clear()
    return runs


def tensors_of(case):
    return list(map(to_torch, case.operands()))


def check(spec, tensors):
    outputs = call(spec, tensors)
    assert_right(spec, list(map(to_numpy, tensors)), list(map(to_numpy, outputs)))
    for ours, eager in zip(outputs, standard(spec, tensors), strict=False):
        assert significant_strides(ours) == significant_strides(eager)


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def stored_as(tensor, order):
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


@pytest.mark.parametrize("case", CASES + ADJACENT, ids=str)
def test_kernel_gives_the_formula(case, kernel_runs):
    check(case.spec, tensors_of(case))
    assert kernel_runs


@pytest.mark.parametrize("case", CASES, ids=str)
def test_standard_operators_give_the_formula(case):
    spec = replace(case.spec, dtype="float32")
    operands = replace(case, spec=spec).operands()
    outputs = standard(spec, [to_torch(operand).double() for operand in operands])
    wide = [operand.astype(np.float64) for operand in operands]
    assert_right(spec, wide, list(map(to_numpy, outputs)))


@pytest.mark.parametrize(
    "case",
    [
        Case(BLOCK, (3, 9, 77)),
        Case(T5, (2, 3, 2, 520)),
        Case(CHANNELS, (2, 21, 3, 5)),
        Case(GROUP, (2, 30, 3, 5)),
        Case(replace(GROUP, after=("silu(norm)", "before")), (2, 30, 3, 5), {"x": (30, 3, 5)}),
        Case(replace(GROUP, after=("silu(norm)", "before")), (2, 30, 3, 5)),
        Case(replace(GROUP, axis=-1), (2, 3, 5, 30)),
        Case(AFFINE, (2, 19, 1, 5)),
    ],
    ids=str,
)
def test_any_order_of_axes_in_memory(case):
    x, *others = tensors_of(case)
    for order in permutations(range(x.dim())):
        check(case.spec, [stored_as(x, order), *others])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(2, 19, 21, 37), (1, 4, 4, 16), (3, 1, 17, 96)])
def test_layer_norm_turns_a_feature_map_without_a_copy(shape, dtype, kernel_runs):
    spec = replace(LAYER, channels=shape[-1], dtype=dtype, before="x + pre_bias", after=("relu(norm)",))
    x, *others = tensors_of(Case(spec, shape))
    check(spec, [stored_as(x, (0, 3, 1, 2)), *others])
    assert [variant.transposes for variant in kernel_runs] == [True]


@pytest.mark.parametrize("shape", [(1, 30, 131, 127), (33, 30, 9, 8), (2, 30, 1, 3)])
def test_channels_last_group_norm(shape):
    x, *others = tensors_of(Case(GROUP, shape, {"residual": (shape[0], 30, 1, 1)}))
    check(GROUP, [x.contiguous(memory_format=torch.channels_last), *others])


@pytest.mark.parametrize(
    "view",
    [
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
        lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
        lambda t: torch.stack([t, t], -1)[..., 1],
        lambda t: t[:1].expand(t.shape),
    ],
    ids=["offset", "sliced", "strided", "expanded"],
)
@pytest.mark.parametrize("case", [Case(BLOCK, (3, 5, 77)), Case(GROUP, (2, 30, 4, 5))], ids=str)
def test_views(case, view):
    tensors = tensors_of(case)
    for i in range(len(tensors)):
        check(case.spec, [*tensors[:i], view(tensors[i]), *tensors[i + 1 :]])


def test_zero_rows():
    assert [o.shape for o in call(BLOCK, tensors_of(Case(BLOCK, (2, 0, 77))))] == [(2, 0, 77)] * 2


@pytest.mark.parametrize("case", [Case(LAYER, (4, 767)), Case(LAYER, (4, 768), {"weight": (700,)})], ids=str)
def test_operands_that_do_not_fit_raise(case):
    with pytest.raises(RuntimeError, match="shape"):
        call(LAYER, tensors_of(case))


def test_a_spec_of_another_version_is_refused():
    operator, (text, tensors) = operator_call(LAYER, tensors_of(ROWS))
    with pytest.raises(NormfuseError, match="another version"):
        operator(text.replace('"version":', '"version":9'), tensors)


@pytest.mark.parametrize(("dtype", "runs"), [(torch.bfloat16, 1), (torch.float64, 0)])
def test_a_module_cast_to_another_dtype(dtype, runs, kernel_runs):
    x, weight, bias = (tensor.to(dtype) for tensor in tensors_of(ROWS))
    torch.testing.assert_close(call(LAYER, [x, weight, bias])[0], F.layer_norm(x, (768,), weight, bias))
    assert len(kernel_runs) == runs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(dtype):
    x, weight, bias = tensors_of(ROWS)
    with torch.autocast("cpu"):
        x = x.to(dtype)
        torch.testing.assert_close(call(LAYER, [x, weight, bias])[0], F.layer_norm(x, (768,), weight, bias))


def test_gradients_even_after_a_kernel_ran(kernel_runs):
    x, weight, bias = tensors_of(ROWS)
    weight.requires_grad_()
    with torch.no_grad():
        call(LAYER, [x, weight, bias])
    outputs = call(LAYER, [x, weight, bias])[0], F.layer_norm(x, (768,), weight, bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), weight) for y in outputs))
    assert len(kernel_runs) == 1


def _forward_derivative(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
@pytest.mark.parametrize(
    "transform",
    [
        _forward_derivative,
        lambda function, x: torch.vmap(function)(torch.stack([x, x.sin()])),
        pytest.param(lambda function, x: torch.jit.trace(function, x)(x.sin()), marks=needs_torchscript),
        lambda function, x: torch.fx.experimental.proxy_tensor.make_fx(function)(x)(x.sin()),
        lambda function, x: torch.fx.symbolic_trace(function)(x.sin()),
        lambda function, x: function(torch._neg_view(x)),
    ],
    ids=["forward-ad", "vmap", "jit-trace", "make-fx", "symbolic-trace", "negative-view"],
)
def test_transforms_even_after_a_kernel_ran(transform):
    x, weight, bias = tensors_of(ROWS)

    def ours(x):
        operator, arguments = operator_call(LAYER, [x, weight, bias])
        return operator(*arguments)

    ours(x)
    eager = transform(lambda x: torch.layer_norm(x, (768,), weight, bias), x)
    torch.testing.assert_close(transform(ours, x), eager)


def test_profilers_and_dispatch_modes_see_the_call():
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    call(LAYER, tensors := tensors_of(ROWS))
    with Watcher():
        call(LAYER, tensors)
    with torch.profiler.profile() as profile:
        call(LAYER, tensors)
    assert "aten::native_layer_norm" in seen
    assert "normfuse::norm" in [event.name for event in profile.events()]


@pytest.mark.parametrize("case", [Case(LAYER, (301, 768)), Case(GROUP, (1, 30, 131, 127))], ids=str)
def test_the_same_bits_on_any_threads(case):
    tensors, before = tensors_of(case), torch.get_num_threads()

    def on_threads(count):
        torch.set_num_threads(count)
        return call(case.spec, tensors)[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(on_threads, [1, 2, 3] * 4))
    torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("case", [Case(BLOCK, (3, 5, 77)), Case(GROUP, (2, 30, 4, 5))], ids=str)
def test_opcheck(case):
    results = torch.library.opcheck(*operator_call(case.spec, tensors_of(case)))
    assert set(results.values()) == {"SUCCESS"}


def graph_module(case):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(*operator_call(case.spec, map(graph.placeholder, case.spec.operands))))
    return torch.fx.GraphModule(torch.nn.Module(), graph).eval()


def test_compiles_without_a_graph_break():
    module, tensors = graph_module(case := Case(BLOCK, (3, 5, 77))), tensors_of(case)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*tensors), module(*tensors))


@pytest.mark.parametrize("case", [Case(BLOCK, (3, 5, 77)), Case(GROUP, (2, 30, 4, 5))], ids=str)
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_exports_to_standard_onnx(case, dynamo, tmp_path):
    path, tensors = tmp_path / "model.onnx", tuple(tensors_of(case))
    torch.onnx.export(graph_module(case), tensors, path, input_names=case.spec.operands, dynamo=dynamo)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    feed = dict(zip(case.spec.operands, case.operands(), strict=True))
    y = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]
    torch.testing.assert_close(to_torch(y), call(case.spec, tensors_of(case))[0])


def test_a_saved_program_runs_its_cached_kernel_without_tvm(tmp_path):
    tensors = tuple(tensors_of(ROWS))
    shapes = [{0: torch.export.Dim("rows")}, None, None]
    torch.export.save(
        torch.export.export(graph_module(ROWS), tensors, dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    other = [tensors[0].repeat(3, 1), *tensors[1:]]
    torch.save((other, call(LAYER, other)[0]), tmp_path / "data.pt")
    script = """
import sys, torch, normfuse.runtime.torch
inputs, y = torch.load("data.pt")
assert torch.equal(torch.export.load("m.pt2").module()(*inputs), y)
assert normfuse.runtime.torch._plans and "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

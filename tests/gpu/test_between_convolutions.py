"""What runs between two convolutions on a GPU: the layout, the biases, cuDNN's calls and their trial."""

from collections import Counter

import pytest
import timm
import torch
import torchvision
import transformers
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from diffusers.models.autoencoders.vae import Decoder
from torch import fx, nn
from torch.nn import functional as F

import normfuse
from normfuse.driver import tuning
from normfuse.formats.kernel_spec import decode
from normfuse.formats.variant import Variant
from normfuse.modules.traced import Rewriting
from normfuse.passes.trials import KernelTrial
from normfuse.runtime import cuda
from normfuse.runtime.torch import convolution
from normfuse.runtime.torch.geometry import geometry_of
from normfuse.support import timing
from tests.kernels.cases import PAIRS, ROTARY_TABLES, Case, assert_right, spec
from tests.passes.frontends import Net, randomized

aten = torch.ops.aten
ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "relu", "silu", "batch_norm", "group_norm", "rsqrt"}


def vae_decoder():
    return Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (32, 64), layers_per_block=1), (torch.randn(2, 4, 6, 6),)


def unet():
    model = UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
    )
    return model, (torch.randn(2, 4, 8, 8), torch.tensor([1, 2]), torch.randn(2, 3, 16))


def qwen3():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        vocab_size=50, num_hidden_layers=2, head_dim=16, use_cache=False, **sizes
    )
    return transformers.Qwen3Model(config), (torch.randint(50, (3, 5)),)


def flux():
    sizes = {"attention_head_dim": 16, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = FluxTransformer2DModel(1, 4, 4, 1, 1, num_attention_heads=2, axes_dims_rope=(4, 4, 8), **sizes)
    streams = (torch.randn(2, 6, 4), torch.randn(2, 3, 8), torch.randn(2, 8), torch.rand(2))
    return model, (*streams, torch.rand(6, 3), torch.rand(3, 3))


MODELS = {
    "vae": vae_decoder,
    "unet": unet,
    "resnet50": lambda: (torchvision.models.resnet50(), (torch.randn(2, 3, 64, 64),)),
    "resnet50_gn": lambda: (timm.create_model("resnet50_gn"), (torch.randn(2, 3, 64, 64),)),
    "qwen3": qwen3,
    "flux": flux,
}


class Census(fx.Interpreter):
    """Counts what an optimized graph does to tensors of four axes that have more than one position."""

    def __init__(self, module):
        super().__init__(module)
        self.counts = Counter()

    def call_function(self, target, args, kwargs):
        result, name = super().call_function(target, args, kwargs), getattr(target, "_opname", "")
        if name in ("conv2d", "conv_relu"):
            self.counts[name] += 1
            self.counts["bias passes"] += name == "conv2d" and len(args) > 2 and args[2] is not None
            given = (*args[:2], args[3]) if name == "conv_relu" else args[:2]
            self.counts["converted by cuDNN"] += sum(not is_channels_last(t) for t in given if t is not None)
        elif getattr(target, "namespace", "") == "normfuse":
            self.counts["rotations"] += bool(decode(args[0]).exchange)
            copied = geometry_of(decode(args[0]), args[1]).repacked
            self.counts["copied operands"] += len(copied) if is_large(args[1][0]) else 0
        elif name in ("contiguous", "reshape", "clone", "to") and is_large(args[0]):
            is_feature_map = args[0].is_contiguous() or is_channels_last(
                args[0]
            )  # Attention's heads are not.
            self.counts["copies"] += is_feature_map and result.data_ptr() != args[0].data_ptr()
        elif name.rstrip("_") in ELEMENTWISE and is_large(result):
            self.counts["elementwise"] += 1
        return result


def is_channels_last(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last)


def is_large(tensor):
    return tensor.dim() == 4 and tensor.shape[2:] != (1, 1) and tensor.is_floating_point()


@pytest.fixture
def census(monkeypatch):
    """Every candidate wins its trial, and no kernel is built or run: they change no count."""
    graphs, assemble = [], Rewriting.assemble

    def noting(rewriting, changes):
        graphs.append((assemble(rewriting, changes), rewriting.args))
        return graphs[-1][0]

    monkeypatch.setattr(Rewriting, "assemble", noting)
    monkeypatch.setattr(tuning, "layout_trial", lambda *_: KernelTrial(speedup=2))
    monkeypatch.setattr(tuning, "trial_of", lambda _: KernelTrial(speedup=2))
    monkeypatch.setattr(tuning, "loss_of", lambda _: None)
    monkeypatch.setattr(cuda, "launcher", lambda *_: lambda *_: None)
    monkeypatch.setattr(normfuse.runtime.torch, "_plans", {})

    def count(name, dtype=torch.float32):
        model, inputs = MODELS[name]()
        inputs = tuple((x.to(dtype) if x.is_floating_point() else x).cuda() for x in inputs)
        normfuse.optimize(randomized(model.to(dtype).cuda(), positive=True), inputs, verify=False)
        rewritten, args = graphs[-1]
        with torch.no_grad():
            (interpreter := Census(rewritten.graph)).run(*args)
        return dict(+interpreter.counts)

    return count


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # One copy is the input's, and one the result's, unless that is pooled first.
        ("vae", {"conv2d": 16, "copies": 2}),
        ("unet", {"conv2d": 33, "copies": 2}),
        ("resnet50", {"conv_relu": 49, "conv2d": 4, "copies": 1}),
        ("resnet50_gn", {"conv2d": 53, "copies": 1}),
    ],
)
def test_nothing_but_kernels_runs_between_convolutions(census, name, expected):
    assert census(name) == expected


@pytest.mark.parametrize("name", ["qwen3", "flux"])
def test_rotary_embeddings_read_their_tables_in_place(census, name):
    counts = census(name, torch.bfloat16)
    assert counts["rotations"] == 4 and not counts.keys() & {"copied operands", "elementwise"}


@pytest.mark.parametrize(
    "case",
    [
        Case(PAIRS, (2, 5, 3, 40), ROTARY_TABLES),
        Case(
            spec("affine", 6, weight=False, bias=False, after=PAIRS.after), (3, 2, 2, 6), {"table": (2, 1, 6)}
        ),
        Case(spec("rms", 40, bias=False, after=("norm * scale",)), (3, 7, 40), {"scale": (3, 7, 1)}),
    ],
    ids=str,
)
@pytest.mark.parametrize("misaligned", [(), ("x",)])
def test_operands_that_repeat_are_read_in_place(gpu, case, misaligned):
    variant = Variant(case.spec, uniform=tuple(n for n, shape in case.shapes.items() if shape[-1] == 1))
    arrays = case.operands()
    tensors = gpu.tensors(variant, arrays, misaligned)
    assert not geometry_of(case.spec, tensors).repacked
    assert_right(case.spec, arrays, gpu.run(variant, arrays, misaligned))


def small_model():
    def forward(m, x, time):
        h = m.bn(m.stem(x)).relu()
        h = (m.bn2(m.conv(h)) + m.shortcut(x[:, :, 1:5, 1:5])).relu()
        y = m.last(F.silu(m.gn(m.first(h) + time[:, :, None, None])))
        return (h + y) / 1.0

    convs = {name: nn.Conv2d(8, 8, 3, padding=1) for name in ("conv", "first", "last")}
    norms = {"bn": nn.BatchNorm2d(8), "bn2": nn.BatchNorm2d(8), "gn": nn.GroupNorm(2, 8)}
    model = Net(forward, stem=nn.Conv2d(3, 8, 3), shortcut=nn.Conv2d(3, 8, 1), **convs, **norms)
    return randomized(model).cuda(), (torch.randn(2, 3, 6, 6).cuda(), torch.randn(2, 8).cuda())


@pytest.fixture
def cudnn_calls(monkeypatch):
    calls, in_cudnn = [], convolution.in_cudnn
    monkeypatch.setattr(convolution, "in_cudnn", lambda *given: calls.append(given) or in_cudnn(*given))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return calls


@torch.no_grad()
def run_and_compare(optimized, model, inputs, gpu, cudnn_calls):
    """The number of cuDNN's fused calls in one run, and each kernel's layout and expressions."""
    optimized(*inputs)
    gpu.calls.clear(), cudnn_calls.clear()
    found, expected = optimized(*inputs), model(*inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_stride=True)
    return len(cudnn_calls), [(v.layout, v.spec.before, *v.spec.after) for v, *_ in gpu.calls]


@pytest.mark.parametrize("exported", [False, True])
def test_the_whole_path(gpu, clock, cudnn_calls, exported):
    model, inputs = small_model()
    result = normfuse.optimize(
        torch.export.export(model, inputs) if exported else model, inputs, target="cuda"
    )
    assert result.report.verdict and "run channels-last, at 2.00x" in str(result.report)
    optimized = result.model.module() if exported else result.model
    kernels = [("last", "x + pre_bias + residual", "silu(norm)"), ("last", "x", "residual + norm")]
    assert run_and_compare(optimized, model, inputs, gpu, cudnn_calls) == (2, kernels)


def test_an_export_has_whole_convolutions(gpu, clock):
    model, inputs = small_model()
    with torch.no_grad():
        graph = torch.export.export(normfuse.optimize(model, inputs, verify=False).model, inputs).graph
    convs = graph.find_nodes(op="call_function", target=aten.conv2d.default)
    assert len(convs) == 5 and all(node.args[2] is not None for node in convs)


@pytest.mark.parametrize("fault", ["wrong", "refused"])
def test_a_kernel_stands_in_for_a_cudnn_call_that_fails(gpu, clock, cudnn_calls, monkeypatch, fault):
    def faulty(*given):
        if fault == "refused":
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return convolution.in_steps(*given) * 1.05

    monkeypatch.setattr(convolution, "in_cudnn", faulty)
    monkeypatch.setattr(tuning, "layout_trial", lambda *_: KernelTrial(speedup=2))
    model, inputs = small_model()
    optimized = normfuse.optimize(model, inputs, verify=False).model
    _, kernels = run_and_compare(optimized, model, inputs, gpu, cudnn_calls)
    assert kernels[:2] == [("last", "x", "relu(norm)"), ("last", "x", "relu(norm + (residual + offset))")]


def test_a_graph_that_is_slower_as_a_whole_is_left_as_it_was(gpu, clock, cudnn_calls, monkeypatch):
    monkeypatch.setattr(tuning.graphs, "_race", lambda *_: timing.PairedTimes((0.9,), (1.0,)))
    model, inputs = small_model()
    result = normfuse.optimize(model, inputs)
    assert [str(remark.reason) for remark in result.report.remarks] == ["slower"] * 3
    assert "0.90x" in result.report.remarks[0].detail and result.report.verdict
    assert run_and_compare(result.model, model, inputs, gpu, cudnn_calls) == (0, [])

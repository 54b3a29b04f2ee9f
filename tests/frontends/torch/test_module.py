import copy
import inspect
import io
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from normfuse.errors import NormfuseError
from normfuse.frontends.torch import module as returned
from tests.frontends.torch.models import Lambda, assert_agree, conv_block, round_trip

IMAGE = torch.randn(1, 4, 6, 6)
TOKENS = torch.tensor([[1, 2, 3]])
Pair = namedtuple("Pair", "first second")


@dataclass(slots=True)
class Encoding:
    hidden: torch.Tensor
    extras: dict


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = {"width": 4}
        self.embed, self.norm, self.head = nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(4, 4)
        self.eval()

    def forward(self, tokens: torch.Tensor, mask=None, *, scale: float = 1.0, **others) -> torch.Tensor:
        hidden = self.embed(tokens) + torch.arange(tokens.shape[1], device=tokens.device)[:, None]
        if tokens.shape[1] > 8:
            hidden = -hidden
        return self.head(self.norm(hidden.float().to(hidden.dtype))) * scale


@pytest.fixture(scope="module")
def encoders():
    model = Encoder()
    return model, round_trip(model, TOKENS)


def test_it_looks_like_the_original(encoders):
    model, result = encoders
    assert inspect.signature(result.forward) == inspect.signature(model.forward)
    assert result.config == model.config and result.config is not model.config
    assert set(result.state_dict()) == {name for name in model.state_dict() if "unused" not in name}
    assert result.head.weight is result.embed.weight
    assert result.eval() is result and not any(module.training for module in result.modules())
    with pytest.raises(NormfuseError, match="inference only"):
        result.train()


def test_it_takes_other_sizes_and_other_spellings_of_the_call(encoders):
    assert_agree(*encoders, torch.randint(9, (5, 8)))
    assert_agree(*encoders, torch.randint(9, (2, 1)), None)
    assert_agree(*encoders, tokens=torch.randint(9, (4, 3)).t(), scale=1.0)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((TOKENS.repeat(1, 3),), {}, r"tokens.shape\[1\] <= 8, but it got \(1, 9\)"),
        ((TOKENS[0],), {}, "rank 2, but it is a torch.int64 tensor of rank 1"),
        ((TOKENS.int(),), {}, "torch.int32"),
        ((None,), {}, "it is None"),
        ((TOKENS, TOKENS), {}, "mask is None"),
        ((TOKENS,), {"scale": 2.0}, "scale is 1.0, but it is 2.0"),
        ((TOKENS,), {"causal": True}, "causal"),
    ],
)
def test_a_call_that_the_graph_does_not_cover_is_refused(encoders, args, kwargs, message):
    with pytest.raises(NormfuseError, match=message):
        encoders[1](*args, **kwargs)


@pytest.mark.parametrize(
    "branches", [lambda n, m: n == 3, lambda n, m: n % 2 == 1, lambda n, m: n < m, lambda n, m: n * m > 11]
)
def test_no_size_silently_takes_the_examples_branch(branches):
    model = Lambda(lambda self, x: x + 1 if branches(*x.shape) else x - 1)
    result = round_trip(model, torch.randn(3, 4))
    for x in (torch.randn(n, m) for n in range(7) for m in range(7)):
        if branches(*x.shape):
            assert_agree(result, model, x)
        else:
            with pytest.raises(NormfuseError):
                result(x)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(36, 2, 8, batch_first=True)),
        lambda: Lambda(
            lambda self, x: self.block(x.permute(0, 3, 2, 1).square().permute(0, 3, 1, 2)), block=conv_block()
        ),
        lambda: Lambda(lambda self, x: x.transpose(0, 2)[1:].contiguous().view(5, -1)),
    ],
)
def test_memory_layout_does_not_tie_the_batch_size(make, batch):
    model = make().eval()
    result = round_trip(model, torch.randn(batch, 4, 6, 6))
    for other in (1, 3):
        assert_agree(result, model, torch.randn(other, 4, 6, 6))


@pytest.mark.parametrize(
    "layer", [nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3), nn.GRU(4, 5), nn.RNN(4, 5)]
)
def test_a_recurrent_layer_takes_any_length(layer):
    model = Lambda(
        lambda self, x: pytree.tree_map(lambda y: y.reshape(y.numel()), self.layer(x)), layer=layer
    )
    assert_agree(round_trip(model, torch.randn(1, 3, 4)), model, torch.randn(2, 6, 4))


def test_structures_come_back_as_they_were():
    def forward(self, batch):
        a, b = batch["pair"]
        return Pair(Encoding(a + b, {"rows": a.shape[0], "shape": a.shape}), [None, "text", a.max(0)])

    result = round_trip(Lambda(forward), ({"pair": [torch.ones(2), torch.ones(2)]},))
    x = torch.arange(5.0)
    encoding, rest = output = result({"pair": [x, x]})
    assert type(output) is Pair and torch.equal(encoding.hidden, 2 * x)
    assert encoding.extras == {"rows": 5, "shape": x.shape}
    assert rest[:2] == [None, "text"] and rest[2].indices == 4
    with pytest.raises(NormfuseError, match="items"):
        result({"pair": [x, x, x]})


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_it_converts_to_other_dtypes(dtype):
    model = Lambda(lambda self, x: self.block(x + torch.ones(1, dtype=x.dtype)), block=conv_block())
    result = round_trip(model, IMAGE).to(dtype)
    assert result.dtype == dtype
    assert_agree(result, model.to(dtype), IMAGE.to(dtype))
    with pytest.raises(NormfuseError, match=str(dtype)):
        result(IMAGE)


def test_narrowing_keeps_what_the_model_computes_in_float32():
    def forward(self, x):
        wide = x.float()
        return self.fc((wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype))

    model = Lambda(forward, fc=nn.Linear(4, 4))
    assert_agree(round_trip(model, torch.randn(2, 4)).half(), model.half(), torch.randn(3, 4).half() * 1e4)


def test_it_moves_to_other_devices(encoders):
    assert copy.deepcopy(encoders[1]).to("meta")(TOKENS.to("meta")).is_meta


def test_a_deep_copy_is_independent(encoders):
    duplicate = copy.deepcopy(encoders[1]).double()
    assert duplicate.head.weight is duplicate.embed.weight
    assert duplicate(TOKENS).dtype == torch.float64
    assert_agree(*encoders, TOKENS)


def test_it_loads_in_a_process_that_lacks_the_original_class(encoders, tmp_path):
    traced = round_trip(fx.symbolic_trace(block := conv_block()), IMAGE)
    torch.save(
        [(encoders[1], TOKENS, encoders[0](TOKENS)), (traced, IMAGE, block(IMAGE))], tmp_path / "saved.pt"
    )
    script = (
        "import torch\n"
        "for module, x, y in torch.load('saved.pt', weights_only=False):\n"
        "    torch.testing.assert_close(module(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_every_kind_of_operator_and_argument_can_be_stored():
    def forward(self, x):
        y = x.clone(memory_format=torch.channels_last)[..., : x.shape[3] // 2]
        y = y + torch.ones(1, layout=torch.strided, device=x.device).clamp(max=float("inf"))
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return y[y > 0]

    model = Lambda(forward)
    result = round_trip(model, IMAGE)
    assert isinstance(result, returned.OptimizedModule)
    torch.save(result, stream := io.BytesIO())
    loaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for x in (torch.rand(2, 4, 5, 8), -1 - torch.rand(2, 4, 5, 8)):
        assert_agree(loaded, model, x)


def test_another_stored_format_is_refused(encoders, monkeypatch):
    torch.save(encoders[1], stream := io.BytesIO())
    monkeypatch.setattr(returned, "FORMAT_VERSION", returned.FORMAT_VERSION + 1)
    with pytest.raises(NormfuseError, match="saved in format 1"):
        torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def test_it_goes_through_export_compile_and_capture(encoders):
    model, result = encoders
    assert_agree(torch.export.export(result, (TOKENS,)).module(), model, TOKENS)
    assert_agree(torch.compile(result, backend="aot_eager", fullgraph=True), model, TOKENS)
    assert_agree(round_trip(result, TOKENS), model, torch.randint(9, (2, 5)))


def test_gradients_flow_and_stop_as_in_the_original():
    def forward(self, x):
        with torch.no_grad():
            gate = x.sigmoid()
        return self.block(x) * gate

    model, x = Lambda(forward, block=conv_block()), IMAGE.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (round_trip(model, x), model)))
    frozen = Lambda(torch.no_grad()(forward), block=conv_block())
    assert not round_trip(frozen, x)(x).requires_grad


@pytest.mark.parametrize("enabled", [False, True])
def test_the_models_own_autocast_blocks_hold(enabled):
    def forward(self, x):
        with torch.autocast("cpu", enabled=enabled):
            return self.block(x)

    model = Lambda(forward, block=conv_block())
    result = round_trip(model, IMAGE)
    assert_agree(result, model, IMAGE)
    with torch.autocast("cpu"), pytest.raises(NormfuseError, match="autocast"):
        result(IMAGE)


def test_names_are_never_code():
    model = nn.Sequential()
    model.add_module('a"); raise SystemExit #', conv_block())
    model.add_module("graph", nn.ModuleDict({"code": conv_block()}).code)
    result = round_trip(model.eval(), IMAGE)
    assert_agree(result, model, IMAGE)
    assert set(dict(result.named_parameters())) == set(dict(model.named_parameters()))


@pytest.mark.parametrize("pack", [lambda y: y, lambda y: {"y": [y, None]}, lambda y: Pair(y, y + 1)])
def test_a_graph_module_gives_a_graph_module(pack):
    class Packing(nn.Sequential):
        def forward(self, image):
            return pack(super().forward(image))

    model = fx.symbolic_trace(Packing(*conv_block()).eval())
    result = round_trip(model, IMAGE)
    assert isinstance(result, fx.GraphModule)
    assert_agree(result, model, image=torch.randn(3, 4, 5, 5))
    assert_agree(fx.Interpreter(copy.deepcopy(result).double()).run, model.double(), IMAGE.double())
    with pytest.raises(NormfuseError, match="rank 4"):
        result(IMAGE[0])

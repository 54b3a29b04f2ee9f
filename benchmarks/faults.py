"""Norms written out by hand, rightly or with one planted fault, and small models to plant them in."""

import copy
from collections.abc import Callable

import torch
from torch import nn

NORMS = (nn.BatchNorm2d, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.InstanceNorm2d)
FAULTS = (
    "epsilon dropped",
    "epsilon replaced",
    "epsilon moved",
    "unbiased variance",
    "wrong axis",
    "one weight off by 1%",
    "bias lost",
    "only at the border",
    "only at batch above 1",
    "only as NaN",
    "tiny outputs",
)


class WrittenOut(nn.Module):
    """`layer` in primitives, with statistics in float32 or wider."""

    def __init__(self, layer: nn.Module, fault: str | None, channel: int = 0) -> None:
        super().__init__()
        self.layer, self.fault = copy.deepcopy(layer), fault
        self.channels_last = isinstance(layer, nn.LayerNorm | nn.RMSNorm)
        if fault in ("one weight off by 1%", "tiny outputs"):
            self.layer.weight.data[channel] *= 1.01 if fault == "one weight off by 1%" else 1.5
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = self._normalize(wide) * self._along_channels(self.layer.weight, x)
        if getattr(self.layer, "bias", None) is not None and self.fault != "bias lost":
            y = y + self._along_channels(self.layer.bias, x)
        if self.fault == "only at the border":
            axis = 1 if self.channels_last else -1
            y = torch.cat([y.narrow(axis, 0, 1) * 1.05, y[:, 1:] if self.channels_last else y[..., 1:]], axis)
        if self.fault == "only at batch above 1":
            y = y + 0.1 * (y.mean(0, keepdim=True) - y)
        if self.fault == "only as NaN":
            size = wide.abs().mean(-1, keepdim=True)
            y = y * (size / size)
        return y.to(x.dtype)

    def _along_channels(self, values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return values if self.channels_last else values.reshape(-1, *[1] * (x.dim() - 2))

    def _normalize(self, x: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        if isinstance(layer, nn.BatchNorm2d):
            mean, variance = (
                self._along_channels(s, x).to(x.dtype) for s in (layer.running_mean, layer.running_var)
            )
            return (x - mean) / self._root(variance)
        groups = getattr(layer, "num_groups", len(layer.weight))
        rows = x if self.channels_last else x.reshape(x.shape[0], groups, -1)
        axis = -2 if self.fault == "wrong axis" else -1
        if not isinstance(layer, nn.RMSNorm):
            rows = rows - rows.mean(axis, keepdim=True)
        variance = (rows * rows).mean(axis, keepdim=True)
        if self.fault == "unbiased variance":
            variance = variance * rows.shape[-1] / (rows.shape[-1] - 1)
        return (rows / self._root(variance)).reshape(x.shape)

    def _root(self, variance: torch.Tensor) -> torch.Tensor:
        eps = self.layer.eps
        if self.fault == "epsilon moved":
            return variance.sqrt() + eps
        if self.fault == "epsilon dropped":
            return variance.sqrt()
        return (variance + (eps * 10 if self.fault == "epsilon replaced" else eps)).sqrt()


class Shrunk(nn.Module):
    """A model whose outputs are all far below any fixed tolerance."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).float() * 1e-8


def norms_of(model: nn.Module, kinds: tuple[type, ...] = NORMS) -> list[str]:
    """Those that are not written out yet."""
    done = {layer.layer for layer in model.modules() if isinstance(layer, WrittenOut)}
    return [name for name, layer in model.named_modules() if type(layer) in kinds and layer not in done]


def live_channels(layer: nn.Module) -> list[int]:
    """Those that a ReLU behind the layer would not switch off for good."""
    bias = getattr(layer, "bias", None)
    return (layer.weight.abs() + (0 if bias is None else bias) > 0).nonzero().flatten().tolist()


def rewritten(model: nn.Module, names: list[str], fault: str | None, channel: int = 0) -> nn.Module:
    model = copy.deepcopy(model)
    for name in names:
        model.set_submodule(name, WrittenOut(model.get_submodule(name), fault, channel))
    return model


@torch.no_grad()
def effect(layer: nn.Module, fault: str, channel: int, shape: torch.Size) -> float:
    """How far the fault can move a channel of the layer, relative to that channel's size, in float64."""
    right, wrong = (WrittenOut(layer, each, channel).double() for each in (None, fault))
    noise = torch.randn(2, *shape[1:], dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    # A float16 model cannot be given values of 1e-6.
    scales = (1, layer.eps**0.5, 0) if layer.eps > 1e-9 or layer.weight.dtype != torch.float16 else (1, 0)
    largest = 0.0
    for scale in scales:
        expected, found = (
            f(noise * scale).movedim(-1 if right.channels_last else 1, 0) for f in (right, wrong)
        )
        gaps = (found - expected).flatten(1).abs().nan_to_num(torch.inf).amax(1)
        sizes = expected.flatten(1).abs().amax(1)
        # A channel that is all but switched off counts as a tenth of the loudest.
        largest = max(largest, float((gaps / sizes.clamp_min(sizes.max() / 10 + 1e-300)).max()))
    return largest


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).chunk(3, -1)
        return (query @ key.transpose(1, 2) / 6).softmax(-1) @ value


def _convolutional(norm: Callable[[int], nn.Module], activation: type[nn.Module]) -> nn.Module:
    def layer(source: int) -> list[nn.Module]:
        return [nn.Conv2d(source, 16, 3, padding=1), norm(16), activation()]

    return nn.Sequential(*layer(3), _Residual(*layer(16), *layer(16)), nn.Conv2d(16, 4, 1))


def _transformer(norm: Callable[[int], nn.Module], after: bool) -> nn.Module:
    mixers = [[_Attention(32)], [nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)], [_Attention(32)]]
    blocks = (nn.Sequential(_Residual(*m), norm(32)) if after else _Residual(norm(32), *m) for m in mixers)
    return nn.Sequential(nn.Linear(8, 32), *blocks, nn.Linear(32, 8))


SMALL = {
    "batch norm CNN": (lambda: _convolutional(lambda n: nn.BatchNorm2d(n, 1e-3), nn.ReLU), (1, 3, 12, 12)),
    "group norm CNN": (lambda: _convolutional(lambda n: nn.GroupNorm(4, n), nn.SiLU), (1, 3, 8, 8)),
    "instance norm CNN": (
        lambda: _convolutional(lambda n: nn.InstanceNorm2d(n, affine=True), nn.ReLU),
        (1, 3, 6, 6),
    ),
    "post-norm transformer": (lambda: _transformer(lambda n: nn.LayerNorm(n, 1e-12), True), (1, 10, 8)),
    "RMS transformer": (lambda: _transformer(lambda n: nn.RMSNorm(n, 1e-6), False), (1, 10, 8)),
}


@torch.no_grad()
def small_model(name: str, seed: int, dtype: torch.dtype) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    build, shape = SMALL[name]
    torch.manual_seed(seed)
    model = build().eval()
    for layer in map(model.get_submodule, norms_of(model)):
        for key, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_().exp_() if key == "running_var" else tensor.normal_()
    return model.to(dtype), (torch.randn(shape).to(dtype),)


Built = tuple[nn.Module, nn.Module, tuple[torch.Tensor, ...]]


def _dropped_relu() -> Built:
    layer, norm = nn.Linear(6, 6), nn.LayerNorm(6)
    layer.bias.data.fill_(8)
    return (
        nn.Sequential(layer, nn.ReLU(), norm).eval(),
        nn.Sequential(layer, norm).eval(),
        (torch.randn(2, 6),),
    )


def _overwritten_input() -> Built:
    layer = nn.Linear(6, 6)
    a, b = (nn.Sequential(nn.ReLU(inplace), layer).eval() for inplace in (False, True))
    return a, b, (torch.randn(2, 6),)


class _RunningSum(nn.Module):
    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("total", torch.zeros(6))
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x + self.total
        self.total += self.decay * x.mean(0)
        return y


class _Masked(nn.Module):
    def __init__(self, as_length: bool) -> None:
        super().__init__()
        self.as_length = as_length
        self.eval()

    def forward(self, x: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        if self.as_length:
            return x * (torch.arange(x.shape[1]) < attention_mask.sum(1, keepdim=True))
        return x * attention_mask


class _Classifier(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("mean", torch.tensor([900.0, -300, 50, 2000]))
        self.register_buffer("deviation", torch.tensor([2.0, 10, 0.5, 30]))
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer((x - self.mean) / self.deviation).argmax(1)


def scaled_classifiers() -> Built:
    """One class's bias is off, which inputs far from the scaler's mean never show."""
    a = _Classifier(nn.Linear(4, 3))
    b = copy.deepcopy(a)
    b.layer.bias.data[0] += 0.3
    return a, b, (a.mean[None],)


def overflowing() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """The norm's input is beyond float16, though every weight fits."""
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)).eval()
    for layer in model[:2]:
        layer.weight.data *= 600
    return model, (torch.randn(4, 16),)


HIDDEN: dict[str, Callable[[], Built]] = {
    "ReLU dropped on positive values": _dropped_relu,
    "input overwritten": _overwritten_input,
    "state updated wrongly": lambda: (_RunningSum(0.1), _RunningSum(0.9), (torch.randn(2, 6),)),
    "only with left padding": lambda: (
        _Masked(False),
        _Masked(True),
        (torch.randn(2, 8), torch.ones(2, 8).long()),
    ),
}
EXPORTABLE = ("ReLU dropped on positive values", "only with left padding")

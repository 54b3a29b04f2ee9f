"""Whole models with random weights, which need no download."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention


def _norm_and_conv(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, inputs, 1e-6), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_norm_and_conv(inputs, outputs), *_norm_and_conv(outputs, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class _ImageAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.GroupNorm(32, width, 1e-6), _Attention(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.attention(self.norm(x).flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def vae_decoder(widths: Sequence[int] = (512, 512, 256, 128)) -> nn.Module:
    """A VAE decoder, which with the default widths has the architecture of Stable Diffusion's."""
    width = widths[0]
    layers = [
        nn.Conv2d(4, width, 3, padding=1),
        _Residual(width, width),
        _ImageAttention(width),
        _Residual(width, width),
    ]
    for stage, wanted in enumerate(widths):
        if stage:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
        layers += [_Residual(width, wanted), _Residual(wanted, wanted), _Residual(wanted, wanted)]
        width = wanted
    return nn.Sequential(*layers, *_norm_and_conv(width, 3))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.norm1, self.norm2 = (
            _Attention(width, width // 64),
            nn.LayerNorm(width),
            nn.LayerNorm(width),
        )
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x))
        return self.norm2(x + self.down(gelu(self.up(x))))


def encoder(width: int = 768, depth: int = 12) -> nn.Module:
    """A transformer encoder, which by default has the layers of BERT base."""
    return nn.Sequential(*(_Block(width) for _ in range(depth)))


def small() -> nn.Module:
    """A batch norm to fold, and a group norm and a layer norm to fuse."""
    stem = [nn.Conv2d(4, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 1)]
    model = nn.Sequential(*stem, *_norm_and_conv(64, 64), nn.LayerNorm(32), nn.GELU())
    for name, vector in model.state_dict().items():
        if vector.dim() == 1:
            vector.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5)))
    return model


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def on(self, device: str, shape: tuple[int, ...] | None = None) -> tuple[nn.Module, Tensor]:
        """The model and an input, the same every time."""
        with torch.random.fork_rng(devices=[]):
            torch.random.default_generator.manual_seed(0)
            model, x = self.build().eval(), torch.randn(shape or self.shape)
        return model.to(device, self.dtype), x.to(device, self.dtype)


SMALL = Model("a small image model", small, (2, 4, 32, 32))

MODELS = {
    "cuda": [
        Model("VAE decoder 512x512, float16", vae_decoder, (1, 4, 64, 64), torch.float16),
        Model("BERT-base layers 32x128, float16", encoder, (32, 128, 768), torch.float16),
    ],
    "cpu": [Model("VAE decoder of 64 channels, 64x64", lambda: vae_decoder((64, 64)), (1, 4, 32, 32))],
}

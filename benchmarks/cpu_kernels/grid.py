"""Norms at the shapes that real models give them, each written as a model would write it."""

from dataclasses import dataclass

import torch
from torch import nn

from normfuse.passes.spec import KernelSpec

EPS = 1e-5


@dataclass(frozen=True)
class Case:
    name: str
    spec: KernelSpec
    shape: tuple[int, ...]
    channels_last: bool = False

    def __str__(self):
        dtype = "" if self.spec.dtype == "float32" else f", {self.spec.dtype}"
        return f"{self.name} {'x'.join(map(str, self.shape))}{dtype}"

    @property
    def dtype(self):
        return getattr(torch, self.spec.dtype)

    def inputs(self):
        """x, and the residual if there is one. Each channel has a mean of its own, as after a bias."""
        means = torch.randn(self.spec.channels).reshape(self.channel_shape) / 2
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        return tuple(
            (torch.randn(self.shape) + means).to(self.dtype).contiguous(memory_format=memory_format)
            for _ in range(1 + self.spec.residual)
        )

    @property
    def channel_shape(self):
        return (-1, 1, 1) if self.spec.axis == 1 else (-1,)


class Eager(nn.Module):
    def __init__(self, case):
        super().__init__()
        spec = self.spec = case.spec
        self.norm = {
            "layer": lambda: nn.LayerNorm(spec.channels, EPS),
            "rms": lambda: nn.RMSNorm(spec.channels, EPS),
            "group": lambda: (
                nn.InstanceNorm2d(spec.channels, EPS, affine=True)
                if spec.groups == spec.channels
                else nn.GroupNorm(spec.groups, spec.channels, EPS)
            ),
            "affine": lambda: nn.BatchNorm2d(spec.channels, 1e-12),
        }[spec.kind]()
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        self.activation = {None: None, "relu": torch.relu, "silu": nn.functional.silu}[spec.activation]
        self.permutes = spec.kind == "layer" and spec.axis == 1
        self.to(case.dtype).eval().requires_grad_(False)

    def forward(self, x, residual=None):
        if residual is not None:
            x = x + residual
        y = self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if self.permutes else self.norm(x)
        if self.activation:
            y = self.activation(y)
        return (y, x) if self.spec.gives_sum else y


def _rows(name, kind, shapes, **options):
    options = {"eps": EPS, "gain": True, "bias": kind == "layer", **options}
    return [Case(name, KernelSpec(kind, shape[-1], **options), shape) for shape in shapes]


def _maps(name, kind, shapes, channels_last=False, **options):
    options = {"eps": EPS, "gain": True, "bias": True, **options}
    return [Case(name, KernelSpec(kind, shape[1], 1, **options), shape, channels_last) for shape in shapes]


_LAYER = [
    (1, 64),
    (1, 768),
    (16, 384),
    (128, 768),
    (197, 1024),
    (3136, 96),
    (16384, 64),
    (64, 16384),
    (4096, 4096),
]
_DIFFUSION = [(2, 320, 64, 64), (2, 1280, 8, 8), (1, 128, 256, 256)]

GRID = [
    *_rows("LayerNorm", "layer", _LAYER),
    *_rows("Add+LayerNorm", "layer", [(1, 768), (128, 768), (4096, 1024)], residual=True),
    *_rows("RMSNorm", "rms", [(1, 4096), (512, 2048), (16384, 1024)]),
    *_rows("Add+RMSNorm, with sum", "rms", [(128, 4096)], residual=True, gives_sum=True),
    *_maps("GroupNorm+SiLU", "group", _DIFFUSION, groups=32, activation="silu"),
    *_maps("GroupNorm+SiLU, channels-last", "group", _DIFFUSION, True, groups=32, activation="silu"),
    *_maps("GroupNorm+ReLU", "group", [(1, 256, 56, 56), (1, 2048, 7, 7)], groups=32, activation="relu"),
    *_maps("LayerNorm over channels", "layer", [(1, 96, 56, 56), (8, 384, 14, 14)]),
    *_maps("BatchNorm+ReLU", "affine", [(1, 256, 56, 56), (1, 1024, 7, 7)], activation="relu"),
    *_maps("InstanceNorm", "group", [(1, 64, 128, 128)], groups=64),
    *_rows("LayerNorm", "layer", [(512, 768)], dtype="float16"),
    *_rows("LayerNorm", "layer", [(512, 768)], dtype="bfloat16"),
    *_rows("RMSNorm", "rms", [(512, 2048)], dtype="bfloat16"),
    *_maps("GroupNorm+SiLU", "group", [(2, 640, 32, 32)], groups=32, activation="silu", dtype="bfloat16"),
]

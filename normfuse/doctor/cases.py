"""Single norms at the shapes that real models give them, each written as a model would write it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.formats.variant import Variant
from normfuse.passes import expression
from normfuse.passes.spec import KernelSpec, Kind

EPS = 1e-5
Shape = tuple[int, ...]


@dataclass(frozen=True)
class NormCase:
    name: str
    spec: KernelSpec
    shape: Shape
    channels_last: bool = False

    def __str__(self) -> str:
        dtype = "" if self.spec.dtype == "float32" else f", {self.spec.dtype}"
        return f"{self.name} {'x'.join(map(str, self.shape))}{dtype}"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.spec.dtype)

    @property
    def activation(self) -> str | None:
        functions = expression.functions(expression.parse(self.spec.after[0]))
        return next((name for name in functions if name not in expression.SYMBOLS), None)

    @property
    def gpu_variant(self) -> Variant:
        is_planar = self.spec.axis == 1 and not self.channels_last
        return Variant(self.spec, "first" if is_planar else "last")

    def inputs(self) -> tuple[Tensor, ...]:
        """x, and the residual if there is one. Each channel has a mean of its own, as after a bias."""
        means = torch.randn(self.spec.channels).reshape(self.channel_shape) / 2
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        return tuple(
            (torch.randn(self.shape) + means).to(self.dtype).contiguous(memory_format=memory_format)
            for _ in self.spec.before_operands
        )

    @property
    def channel_shape(self) -> Shape:
        return (-1, 1, 1) if self.spec.axis == 1 else (-1,)


class GlobalResponseNorm(nn.Module):
    """A GELU and then ConvNeXt V2's global response norm, on channels-last input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.offset = (nn.Parameter(torch.empty(channels)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.gelu(x)
        lengths = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        return x + (x * (lengths / (lengths.mean(-1, keepdim=True) + EPS)) * self.weight + self.offset)


class Eager(nn.Module):
    def __init__(self, case: NormCase) -> None:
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
            "response": lambda: GlobalResponseNorm(spec.channels),
            "affine": lambda: nn.BatchNorm2d(spec.channels, 1e-12),
        }[spec.kind]()
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        self.activation = case.activation and getattr(nn.functional, case.activation)
        self.permutes = spec.kind == "layer" and spec.axis == 1
        self.to(case.dtype).eval().requires_grad_(False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is not None:
            x = x + residual
        y = self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if self.permutes else self.norm(x)
        if self.activation:
            y = self.activation(y)
        return (y, x) if len(self.spec.after) > 1 else y


def rows(name: str, kind: Kind, shapes: Sequence[Shape], **options: Any) -> list[NormCase]:
    options = {"eps": EPS, "weight": True, "bias": kind == "layer", **options}
    return [NormCase(name, KernelSpec(kind, shape[-1], **options), shape) for shape in shapes]


def maps(
    name: str, kind: Kind, shapes: Sequence[Shape], channels_last: bool = False, **options: Any
) -> list[NormCase]:
    options = {"eps": EPS, "weight": True, "bias": True, **options}
    return [
        NormCase(name, KernelSpec(kind, shape[1], 1, **options), shape, channels_last) for shape in shapes
    ]


_DIFFUSION = [
    *[(2, 1280, 8, 8), (2, 1280, 16, 16), (2, 640, 32, 32), (1, 512, 64, 64), (2, 320, 64, 64)],
    *[(1, 512, 128, 128), (2, 320, 128, 128), (16, 320, 64, 64), (1, 128, 512, 512), (1, 256, 1024, 1024)],
]
_RESPONSE = KernelSpec(
    "response", 384, -1, 384, "float16", EPS, before="gelu(x)", after=("before + (norm * factor + offset)",)
)
_GROUPS: dict[str, Any] = {"groups": 32, "after": ("silu(norm)",)}
ADD: dict[str, Any] = {"before": "x + residual"}
ADD_AND_KEEP: dict[str, Any] = {**ADD, "after": ("norm", "before")}
_SMALL_ROWS = [(1, 4096), (128, 768), (16384, 64), (16384, 768)]
_LARGE_ROWS = [(524288, 64), (65536, 768), (16384, 4096), (4096, 16384)]

CASES = {
    "cuda": [
        *maps("GroupNorm+SiLU", "group", _DIFFUSION, dtype="float16", **_GROUPS),
        *maps("GroupNorm+SiLU, channels-last", "group", _DIFFUSION, True, dtype="float16", **_GROUPS),
        *rows("LayerNorm", "layer", _LARGE_ROWS + _SMALL_ROWS, dtype="float16"),
        *rows("LayerNorm", "layer", _LARGE_ROWS[1:3]),
        *rows("Add+LayerNorm", "layer", [(128, 768), (65536, 768)], dtype="float16", **ADD),
        *rows("RMSNorm", "rms", _LARGE_ROWS[2:], dtype="bfloat16"),
        *rows("Add+RMSNorm, with sum", "rms", [(16384, 4096)], dtype="bfloat16", **ADD_AND_KEEP),
        *maps("LayerNorm over channels", "layer", [(64, 96, 56, 56)], dtype="float16"),
        NormCase("GELU+GRN", _RESPONSE, (64, 56, 56, 384)),
        *rows("RMSNorm", "rms", [(2048, 32768), (512, 131072)], dtype="bfloat16"),
    ],
    "cpu": [
        *maps("GroupNorm+SiLU", "group", [(2, 320, 64, 64)], **_GROUPS),
        *rows("LayerNorm", "layer", [(128, 768), (4096, 4096)]),
        *rows("Add+RMSNorm, with sum", "rms", [(128, 4096)], **ADD_AND_KEEP),
    ],
}
"""The cases for each device: Stable Diffusion's U-Net and decoder, transformers' rows, ConvNeXt's norms."""

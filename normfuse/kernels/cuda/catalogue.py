"""The kernels of the GPU tests and the GPU benchmark, which `normfuse kernels --benchmark` bundles."""

from typing import Any

from normfuse.kernels.variant import Layout, Variant
from normfuse.passes.spec import KernelSpec, Kind


def _variant(
    kind: Kind, channels: int, dtype: str, parts: str, layout: Layout = "last", uniform: str = "", **more: Any
) -> Variant:
    """`parts` names the spec's flags that are set."""
    fields = {"eps": 1e-5, "axis": 1 if layout == "first" or kind == "group" else -1, **more}
    flags: dict[str, Any] = dict.fromkeys(parts.split(), True)
    return Variant(KernelSpec(kind, channels, dtype=dtype, **flags, **fields), layout, tuple(uniform.split()))


_ALL = "pre_bias residual gives_sum gain bias scale shift"

TESTED = {
    "narrow-rows": _variant("layer", 64, "float16", "gain bias", activation="relu"),
    "rows": _variant("layer", 768, "float32", "gain bias", eps=1e-12),
    "rows-with-all": _variant("layer", 1160, "bfloat16", _ALL, activation="gelu"),
    "odd-rows": _variant("layer", 77, "float16", "residual gain bias", activation="gelu_tanh"),
    "half-vector-rows": _variant("rms", 100, "bfloat16", "gain wide_parameters", eps_place="outside"),
    "rms-rows": _variant(
        "rms", 4096, "float16", "residual gives_sum gain wide_parameters rounds_before_gain"
    ),
    "widest-rows": _variant("layer", 16384, "float16", "residual gain bias", activation="silu"),
    "l2-rows": _variant("l2", 6, "float32", "", eps=1e-12, eps_place="floor"),
    "affine-rows": _variant("affine", 40, "float16", "gain bias", activation="relu"),
    "wide-rows": _variant("layer", 20000, "float32", "gain bias scale"),
    "chunked-rows": _variant("rms", 50000, "bfloat16", "gain"),
    "planes": _variant("group", 12, "float32", "gain bias", "first", groups=2, eps=1e-12, activation="silu"),
    "planes-with-all": _variant(
        "group", 8, "float16", _ALL, "first", "scale shift", groups=2, activation="silu"
    ),
    "instance-planes": _variant("group", 3, "bfloat16", "scale shift", "first", groups=3),
    "affine-planes": _variant("affine", 5, "float32", "residual gain bias", "first", activation="relu"),
    "slabs": _variant("group", 40, "float16", "gain bias", groups=4, activation="silu"),
    "slabs-with-all": _variant("group", 44, "float32", _ALL, groups=2, activation="gelu"),
    "instance-slabs": _variant("group", 16, "bfloat16", "gain bias", groups=16),
    "columns": _variant("layer", 96, "float16", "gain bias", "first", activation="gelu"),
    "deep-columns": _variant("layer", 300, "float32", _ALL, "first", "shift", eps=1e-12),
    "odd-columns": _variant("layer", 33, "float16", "scale", "first", eps_place="outside", activation="silu"),
    "l2-columns": _variant("l2", 3, "bfloat16", "", "first", eps_place="none"),
}
"""Every schedule, and between them every kind, dtype, operand and activation."""

_ROWS = [
    (1, 4096),
    (128, 768),
    (16384, 64),
    (16384, 768),
    (524288, 64),
    (65536, 768),
    (16384, 4096),
    (4096, 16384),
]
_MAPS = [(2, 320, 64, 64), (2, 640, 32, 32), (2, 1280, 8, 8), (16, 320, 64, 64), (1, 128, 512, 512)]
_LAYOUTS: tuple[Layout, ...] = ("first", "last")

BENCHMARKED: list[tuple[Variant, tuple[int, ...]]] = [
    *((_variant("layer", shape[1], "float16", "gain bias"), shape) for shape in _ROWS),
    *((_variant("layer", shape[1], "float32", "gain bias"), shape) for shape in _ROWS[-3:-1]),
    *(
        (_variant("layer", shape[1], "float16", "residual gain bias"), shape)
        for shape in (_ROWS[1], _ROWS[5])
    ),
    *((_variant("rms", shape[1], "bfloat16", "gain"), shape) for shape in _ROWS[-2:]),
    (_variant("rms", 4096, "bfloat16", "residual gives_sum gain"), (16384, 4096)),
    *(
        (_variant("group", shape[1], "float16", "gain bias", layout, groups=32, activation="silu"), shape)
        for layout in _LAYOUTS
        for shape in _MAPS
    ),
    (_variant("layer", 96, "float16", "gain bias", "first"), (64, 96, 56, 56)),
]
"""With input shapes: transformers' rows, Stable Diffusion's U-Net and decoder, and ConvNeXt's stem."""

VARIANTS = [*TESTED.values(), *(variant for variant, _ in BENCHMARKED)]

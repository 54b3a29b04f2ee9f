"""The kernels of these tests. `python -m tests.gpu.catalogue sm_90 OUT.zip` bundles them, for `--bundle`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from normfuse.formats.kernel_spec import from_version_1
from normfuse.formats.variant import Layout, Variant
from normfuse.kernels.cuda import bundle
from normfuse.passes.spec import Kind
from tests.kernels import functions
from tests.kernels.cases import BARE, DIT, GATED, RESPONSE, ROTARY, SANDWICH, TASNET, spec


def _variant(
    kind: Kind, channels: int, dtype: str, parts: str, layout: Layout = "last", uniform: str = "", **more: Any
) -> Variant:
    """`parts` names the flags that are set, as a spec of version 1 has them."""
    fields = {"eps": 1e-5, "axis": 1 if layout == "first" else -1, **more}
    flags: dict[str, Any] = dict.fromkeys(parts.split(), True)
    return Variant(
        from_version_1(kind=kind, channels=channels, dtype=dtype, **flags, **fields),
        layout,
        tuple(uniform.split()),
    )


def _slabs(channels: int, groups: int, dtype: str, **options: Any) -> Variant:
    return Variant(spec("group", channels, -1, groups, dtype=dtype, **options))


_ALL = "pre_bias residual gives_sum weight bias scale shift"

TESTED = {
    "narrow-rows": _variant("layer", 64, "float16", "weight bias", activation="relu"),
    "rows": _variant("layer", 768, "float32", "weight bias", eps=1e-12),
    "rows-with-all": _variant("layer", 1160, "bfloat16", _ALL, activation="gelu"),
    "odd-rows": _variant("layer", 77, "float16", "residual weight bias", activation="gelu_tanh"),
    "half-vector-rows": _variant("rms", 100, "bfloat16", "weight float32_parameters", eps_place="outside"),
    "rms-rows": _variant(
        "rms", 4096, "float16", "residual gives_sum weight float32_parameters rounds_before_weight"
    ),
    "widest-rows": _variant("layer", 16384, "float16", "residual weight bias", activation="silu"),
    "l2-rows": _variant("l2", 6, "float32", "", eps=1e-12, eps_place="floor"),
    "affine-rows": _variant("affine", 40, "float16", "weight bias", activation="relu"),
    "wide-rows": _variant("layer", 20000, "float32", "weight bias scale"),
    "chunked-rows": _variant("rms", 50000, "bfloat16", "weight"),
    "planes": _variant(
        "group", 12, "float32", "weight bias", "first", groups=2, eps=1e-12, activation="silu"
    ),
    "planes-with-all": _variant(
        "group", 8, "float16", _ALL, "first", "scale shift", groups=2, activation="silu"
    ),
    "instance-planes": _variant("group", 3, "bfloat16", "scale shift", "first", groups=3),
    "affine-planes": _variant("affine", 5, "float32", "residual weight bias", "first", activation="relu"),
    "slabs": _variant("group", 40, "float16", "weight bias", groups=4, activation="silu"),
    "slabs-with-all": _variant("group", 44, "float32", _ALL, groups=2, activation="gelu"),
    "instance-slabs": _variant("group", 16, "bfloat16", "weight bias", groups=16),
    "strips": _variant("group", 1052, "float16", "weight bias", groups=2),
    "unet-slabs": _slabs(160, 16, "float16", before="x + pre_bias + shift", after=("silu(norm)",)),
    "decoder-slabs": _slabs(
        128, 32, "bfloat16", before="residual + (x + pre_bias)", after=("silu(norm)", "before")
    ),
    "resnet-slabs": _slabs(64, 32, "float16", after=("relu(norm + residual)",), schedule=1),
    "broad-slabs": _slabs(240, 8, "float16"),
    "packed-planes": Variant(
        spec("group", 6, 1, 2, dtype="float16", before="residual - gate * x", after=("norm", "before")),
        "first",
        ("gate",),
    ),
    "epilogue-rows": Variant(
        spec("affine", 64, dtype="float16", **BARE, before="x + pre_bias + residual", after=("relu(norm)",))
    ),
    "clustered-rows": _variant("rms", 32768, "bfloat16", "weight"),
    "tall-columns": _variant("layer", 2100, "float32", "weight", "first"),
    "rows-with-more-threads": _variant("layer", 768, "float16", "weight bias", schedule=1),
    "rows-with-fewer-threads": _variant("layer", 4096, "float16", "residual weight bias", schedule=2),
    "columns": _variant("layer", 96, "float16", "weight bias", "first", activation="gelu"),
    "deep-columns": _variant("layer", 300, "float32", _ALL, "first", "shift", eps=1e-12),
    "odd-columns": _variant("layer", 33, "float16", "scale", "first", eps_place="outside", activation="silu"),
    "l2-columns": _variant("l2", 3, "bfloat16", "", "first", eps_place="none"),
    "dual-adaln-rows": Variant(DIT),
    "gated-rows": Variant(GATED),
    "rotary-rows": Variant(ROTARY),
    "sandwich-rows": Variant(SANDWICH),
    "wide-sandwich-rows": Variant(
        replace(SANDWICH, channels=1000, then=replace(SANDWICH.then, channels=1000))
    ),
    "prelu-planes": Variant(TASNET, "first"),
    "response-planes": Variant(RESPONSE, "first"),
    "response-slabs": Variant(replace(RESPONSE, axis=-1)),
    "response-slabs-with-one-gelu": Variant(replace(RESPONSE, axis=-1, schedule=1)),
}
"""Every schedule, and between them every kind, dtype, operand and activation."""

if __name__ == "__main__":
    print(
        bundle.write([*TESTED.values(), *map(Variant, functions.SPECS)], sys.argv[1], Path(sys.argv[2])),
        "kernels",
    )

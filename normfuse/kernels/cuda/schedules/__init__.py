"""Chooses a variant's schedules, and has TVM write them as CUDA. Importing this loads the TVM compiler."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import gcd

import tvm

from normfuse.formats.cuda_program import VECTOR_BYTES, LaunchPlan
from normfuse.formats.variant import DTYPES, Variant
from normfuse.kernels.cuda.candidates import WIDEST_ROW
from normfuse.kernels.cuda.schedules import one_pass, rows, tilings, two_passes
from normfuse.kernels.cuda.schedules.kernel import TARGET, Module


def generate(variant: Variant) -> tuple[str, tuple[LaunchPlan, ...]]:
    """A variant's CUDA source and launch plans: vectorized first, then scalar ones that admit any call."""
    module = Module(variant)
    large = [name for name in variant.pointers if name not in variant.spec.parameters]
    widest = VECTOR_BYTES // max(DTYPES[variant.dtype_of(name)] for name in large)
    if variant.layout == "last":
        widest = gcd(widest, variant.spec.channels // (2 if variant.spec.swaps else 1))
    plans = [plan for lanes in sorted({widest, 1}, reverse=True) for plan in _plans(module, lanes, widest)]
    return _source(module), tuple(plans)


def _plans(module: Module, lanes: int, widest: int) -> list[LaunchPlan]:
    variant, spec = module.variant, module.variant.spec
    if variant.layout == "last" and spec.kind not in ("group", "response") and spec.channels <= WIDEST_ROW:
        return rows.plans(module, lanes)
    one_pass_tiling, two_pass_tiling = tilings.choose(module, lanes)
    plans = []
    if spec.kind not in ("affine", "response"):
        # Registers hold too few scalars for one pass, so a call that cannot use vectors reads its data twice.
        plans += one_pass.plans(module, one_pass_tiling) if lanes == widest else []
        if one_pass_tiling.fixed_length and any(plan.launches[0].cluster == 1 for plan in plans):
            return plans
        plans += two_passes.one_launch_plans(module, two_pass_tiling, is_fallback=lanes != widest)
    return plans + two_passes.split_plans(module, two_pass_tiling)


@contextmanager
def _source_only() -> Iterator[None]:
    """Make TVM emit source only. With a CUDA driver present it would compile it too, without our header."""
    switch = "TVM_COMPILE_FORCE_FALLBACK"
    was_set = switch in os.environ
    os.environ.setdefault(switch, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[switch]


def _source(module: Module) -> str:
    """The kernels are already scheduled and have no host side, so they need little of TVM's pipeline."""
    passes = [tvm.tirx.transform.FlattenBuffer(), tvm.tirx.transform.LowerIntrin()]
    lowered = tvm.transform.Sequential(passes)(tvm.IRModule(module.functions))
    with _source_only():
        text = tvm.get_global_func("target.build.cuda")(lowered, TARGET).inspect_source("cuda")
    return '#include "intrinsics.h"\n' + text[text.index('extern "C" __global__') :]

"""Chooses a variant's schedules, and has TVM write them as CUDA. Importing this loads the TVM compiler."""

from math import gcd

import tvm

from normfuse.kernels.cuda.program import VECTOR_BYTES, Plan
from normfuse.kernels.cuda.schedules import columns, rows, runs, slabs
from normfuse.kernels.cuda.schedules.kernel import TARGET, Module
from normfuse.kernels.variant import DTYPES, Variant


def generate(variant: Variant) -> tuple[str, tuple[Plan, ...]]:
    """The source and its plans: with the widest vectors that can fit, then with none, for any call at all."""
    module = Module(variant)
    widest = VECTOR_BYTES // DTYPES[variant.spec.dtype]
    if variant.layout == "last":
        widest = gcd(widest, variant.spec.channels)
    plans = [plan for lanes in sorted({widest, 1}, reverse=True) for plan in _plans(module, lanes)]
    return _source(module), tuple(plans)


def _plans(module: Module, lanes: int) -> list[Plan]:
    spec = module.variant.spec
    if module.variant.layout == "first":
        return (runs.plane_plans if spec.kind in ("group", "affine") else columns.plans)(module, lanes)
    if spec.kind == "group":
        return runs.strip_plans(module, lanes) + slabs.plans(module, lanes)
    return (rows.plans if spec.channels <= rows.WIDEST else runs.wide_row_plans)(module, lanes)


def _source(module: Module) -> str:
    """The kernels are already scheduled and have no host side, so they need little of TVM's pipeline."""
    passes = [tvm.tirx.transform.FlattenBuffer(), tvm.tirx.transform.LowerIntrin()]
    lowered = tvm.transform.Sequential(passes)(tvm.IRModule(module.functions))
    text = tvm.get_global_func("target.build.cuda")(lowered, TARGET).inspect_source("cuda")
    return '#include "intrinsics.h"\n' + text[text.index('extern "C" __global__') :]

"""What a host may rely on: the same bits from any split, streamed or in place, and no stray access."""

import ctypes
import mmap
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from normfuse.kernels.cpu import call_fields, overwritable_operands
from normfuse.runtime import cpu
from normfuse.runtime.torch.geometry import geometry_of
from tests.kernels.cases import (
    ADJACENT,
    BLOCK,
    CHANNELS,
    GROUP,
    LAYER,
    PADDED,
    RESPONSE,
    ROTARY,
    SANDWICH,
    T5,
    Case,
    assert_right,
    spec,
)
from tests.runtime.tensors import to_torch

COSTLY = {"before": "silu(x)"}
CASES = [
    *(case for case in ADJACENT if not case.shapes),
    Case(ROTARY, (70, 40)),
    Case(SANDWICH, (70, 72)),
    Case(LAYER, (37, 768)),
    Case(BLOCK, (50, 77)),
    Case(T5, (33, 520)),
    Case(spec("layer", 35, -2), (101, 5, 7)),
    Case(spec("layer", 200, **COSTLY), (41, 200)),
    Case(spec("layer", 4099, dtype="bfloat16", float32_parameters=True), (9, 4099)),
    Case(CHANNELS, (2, 21, 21, 31)),
    Case(GROUP, (19, 30, 3, 7)),
    Case(GROUP, (1, 30, 131, 127)),
    Case(replace(GROUP, axis=-1), (2, 70, 71, 30)),
    Case(spec("group", 3, 1, 1, **COSTLY), (2, 3, 50_001)),
    Case(replace(RESPONSE, axis=-1), (2, 90, 91, 20)),
    Case(PADDED, (1, 6, 3, 150, 151)),
]


def before_a_wall(array):
    """A copy that ends where memory does."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(case, operands, cuts, streams, overwritten=0):
    """`cuts(units)` gives the inner bounds of a stage's ranges, which run last to first."""
    geometry = geometry_of(case.spec, list(map(to_torch, operands)))
    assert not geometry.repacked
    shapes = [geometry.y_shape] + [geometry.shape] * (len(case.spec.outputs) - 1)
    outputs = [before_a_wall(np.full(shape, np.nan, operands[0].dtype)) for shape in shapes]
    outputs[:overwritten] = map(before_a_wall, operands[:overwritten])
    operands = [*outputs[:overwritten], *operands[overwritten:]]
    addresses = [array.ctypes.data for array in (*operands, *outputs)]
    table, plan = np.array([*addresses, 0, 0, streams, *geometry.sizes]), (ctypes.c_int64 * 3)()
    kernel, fields = cpu.load(geometry.variant), call_fields(geometry.variant)
    kernel.plan(table.tobytes(), plan)
    units, stages, workspace_bytes = plan
    workspace = np.full(workspace_bytes, 0xFF, np.uint8)
    for stage in range(stages):
        table[[fields.index("workspace"), fields.index("stage")]] = workspace.ctypes.data, stage
        for begin, end in [*pairwise(sorted({0, *cuts(units), units}))][::-1]:
            kernel.run(ctypes.c_int64(begin), ctypes.c_int64(end), table.tobytes())
    return outputs


@pytest.mark.parametrize("case", CASES, ids=str)
def test_any_split_gives_the_same_bits(case):
    x, *others = case.operands()
    if case.spec.kind != "response":  # Some rows and groups are then measured twice.
        x.reshape(-1)[: x.size // 3] += 2
    operands, random = list(map(before_a_wall, [x, *others])), np.random.default_rng(0)
    whole = run(case, operands, lambda units: [], streams=False)
    assert_right(case.spec, operands, whole)
    for way in (
        (range, False),
        (lambda units: random.integers(units, size=2), True),
        (lambda units: random.integers(units, size=2), False, overwritable_operands(case.spec)),
    ):
        for found, expected in zip(run(case, operands, *way), whole, strict=True):
            assert found.tobytes() == expected.tobytes()

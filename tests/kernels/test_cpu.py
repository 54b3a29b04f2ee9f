"""The CPU kernels' accuracy, against float64 and against torch's own error."""

import ctypes
import mmap
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

from normfuse.formats.variant import Variant
from normfuse.kernels.cpu import call_fields, object_code, symbol_of
from normfuse.kernels.cpu.processor import LEVEL_VARIABLE, host_processor, supported_processors
from normfuse.runtime import cpu
from normfuse.runtime.torch import _plans
from normfuse.runtime.torch.standard import standard
from tests.kernels.cases import BARE, BLOCK, CHANNELS, GROUP, Case, assert_right, expected, spec
from tests.runtime.tensors import call, to_numpy, to_torch

pytestmark = pytest.mark.filterwarnings("error:A normfuse kernel cannot run")

TINY = {**BARE, "eps": 1e-12}
SCHEDULES = {
    "narrow-rows": (spec("layer", 7, **TINY), (300, 7), False),
    "rows": (spec("layer", 500, **TINY), (30, 500), False),
    "long-rows": (spec("layer", 100_003, **TINY), (3, 100_003), False),
    "wide-rows": (spec("layer", 2000, **TINY), (9, 2000), False),
    "rms": (spec("rms", 4096, **TINY), (5, 4096), False),
    "tiles": (spec("layer", 1000, 1, **TINY), (2, 1000, 5, 7), False),
    "shallow-tiles": (spec("layer", 15, 1, **TINY), (2, 15, 71, 71), False),
    "short-groups": (spec("group", 12, 1, 6, **TINY), (20, 12, 3, 7), False),
    "groups": (spec("group", 12, 1, 2, **TINY), (20, 12, 19, 19), False),
    "long-groups": (spec("group", 12, 1, 2, **TINY), (20, 12, 37, 37), False),
    "huge-groups": (spec("group", 12, 1, 2, **TINY), (1, 12, 701, 501), False),
    "interleaved": (spec("group", 12, 1, 2, **TINY), (20, 12, 19, 19), True),
    "huge-interleaved": (spec("group", 12, 1, 2, **TINY), (1, 12, 701, 501), True),
}


def _with_first(x, value):
    x[(slice(None), *[0] * (x.ndim - 1))] = value
    return x


DATA = {
    "normal": lambda x: x,
    "small-mean": lambda x: x + 0.45,
    "two-deviations": lambda x: x + 1.9,
    "mean-1e4": lambda x: x + 1e4,
    "mean-1e7": lambda x: x + 1e7,
    "squares-overflow": lambda x: x * 1e15 + 1e20,
    "outlier-first": lambda x: _with_first(x, 4000),
    "ramp": lambda x: np.arange(x.size).reshape(x.shape) + 80_000.0,
}


def run(kernel_spec, x, channels_last):
    x = to_torch(x).contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    return to_numpy(call(kernel_spec, [x])[0]), to_numpy(standard(kernel_spec, [x])[0])


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_error_is_a_few_ulps(schedule, data):
    kernel_spec, shape, channels_last = SCHEDULES[schedule]
    if (schedule, data) == ("rms", "squares-overflow"):
        pytest.skip("with no centring they overflow in torch too")
    x = DATA[data](np.random.default_rng(0).normal(size=shape)).astype(np.float32)
    ours, _ = run(kernel_spec, x, channels_last)
    (exact,) = expected(kernel_spec, [x])
    assert (np.abs(ours - exact) / np.maximum(np.abs(exact), 1)).max() <= 4 * np.finfo(np.float32).eps


@pytest.mark.parametrize("value", [0.0, 0.1, -12345.678, 3e25])
@pytest.mark.parametrize("schedule", [name for name in SCHEDULES if name != "rms"])
def test_a_constant_gives_exact_zeros(schedule, value):
    kernel_spec, shape, channels_last = SCHEDULES[schedule]
    assert not run(kernel_spec, np.full(shape, value, np.float32), channels_last)[0].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_nan_and_infinity_spread_as_in_torch(schedule, value):
    kernel_spec, shape, channels_last = SCHEDULES[schedule]
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x.flat[x.size // 3] = value
    ours, eager = run(kernel_spec, x, channels_last)
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(eager))


@pytest.mark.parametrize("kind", ["layer", "rms", "l2"])
def test_float16_outliers_do_not_overflow(kind):
    case = Case(spec(kind, 1024, dtype="float16"), (4, 1024))
    operands = case.operands()
    operands[0][:, ::5] = 60_000
    assert_right(case.spec, operands, [to_numpy(call(case.spec, list(map(to_torch, operands)))[0])])


@pytest.mark.parametrize("place", ["inside", "outside", "floor", "none"])
def test_each_place_of_epsilon(place):
    kernel_spec = spec("l2", 8, **BARE, eps=0.5, eps_place=place)
    x = np.outer([0, 0.01, 0.2, 3, np.nan], np.arange(8)).astype(np.float32)
    for y in run(kernel_spec, x, False):
        np.testing.assert_allclose(y, expected(kernel_spec, [x])[0], rtol=3e-7)


@pytest.fixture(params=supported_processors(), ids=lambda processor: processor.name)
def each_level(request, monkeypatch):
    monkeypatch.setenv(LEVEL_VARIABLE, request.param.name)
    monkeypatch.setattr(cpu, "load", cache(cpu.load.__wrapped__))
    _plans.clear()
    yield
    _plans.clear()


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh", "tanh", "erf", "softplus"])
def test_activations_over_their_whole_range(each_level, activation):
    kernel_spec = spec("affine", 8, **BARE, after=(f"{activation}(norm)",))
    magnitudes = np.concatenate([np.linspace(0, 12, 40_000), np.geomspace(1e-30, 3e38, 4_000)])
    x = np.concatenate([magnitudes, -magnitudes, [np.nan, np.inf] * 4]).astype(np.float32).reshape(-1, 8)
    with np.errstate(over="ignore", invalid="ignore"):
        (exact,) = expected(kernel_spec, [x])
    np.testing.assert_allclose(run(kernel_spec, x, False)[0], exact, rtol=2.5e-7, atol=1e-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_narrow_value_rounds_as_in_torch(each_level, dtype):
    narrow = getattr(torch, dtype)
    ulp = torch.finfo(narrow).eps
    weight = torch.tensor([1, 1.5, 1 + ulp / 2, 1 + 1.5 * ulp, -0.3, 7, 1e30, 0, 1, 0.5]).repeat(9)
    weight.view(torch.int32)[0] = 0x7FFFFFFF  # The NaN that a GPU makes.
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(narrow)[:, None].repeat(1, len(weight))
    kernel_spec = spec("affine", len(weight), bias=False, dtype=dtype, float32_parameters=True)
    y = call(kernel_spec, [x, weight])[0]
    torch.testing.assert_close(y, (x * weight).to(narrow), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("is_touched", [False, True])
def test_an_output_beyond_the_cache_streams_only_into_pages_that_exist(monkeypatch, is_touched):
    monkeypatch.setattr(cpu, "last_cache_bytes", lambda: 1 << 20)
    case, tables = Case(spec("layer", 500, **TINY), (2200, 500)), []
    monkeypatch.setattr(
        cpu, "_parallel_for", lambda begin, end, _, run, table: tables.append(table) or run(begin, end, table)
    )
    (x,) = case.operands()
    y = np.frombuffer(mmap.mmap(-1, x.nbytes, mmap.MAP_PRIVATE), x.dtype).reshape(x.shape)
    if is_touched:
        y[:] = 1
    variant = Variant(case.spec)
    cpu.launcher(variant, (1, len(x)), torch.device("cpu"))(x.ctypes.data, y.ctypes.data)
    assert np.frombuffer(*tables, np.int64)[call_fields(variant).index("streams")] == is_touched
    assert_right(case.spec, [x], [y])


def test_offsets_beyond_two_to_the_31():
    """Runs just the last row of a block that is mapped but never touched."""
    rows, variant = 2**24 + 1, Variant(spec("rms", 256, **BARE, dtype="float16"))
    x, y = (np.frombuffer(mmap.mmap(-1, rows * 512), np.float16).reshape(rows, 256) for _ in range(2))
    x[-1] = np.arange(256)
    table = np.array([x.ctypes.data, y.ctypes.data, 0, 0, 0, 1, rows])
    cpu.load(variant).run(ctypes.c_int64(rows - 1), ctypes.c_int64(rows), table.tobytes())
    assert_right(variant.spec, [x[-1:]], [y[-1:]])


def test_each_schedule_at_each_level(each_level):
    cases = [Case(BLOCK, (9, 77)), Case(CHANNELS, (2, 21, 3, 91)), Case(GROUP, (1, 30, 91, 91))]
    for case in cases:
        for order in "CF":
            tensors = list(map(to_torch, case.operands()))
            if order == "F" and len(case.shape) == 4:
                tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
            assert_right(case.spec, case.operands(), list(map(to_numpy, call(case.spec, tensors))))
    rows = Case(spec("layer", 21), (37, 21))
    x, *others = map(to_torch, rows.operands())
    assert_right(
        rows.spec, rows.operands(), list(map(to_numpy, call(rows.spec, [x.T.contiguous().T, *others])))
    )


def test_a_kernel_loads_into_a_fragmented_address_space():
    """The only free page among the old mappings fits its constants, but is 8 GB from where its code fits."""
    variant = Variant(GROUP, "first")
    symbol, code = symbol_of(variant, host_processor()), object_code(variant, host_processor())
    script = f"""
import ctypes, mmap, sys
from normfuse.runtime import cpu
libc, code = ctypes.CDLL(None), sys.stdin.buffer.read()
libc.mmap.restype = ctypes.c_void_p
def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
first = cpu.LoadedKernel({symbol!r}, code)
hole, wall = reserve(mmap.PAGESIZE), reserve(8 << 30)
while reserve(mmap.PAGESIZE) > wall:
    pass
libc.munmap(ctypes.c_void_p(hole), mmap.PAGESIZE)
cpu.LoadedKernel({symbol!r}, code)
"""
    assert subprocess.run([sys.executable, "-c", script], input=code).returncode == 0

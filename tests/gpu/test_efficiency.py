"""What the benchmark's kernels of 1 MB and more ask of a GPU with 132 multiprocessors, by counting."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from normfuse.doctor.cases import CASES, NormCase, maps
from normfuse.runtime.torch import operator_call
from tests.emulator import ACCESS

SECTOR, WARP = 32, 32
LARGE = [case for case in CASES["cuda"] if math.prod(case.shape) * case.dtype.itemsize >= 2**20]
GROUPS = {"groups": 32, "dtype": "float16"}
_EMBEDDING = {"before": "x + pre_bias + shift", "after": ("silu(norm)",)}
_SUM = {"before": "residual + (x + pre_bias)", "after": ("silu(norm)", "before")}
_FOLDED = {"before": "x + pre_bias + residual", "after": ("relu(norm)",), "weight": False, "bias": False}
BETWEEN_CONVOLUTIONS = [
    *maps("U-Net", "group", [(2, 320, 64, 64), (2, 960, 32, 32)], True, **GROUPS, **_EMBEDDING),
    *maps("decoder", "group", [(1, 512, 64, 64), (1, 256, 256, 256)], True, **GROUPS, **_SUM),
    *maps(
        "ResNet",
        "group",
        [(64, 64, 56, 56), (64, 2048, 7, 7)],
        True,
        **GROUPS,
        after=("relu(norm + residual)",),
    ),
    *maps("folded", "affine", [(64, 256, 56, 56), (64, 2048, 7, 7)], True, dtype="float16", **_FOLDED),
]


def numbered(*columns):
    """For each row, the number of its distinct value."""
    return np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)[1].ravel()


def requests(accesses):
    """The same instruction, run for the same time by the threads of one warp, is one request."""
    place = numbered(accesses["block"], accesses["thread"], accesses["site"])
    order = np.argsort(place, kind="stable")
    turn = np.empty_like(place)
    turn[order] = np.arange(len(place)) - np.searchsorted(place[order], place[order])
    return numbered(accesses["block"], accesses["thread"] // WARP, accesses["site"], turn)


def share_of_sectors_used(accesses):
    request = requests(accesses)
    distinct = np.unique(numbered(request, accesses["address"]), return_index=True)[1]
    return accesses["bytes"][distinct].sum() / (
        SECTOR * (numbered(request, accesses["address"] // SECTOR).max() + 1)
    )


def share_of_lanes_used(loads):
    """A request takes a warp as long however few of its threads take part. A vector counts once a pass."""
    vectors = numbered(loads["block"], loads["phase"], loads["address"]).max() + 1
    return vectors / (WARP * (requests(loads).max() + 1))


def within(accesses, tensor):
    offsets = accesses["address"] - tensor.data_ptr()
    return accesses[(offsets >= 0) & (offsets < tensor.nbytes)]


def run(emulator, case, blocks):
    """The operands and the outputs, by name. The emulator has run and traced a sample of the blocks."""
    spec, layout = case.spec, torch.channels_last if case.channels_last else torch.contiguous_format
    x = torch.empty(case.shape, dtype=case.dtype, device="cuda", memory_format=layout)
    others = {"x": x, "residual": torch.empty_like(x), "shift": x.new_empty(*case.shape[:2], 1, 1)}
    operands = {name: others.get(name, x.new_empty(spec.channels)) for name in spec.operands}
    emulator.sample(blocks)
    operator, arguments = operator_call(spec, list(operands.values()))
    outputs = operator(*arguments) if len(case.spec.outputs) > 1 else [operator(*arguments)]
    return operands | dict(zip(case.spec.outputs, outputs, strict=True))


def least_share_of_sectors(case, launch_count):
    """One pass reads a slab of ten-channel groups 80 bytes at a time, and its neighbours use the other 16."""
    is_half = (
        case.channels_last and case.spec.groups > 1 and launch_count == 1 and case.spec.channels % 5 == 0
    )
    return 0.8 if is_half else 0.9


@pytest.mark.parametrize("case", LARGE + BETWEEN_CONVOLUTIONS, ids=str)
def test_fills_the_gpu_and_wastes_little(emulator, case):
    tensors = run(emulator, case, blocks=16 if fits_on_the_chip(case) else 1)
    launches = emulator.launches
    assert 1 <= len(launches) <= {"group": 2, "response": 3}.get(case.spec.kind, 1)
    least_share = least_share_of_sectors(case, len(launches))
    for launch, trace in zip(launches, emulator.traces, strict=True):
        assert launch.blocks >= 128  # The most that clusters of eight can have on 132 multiprocessors.
        if len(loads := within(trace, tensors["x"])):
            assert share_of_sectors_used(loads) >= least_share
            assert share_of_lanes_used(loads[loads["bytes"] == 16]) >= 0.9
    assert share_of_sectors_used(within(trace, tensors["y"])) >= least_share


def passes_over(tensor, emulator, writes=False):
    """How often the launches read, or write, each byte of a tensor that they touch."""
    total = 0
    for trace in emulator.traces:
        accesses = within(trace[trace["writes"] == writes], tensor)
        total += len(accesses) / len(np.unique(accesses["address"])) if len(accesses) else 0
    return total


def fits_on_the_chip(case):
    """Up to 512 KB for each statistic, or for each slab of whole groups and whole vectors."""
    spec, size = case.spec, case.dtype.itemsize
    if spec.kind != "group":
        return spec.kind != "response"
    channels = spec.channels // spec.groups
    if case.channels_last:
        channels = max(math.lcm(channels, 16 // size), 32 // size)
    is_small = not case.channels_last or math.prod(case.shape) * size <= 40e6
    return channels * math.prod(case.shape[2:]) * size <= (512 << 10 if is_small else 32 << 10)


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in CASES["cuda"] + BETWEEN_CONVOLUTIONS
        if case.spec.axis == 1 or case.spec.channels > 16384
    ],
    ids=str,
)
def test_what_fits_on_the_chip_is_read_once_in_one_launch(emulator, case):
    tensors = run(emulator, case, blocks=1)
    is_one_pass, keeps_sum = fits_on_the_chip(case), "before" in case.spec.after
    assert len(emulator.launches) == (1 if is_one_pass else 2)
    # Where the sum is an output, the first of two launches writes it, and the second reads nothing else.
    assert passes_over(tensors["x"], emulator) == (1 if is_one_pass or keeps_sum else 2)
    assert "residual" not in tensors or passes_over(tensors["residual"], emulator) == 1
    assert all(passes_over(tensors[name], emulator, writes=True) == 1 for name in case.spec.outputs)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_candidates_offer_one_pass_and_two(emulator, channels_last):
    (case,) = maps("", "group", [(16, 320, 64, 64)], channels_last, **GROUPS)
    counts = []
    for schedule in (1, 2):
        emulator.driver.emulator_reset()
        run(emulator, replace(case, spec=replace(case.spec, schedule=schedule)), blocks=1)
        counts.append(len(emulator.launches))
    assert counts == [1, 2]


@pytest.mark.parametrize(("schedule", "passes"), [(0, 2), (1, 1)])
def test_one_candidate_computes_a_response_norms_gelu_once(emulator, schedule, passes):
    spec = next(case.spec for case in CASES["cuda"] if case.spec.kind == "response")
    tensors = run(emulator, NormCase("", replace(spec, schedule=schedule), (2, 14, 14, 384)), blocks=1)
    assert passes_over(tensors["x"], emulator) == passes


def test_the_counts_see_waste():
    accesses = np.zeros(32, ACCESS)
    accesses["thread"], accesses["bytes"] = np.arange(32), 16
    accesses["address"] = accesses["thread"] // 2 * 32  # Every other vector, twice.
    assert share_of_sectors_used(accesses) == 0.5 == share_of_lanes_used(accesses)

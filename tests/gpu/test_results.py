from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from normfuse.formats.cuda_program import UNLIMITED
from normfuse.formats.variant import Variant
from normfuse.runtime.torch import operator_call
from normfuse.runtime.torch.standard import standard
from tests.emulator import FOLDER as EMULATED
from tests.gpu.catalogue import TESTED
from tests.gpu.gpus import array_of
from tests.kernels import functions
from tests.kernels.cases import Case, assert_right, expected

SHAPES = {
    "narrow-rows": [(1, 64), (3, 23, 64)],
    "rows": [(7, 768)],
    "rows-with-all": [(3, 3, 1160)],
    "odd-rows": [(2, 9, 77)],
    "half-vector-rows": [(37, 100)],
    "rms-rows": [(3, 4096)],
    "widest-rows": [(2, 16384)],
    "l2-rows": [(70, 6)],
    "affine-rows": [(33, 40)],
    "wide-rows": [(2, 1, 20000)],
    "chunked-rows": [(2, 50000)],
    "planes": [(3, 12, 2, 2), (2, 12, 7, 7), (2, 12, 20, 36), (2, 12, 100, 84)],
    "planes-with-all": [(2, 8, 8, 8), (2, 8, 3, 5), (2, 8, 120, 104)],
    "instance-planes": [(3, 3, 24), (1, 3, 50000)],
    "affine-planes": [(3, 5, 1, 4), (2, 5, 3, 3), (2, 5, 50, 50)],
    "slabs": [(2, 9, 7, 40), (3, 37, 37, 40)],
    "slabs-with-all": [(2, 5, 3, 44), (1, 50, 47, 44)],
    "instance-slabs": [(2, 3, 2, 16), (2, 35, 35, 16)],
    "strips": [(2, 1, 3, 1052), (1, 10, 11, 1052)],
    "unet-slabs": [(2, 3, 5, 160), (2, 26, 28, 160)],
    "decoder-slabs": [(1, 1, 1, 128), (2, 3, 3, 128), (1, 30, 34, 128)],
    "resnet-slabs": [(2, 7, 7, 64), (1, 28, 28, 64)],
    "broad-slabs": [(2, 1, 2, 240), (1, 13, 12, 240)],
    "packed-planes": [(2, 6, 3, 3), (2, 6, 40, 96)],
    "epilogue-rows": [(2, 7, 7, 64)],
    "clustered-rows": [(2, 32768)],
    "tall-columns": [(1, 2100, 3, 4)],
    "rows-with-more-threads": [(3, 768)],
    "rows-with-fewer-threads": [(3, 4096)],
    "columns": [(1, 96, 5, 7), (2, 96, 12, 14)],
    "deep-columns": [(2, 300, 3, 1), (2, 300, 6, 6)],
    "odd-columns": [(2, 33, 8, 35)],
    "l2-columns": [(2, 3, 40, 28)],
    "dual-adaln-rows": [(2, 5, 48)],
    "gated-rows": [(3, 7, 40)],
    "rotary-rows": [(2, 9, 40)],
    "sandwich-rows": [(3, 11, 72)],
    "wide-sandwich-rows": [(2, 2, 1000)],
    "prelu-planes": [(2, 20, 333), (2, 20, 332)],
    "response-planes": [(2, 20, 3, 5), (1, 20, 70, 64)],
    "response-slabs": [(2, 3, 5, 20), (1, 40, 41, 20)],
    "response-slabs-with-one-gelu": [(2, 3, 5, 20), (1, 40, 41, 20)],
}


def case_of(name, shape):
    """Modulation as models have it: the same for all positions, or for all samples."""
    variant = TESTED[name]
    if variant.layout == "first":
        per_channel = (*shape[:2], *[1] * (len(shape) - 2))
        shapes = {"scale": (1, *shape[1:]), **dict.fromkeys(variant.uniform, per_channel)}
    elif variant.spec.kind in ("group", "response") and variant.spec.axis == -1:
        shapes = {"scale": (shape[0], 1, 1, shape[-1]), "shift": (1, *shape[1:])}
    elif variant.spec.axis == 1:
        shapes = {"scale": (*shape[:2], 1, 1), "shift": (1, *shape[1:])}
    else:
        shapes = {"scale": (shape[0], 1, shape[-1]), "shift": shape[-1:]}
    return Case(variant.spec, shape, shapes)


@pytest.mark.parametrize("name", TESTED)
def test_gives_the_formula_at_any_alignment(gpu, name):
    variant = TESTED[name]
    for i, shape in enumerate(SHAPES[name]):
        operands = case_of(name, shape).operands(seed=i)
        for misaligned in (None, variant.spec.operands[-i % len(operands)]):
            assert_right(variant.spec, operands, gpu.run(variant, operands, [misaligned]))


def is_one_pass(plan):
    return plan.launches[0].kernel.startswith("hold")


def run_plan(gpu, variant, plan, operands):
    """Most of a plan's limits only say when it is the fastest. What registers hold is a real limit."""
    most_positions = plan.most_positions if is_one_pass(plan) else UNLIMITED
    plan = replace(plan, least_batch=0, most_rows=UNLIMITED, most_positions=most_positions)
    gpu.substitute(replace(gpu.program(variant), plans=(plan, gpu.program(variant).plans[-1])))
    outputs = gpu.run(variant, operands)
    assert plan.admits(gpu.calls[-1][1], aligned=True)
    return outputs


def kinds_of_plans(gpu, variant, positions):
    """One for each kernel and size of cluster, and the largest and the smallest blocks of two passes."""
    kinds = {}
    for plan in gpu.program(variant).plans:
        first = plan.launches[0]
        if (first.cluster == 1 or gpu.has_clusters) and (
            positions <= plan.most_positions or not is_one_pass(plan)
        ):
            kinds.setdefault((first.kernel, first.cluster if is_one_pass(plan) else first.warps), plan)
    return kinds.values()


def positions_of(variant, shape):
    return int(np.prod(shape[1:])) // variant.spec.channels


@pytest.mark.parametrize("name", TESTED)
def test_every_plan_gives_the_formula(gpu, name):
    variant, shape = TESTED[name], SHAPES[name][-1]
    operands = case_of(name, shape).operands()
    for plan in kinds_of_plans(gpu, variant, positions_of(variant, shape)):
        assert_right(variant.spec, operands, run_plan(gpu, variant, plan, operands))


@pytest.mark.parametrize("name", ["planes", "slabs", "slabs-with-all"])
def test_one_pass_holds_all_that_its_plans_admit(gpu, name):
    variant = TESTED[name]
    plans = [plan for plan in gpu.program(variant).plans if is_one_pass(plan)]
    largest = max(plans, key=lambda plan: plan.most_positions)
    for plan in [*(plan for plan in plans if plan.launches[0].cluster == 1), *[largest] * gpu.has_clusters]:
        sizes = (
            plan.most_positions // plan.lanes * plan.lanes
            if variant.layout == "first"
            else plan.most_positions,
            1,
        )
        shape = (
            (1, variant.spec.channels, *sizes)
            if variant.layout == "first"
            else (1, *sizes, variant.spec.channels)
        )
        operands = case_of(name, shape).operands()
        assert_right(variant.spec, operands, run_plan(gpu, variant, plan, operands))


def test_a_wide_sum_is_not_rounded_in_any_plan(gpu):
    spec = replace(TESTED["decoder-slabs"].spec, channels=16, groups=4, dtype="float16", float32_sum=True)
    operands = Case(spec, (1, 9, 9, 16)).operands()
    operands[0] += 1000  # Rounding the sum would lose a good part of its spread.
    exact = expected(spec, [operand.astype(np.float64) for operand in operands])
    for plan in kinds_of_plans(gpu, Variant(spec), 81):
        for output, y in zip(run_plan(gpu, Variant(spec), plan, operands), exact, strict=True):
            np.testing.assert_allclose(output, y, rtol=2**-11, atol=1e-3)


def _outliers(x):
    x.flat[0], x.flat[x.size // 2] = 6e4, -3e4  # Kernels sum around the first element.
    return x


HARD_INPUTS = {
    "large mean": lambda x: x + 1e4,
    "constant": lambda x: np.full_like(x, 12345.678),
    "outliers": _outliers,
}
ONE_OF_EACH = [
    ("rows", 0),
    ("narrow-rows", 1),
    ("half-vector-rows", 0),
    ("wide-rows", 0),
    ("chunked-rows", 0),
    ("planes", 2),
    ("planes", 3),
    ("slabs", 0),
    ("slabs", 1),
    ("unet-slabs", 1),
    ("columns", 1),
    ("deep-columns", 1),
]


def hard_operands(name, shape_index, change):
    operands = case_of(name, SHAPES[name][shape_index]).operands()
    operands[0] = change(operands[0].astype(np.float64)).astype(operands[0].dtype)
    return operands


@pytest.mark.parametrize("hard", HARD_INPUTS)
@pytest.mark.parametrize(("name", "shape_index"), ONE_OF_EACH)
def test_hard_inputs_lose_no_accuracy(gpu, name, shape_index, hard):
    operands = hard_operands(name, shape_index, HARD_INPUTS[hard])
    assert_right(TESTED[name].spec, operands, gpu.run(TESTED[name], operands))


@pytest.mark.parametrize("hard", HARD_INPUTS)
@pytest.mark.parametrize("name", ["planes", "slabs"])
def test_hard_inputs_lose_no_accuracy_in_any_plan(gpu, name, hard):
    variant, operands = TESTED[name], hard_operands(name, -1, HARD_INPUTS[hard])
    for plan in kinds_of_plans(gpu, variant, positions_of(variant, SHAPES[name][-1])):
        assert_right(variant.spec, operands, run_plan(gpu, variant, plan, operands))


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize(("name", "shape_index"), [*ONE_OF_EACH, ("affine-rows", 0), ("l2-rows", 0)])
def test_nan_and_infinity_spread_as_in_torch(gpu, name, shape_index, special):
    variant = TESTED[name]
    operands = hard_operands(name, shape_index, lambda x: np.where(x == x.flat[-1], special, x))
    tensors = gpu.tensors(variant, operands)
    ours, theirs = gpu.call(variant, tensors)[0], standard(variant.spec, tensors)[0]
    assert not theirs.isfinite().all() or "relu" in variant.spec.functions
    assert torch.equal(ours.isnan(), theirs.isnan()) and torch.equal(ours.isinf(), theirs.isinf())


@pytest.mark.parametrize("kernel", functions.SPECS, ids=lambda kernel: kernel.after[0])
def test_functions_over_their_whole_range(gpu, kernel):
    functions.assert_accurate(kernel, gpu.run(Variant(kernel), [functions.X]))


def test_a_zero_vector_stays_zero_without_an_epsilon(gpu):
    operands = hard_operands("l2-columns", 0, np.zeros_like)
    assert not gpu.run(TESTED["l2-columns"], operands)[0].any()


def test_a_group_of_millions_fills_a_gpu(gpu):
    variant, positions = TESTED["planes"], 700 * 500
    operands = case_of("planes", (1, 12, 700, 500)).operands()
    operands[0] += 1e4
    assert_right(variant.spec, operands, gpu.run(variant, operands))
    first_launch = gpu.program(variant).plan_for((1, positions), aligned=True).launches[0]
    assert first_launch.blocks.at(1, positions) > 2 * 132  # The multiprocessors of an H100.


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("narrow-rows", (64,)),
        ("chunked-rows", (50000,)),
        ("instance-planes", (3, 24)),
        ("instance-planes", (3, 50000)),
        ("slabs", (17, 17, 40)),
        ("slabs", (40, 40, 40)),
        ("broad-slabs", (4, 4, 240)),
        ("columns", (96, 8)),
    ],
)
def test_more_than_two_billion_elements(gpu, name, sample, offset):
    variant, batch = TESTED[name], 2**31 // int(np.prod(sample)) + 3
    operands = case_of(name, (1, *sample)).operands()
    tensors = gpu.tensors(variant, operands)
    tensors[0], last_sample = gpu.empty(variant, (batch, *sample), variant.spec.dtype, offset), tensors[0]
    tensors[0][-1:] = last_sample
    gpu.only_last(2 / batch)
    assert_right(variant.spec, operands, [array_of(gpu.call(variant, tensors)[0][-1:])])


def test_zero_rows_launch_nothing(gpu):
    variant = TESTED["rows"]
    operator, arguments = operator_call(
        variant.spec, gpu.tensors(variant, Case(variant.spec, (0, 768)).operands())
    )
    assert operator(*arguments).shape == (0, 768) and not gpu.calls


def test_threads_get_their_own_results_and_the_same_bits(gpu):
    variant = TESTED["slabs"]
    inputs = [case_of("slabs", (5, 4, 4, 40)).operands(seed) for seed in range(4)]
    alone = [gpu.run(variant, operands)[0] for operands in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda operands: gpu.run(variant, operands)[0], inputs * 3))
    np.testing.assert_array_equal(together, alone * 3)


@pytest.mark.skipif(EMULATED, reason="the emulator has no graphs")
@pytest.mark.parametrize("name", ["rows", "planes"])
def test_a_cuda_graph_replays_the_kernels(gpu, name):
    """Capture records only the current stream's work, so this also shows that they run there."""
    variant, case = TESTED[name], case_of(name, SHAPES[name][-1])
    tensors, graph = gpu.tensors(variant, case.operands(0)), torch.cuda.CUDAGraph()
    gpu.call(variant, tensors)
    with torch.cuda.graph(graph):
        outputs = gpu.call(variant, tensors)
    for tensor, fresh in zip(tensors, gpu.tensors(variant, case.operands(1)), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_right(variant.spec, case.operands(1), list(map(array_of, outputs)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(gpu):
    gpu.device, operands = "cuda:1", case_of("rows", (7, 768)).operands()
    assert_right(TESTED["rows"].spec, operands, gpu.run(TESTED["rows"], operands))
    assert torch.cuda.current_device() == 0

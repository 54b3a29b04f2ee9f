"""What the fuse pass leaves out of a kernel. No kernel is built, so the rules for a GPU need none."""

import pytest

from normfuse.frontends.torch.write_target import TorchTarget
from normfuse.passes.fuse.rules import fuse_response_norm
from normfuse.passes.remarks import Reason
from normfuse.passes.target import RuntimeCosts
from normfuse.passes.trials import KernelTrial
from tests.passes.checking import assert_stays, compiled, graph_of, lines, op_names

KERNELS = TorchTarget(lambda spec: True)
X = "x: float32[n, 2] = input()"
OVER_AXIS_1 = "statistic='variance', axes=(1,), eps=0.1"
NORM = lines(X, f"h0: float32[n, 2] = Norm(x, {OVER_AXIS_1})")
SECOND_NORM = f"y: float32[n, 2] = Norm(h0, {OVER_AXIS_1})"
IMAGE_NORM = lines("x: float32[n, 2, 4] = input()", f"h: float32[n, 2, 4] = Norm(x, {OVER_AXIS_1})")
PAD = (
    "y: float32[n, 2, 6] = Pool(h, axes=(2,), takes='zeros', pad_mode='zeros', pads=((0, 0), (0, 0), (1, 1)))"
)

GRAPHS = {
    "a weight of another dtype": (
        "Norm",
        X,
        "g: float16[2] = constant([2, 3])",
        f"y: float32[n, 2] = Norm(x, weight=g, along=(1,), {OVER_AXIS_1})",
    ),
    "a run-time weight with one element": (
        "Norm",
        X,
        "g: float32[1] = input()",
        f"y: float32[n, 2] = Norm(x, weight=g, along=(1,), {OVER_AXIS_1})",
    ),
    "a run-time number of channels": (
        "Norm",
        "x: float32[n, c, 4] = input()",
        f"y: float32[n, c, 4] = Norm(x, {OVER_AXIS_1})",
    ),
    "a scale of unknown shape": (
        "Norm",
        X,
        "s: float32 = input()",
        f"y: float32[n, 2] = Norm(x, scale=s, {OVER_AXIS_1})",
    ),
    "a sum with no addend of the full shape": (
        "Sum Kernel",
        "a: float32[n, 1] = input()",
        "b: float32[1, 2] = input()",
        "h0: float32[n, 2] = Sum(a, b, coefficients=(1, 1))",
        SECOND_NORM,
    ),
    "a power with no expression": (
        "Kernel Product",
        NORM,
        "y: float32[n, 2] = Product(h0, exponents=(1.5,))",
    ),
    "too many operations": (
        "Kernel Product",
        NORM,
        *(f"h{i + 1}: float32[n, 2] = Product(h{i}, exponents=(2,))" for i in range(5)),
        "y: float32[n, 2] = Product(h5, exponents=(2,))",
    ),
    "too many operands": (
        "Kernel Sum",
        NORM,
        *(f"r{i}: float32[n, 2] = input()" for i in range(12)),
        *(f"h{i + 1}: float32[n, 2] = Sum(h{i}, r{i}, coefficients=(1, 1))" for i in range(11)),
        "y: float32[n, 2] = Sum(h11, r11, coefficients=(1, 1))",
    ),
    "a second norm over another axis": (
        "Kernel Kernel",
        IMAGE_NORM,
        "y: float32[n, 2, 4] = Norm(h, statistic='variance', axes=(2,), eps=0.1)",
    ),
    "a second norm whose result may be broadcast": (
        "Kernel Kernel",
        NORM,
        "gate: float32[m, 2] = input()",
        f"h1: float32[n, 2] = Norm(h0, {OVER_AXIS_1})",
        "y: float32[m, 2] = Product(h1, gate, exponents=(1, 1))",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_what_a_kernel_cannot_take_stays_outside(name):
    expected, *statements = GRAPHS[name]
    assert op_names(lines(*statements, "return y"), KERNELS) == expected


@pytest.mark.parametrize(
    ("text", "has_kernel", "expected"),
    [
        (lines(IMAGE_NORM, PAD), lambda spec: not spec.pads, "Kernel Pool"),
        (lines(NORM, SECOND_NORM), lambda spec: not spec.then, "Kernel Kernel"),
    ],
    ids=["padding", "a second norm"],
)
def test_a_kernel_grows_only_into_one_that_the_target_has(text, has_kernel, expected):
    assert op_names(lines(text, "return y"), KERNELS) == "Kernel"
    assert op_names(lines(text, "return y"), TorchTarget(has_kernel)) == expected


@pytest.mark.parametrize(
    ("site", "trial", "why"),
    [
        ("0", KernelTrial(failure="no driver"), "its kernel cannot run here: no driver"),
        ("0", KernelTrial(hopeless="it is too small"), "it is too small"),
        ("0", KernelTrial(speedup=0.5), "its kernel ran at 0.50x"),
        ("fuse", KernelTrial(speedup=0.5), "the whole graph ran at 0.50x"),
    ],
)
def test_a_kernel_that_lost_its_trial_is_left_out(site, trial, why):
    assert_stays(lines(NORM, "return h0"), why, KERNELS, trials={site: trial})


def test_a_norm_over_the_batch_is_reported_as_a_batch_norm_in_training():
    text = lines(NORM.replace("axes=(1,)", "axes=(0,)"), "return h0")
    assert_stays(text, "it takes its statistics from the batch", KERNELS)


@pytest.mark.parametrize("tensor", ["float64[n, 2, 4]", "float32[n, c, 4]"])
def test_a_response_norm_needs_a_kernel_dtype_and_fixed_channels(tensor):
    graph = graph_of(
        lines(f"x: {tensor} = input()", f"y: {tensor} = ResponseNorm(x, axis=1, eps=0.1)", "return y")
    )
    assert fuse_response_norm(graph, *graph, KERNELS, "", {}, ()).reason == Reason.NO_KERNEL


# Convolutions.

GPU = TorchTarget(lambda spec: True, runtime=RuntimeCosts(separate_conv_bias=True, fuses_conv_bias=True))
IMAGE = "float32[n, 2, 2, 2]"
CONV = lines(
    f"x: {IMAGE} = input()",
    "w: float32[2, 2, 1, 1] = constant([1, 2, 3, 4])",
    "b: float32[2] = constant([5, 6])",
    f"h: {IMAGE} = Conv(x, weight=w, bias=b, strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))",
)
CONV_RELU = lines(CONV, f"y: {IMAGE} = Function(h, name='relu')")


def with_residual(name):
    return lines(
        CONV,
        "per_sample: float32[n, 1, 1, 1] = input()",
        "half: float16[n, 2, 2, 2] = input()",
        f"total: {IMAGE} = Sum(h, {name}, coefficients=(1, 1))",
        f"y: {IMAGE} = Function(total, name='relu')",
    )


def transposed(order, call="Norm(turned, statistic='variance', axes=(3,), eps=0.1)"):
    return lines(CONV, f"turned: {IMAGE} = Transpose(h, order={order})", f"y: {IMAGE} = {call}")


CONVOLUTIONS = {
    "a ReLU": (CONV_RELU, "ConvRelu"),
    "a residual": (with_residual("x"), "ConvRelu"),
    "another activation": (CONV_RELU.replace("relu", "silu"), "Conv Kernel"),
    "a run-time bias": (CONV_RELU.replace("constant([5, 6])", "input()"), "Conv Function"),
    "no batch": (CONV_RELU.replace("n, 2, 2, 2", "2, 2, 2"), "Conv Function"),
    "uneven padding": (CONV_RELU.replace("(0, 0)))", "(1, -1)))"), "Conv Kernel"),
    "run-time padding": (CONV_RELU.replace("((0, 0), (0, 0))", "None"), "Conv Kernel"),
    "transposed": (CONV_RELU.replace("bias=b", "bias=b, transposed=True"), "Conv Kernel"),
    "one dimension": (
        CONV_RELU.replace("2, 2, 2", "2, 2")
        .replace("1, 1]", "1]")
        .replace("(1, 1)", "(1,)")
        .replace(" (0, 0)", ""),
        "Conv Kernel",
    ),
    "a dtype with no kernel": (
        CONV_RELU.replace("float32", "float64").replace("relu", "silu"),
        "Conv Function",
    ),
    "a residual that broadcasts": (with_residual("per_sample"), "Conv Kernel"),
    "a residual of another dtype": (with_residual("half"), "Conv Kernel Sum Function"),
    "its own result as residual": (with_residual("h"), "Conv Kernel"),
    "a sum that is no bias": (
        lines(
            f"x: {IMAGE} = input()", f"r: {IMAGE} = input()", f"y: {IMAGE} = Sum(x, r, coefficients=(1, 1))"
        ),
        "Sum",
    ),
    "channels last for a norm": (transposed((0, 2, 3, 1)), "Conv Transpose Kernel"),
    "another transpose for a norm": (transposed((0, 1, 3, 2)), "Conv Kernel Transpose Kernel"),
    "channels last for no norm": (transposed((0, 2, 3, 1), "Opaque(turned)"), "Conv Kernel Transpose Opaque"),
}


def ops_on_a_gpu(text, **options):
    """A graph with no norm is left alone, so this adds one, and leaves its kernel out of the result."""
    text = lines(text, "rows: float32[n, 2] = input()", f"z: float32[n, 2] = Norm(rows, {OVER_AXIS_1})")
    return op_names(lines(text, "return y, z"), GPU, **options).removesuffix(" Kernel")


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_where_the_bias_of_a_convolution_goes(name):
    text, expected = CONVOLUTIONS[name]
    assert ops_on_a_gpu(text) == expected


@pytest.mark.parametrize(
    ("sites", "expected"), [(["conv0"], "Conv Kernel"), (["conv0", "bias0"], "Conv Function")]
)
def test_a_fused_bias_that_lost_its_trial_is_left_out(sites, expected):
    assert ops_on_a_gpu(CONV_RELU, trials=dict.fromkeys(sites, KernelTrial(speedup=0.5))) == expected


# Rotary embeddings.

HEADS = "float32[n, 2, 3, 5, 4]"
HALF_HEADS = "float32[n, 2, 3, 5, 2]"
RMS = "statistic='mean_square', axes=(4,), eps=0.1"
QUERY = lines(f"x: {HEADS} = input()", f"q: {HEADS} = Norm(x, {RMS})")


def rotated(query=QUERY, cos="float32[5, 4]", sin="float32[5, 4]", half=HALF_HEADS):
    return lines(
        query,
        f"cos: {cos} = input()",
        f"sin: {sin} = input()",
        f"low: {half} = result()",
        f"high: {half} = result()",
        "low, high = Split(q, axis=4, positions=(range(0, 2), range(2, 4)))",
        f"negated: {half} = Sum(high, coefficients=(-1,))",
        f"swapped: {HEADS} = Concat(negated, low, axis=4)",
        f"first: {HEADS} = Product(q, cos, exponents=(1, 1))",
        f"second: {HEADS} = Product(swapped, sin, exponents=(1, 1))",
        f"y: {HEADS} = Sum(first, second, coefficients=(1, 1))",
        "return y",
    )


def rotates_in_a_kernel(text, has_kernel=lambda spec: len(spec.outputs) == 1, **options):
    """By default a kernel has one output, so that it cannot take the first product alone."""
    return "norm * table" in lines(*compiled(text, target=TorchTarget(has_kernel), **options)[0])


NO_ROTATIONS = {
    "an activation comes first": rotated(
        lines(QUERY.replace("q:", "normed:"), f"q: {HEADS} = Function(normed, name='relu')")
    ),
    "a table has one column": rotated(cos="float32[5, 1]"),
    "a table has no known shape": rotated(sin="float32"),
    "the tables need four strides": rotated(cos="float32[n, 1, 3, 1, 4]", sin="float32[n, 1, 3, 1, 4]"),
    "the tables differ in dtype": rotated(sin="wide[5, 4]")
    .replace("float32", "float16")
    .replace("wide", "float32"),
    "the halves have no known shape": rotated(half="float32"),
}


@pytest.mark.parametrize("name", NO_ROTATIONS)
def test_a_rotation_that_no_kernel_computes_stays(name):
    assert not rotates_in_a_kernel(NO_ROTATIONS[name])


def test_a_rotation_is_fused_only_if_the_target_has_that_kernel():
    assert rotates_in_a_kernel(rotated())
    assert not rotates_in_a_kernel(rotated(), lambda spec: spec.after == ("norm",))


def test_a_rotation_of_joined_streams_that_lost_its_trial_is_left_out():
    stream = "float32[n, 1, 3, 5, 4]"
    text = rotated(
        lines(
            *(f"{name}: {stream} = input()\n{name}_q: {stream} = Norm({name}, {RMS})" for name in "ab"),
            f"q: {HEADS} = Concat(a_q, b_q, axis=1)",
        )
    )
    assert rotates_in_a_kernel(text)
    assert not rotates_in_a_kernel(text, trials={"rotary2": KernelTrial(speedup=0.5)})

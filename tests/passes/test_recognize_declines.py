"""Graphs that are nearly a norm, an activation or a bias, and must not be taken for one."""

import pytest

from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.frontends.torch.write_target import TorchTarget
from normfuse.passes.operators import has_operator
from normfuse.passes.unbiased import correct_outside
from tests.passes.checking import assert_stays, graph_of, lines, op_names

STATISTIC = lines(
    "x: float32[n, 2] = input()",
    "eps: float32[()] = constant([0.25])",
    "square: float32[n, 2] = Product(x, exponents=(2,))",
    "mean: float32[n, 1] = Reduce(square, statistics=('mean',), axes=(1,))",
)
PADDED = lines(STATISTIC, "padded: float32[n, 1] = Sum(mean, eps, coefficients=(1, 1))")
QUOTIENT = "y: float32[n, 2] = Product(x, padded, exponents=(1, -0.5))"
RMS_NORM = lines(PADDED, QUOTIENT)
WEIGHTED = "y: float32[n, 2] = Product(x, g, padded, exponents=(1, 1, -0.5))"


def rescaled(factors):
    """An RMS norm over `c` channels, whose statistic is multiplied by a function of `c`."""
    return lines(
        STATISTIC,
        "count: float32[()] = size(c)",
        "one: float32[()] = constant([1])",
        "fewer: float32[()] = Sum(count, one, coefficients=(1, -1))",
        f"scaled: float32[n, 1] = Product(mean, {factors})",
        "padded: float32[n, 1] = Sum(scaled, eps, coefficients=(1, 1))",
        QUOTIENT,
    ).replace("n, 2", "n, c")


LOOK_ALIKES = {
    "a negative epsilon": ("its epsilon is negative", RMS_NORM.replace("0.25", "-0.25")),
    "two roots": (
        "it is not one quotient by one root",
        PADDED,
        "other: float32[n, 1] = Sum(mean, eps, coefficients=(1, 2))",
        "y: float32[n, 2] = Product(x, padded, other, exponents=(1, -0.5, -0.5))",
    ),
    "a root that is subtracted": (
        "it does not divide by a square root with one scalar epsilon",
        STATISTIC,
        "root: float32[n, 1] = Product(mean, exponents=(0.5,))",
        "divisor: float32[n, 1] = Sum(root, eps, coefficients=(-1, 1))",
        "y: float32[n, 2] = Product(x, divisor, exponents=(1, -1))",
    ),
    "an unbiased mean of squares": (
        "rescaled by a run-time size",
        rescaled("count, fewer, exponents=(1, 1, -1)"),
    ),
    "a statistic over a size": ("rescaled by a run-time size", rescaled("count, exponents=(1, -1)")),
    "groups along the last axis": (
        "its statistics run over part of an axis that does not hold channels",
        "x: float32[n, 3, 4] = input()",
        "pairs: float32[n, 3, 2, 2] = Reshape(x)",
        "length: float32[n, 3, 2, 1] = Reduce(pairs, statistics=('length',), axes=(3,))",
        "repeated: float32[n, 3, 2, 2] = Expand(length)",
        "divisor: float32[n, 3, 4] = Reshape(repeated)",
        "y: float32[n, 3, 4] = Product(x, divisor, exponents=(1, -1))",
    ),
    "twice a run-time bias": (
        "its run-time bias is not a plain tensor",
        PADDED,
        "b: float32[2] = input()",
        "stretched: float32[n, 2] = Product(b, padded, exponents=(1, 0.5))",
        "total: float32[n, 2] = Sum(x, stretched, coefficients=(1, 2))",
        "y: float32[n, 2] = Product(total, padded, exponents=(1, -0.5))",
    ),
    "an infinite weight": (
        "its weight is not finite",
        PADDED,
        "g: float32[2] = constant([inf, 1])",
        WEIGHTED,
    ),
    "an empty weight": (
        "its weight or bias is empty",
        lines(PADDED, "g: float32[2] = input()", WEIGHTED).replace("2]", "0]"),
    ),
    "two run-time weights": (
        "made of several run-time tensors",
        PADDED,
        "g: float32[2] = input()",
        "h: float32[2] = input()",
        "y: float32[n, 2] = Product(x, g, h, padded, exponents=(1, 1, 1, -0.5))",
    ),
    "a run-time weight of the transposed input": (
        "is applied to a view of its input",
        PADDED,
        "g: float32[2, 1] = input()",
        "columns: float32[2, n] = Transpose(x, order=(1, 0))",
        "scaled: float32[2, n] = Product(columns, g, exponents=(1, 1))",
        "rows: float32[n, 2] = Transpose(scaled, order=(1, 0))",
        "y: float32[n, 2] = Product(rows, padded, exponents=(1, -0.5))",
    ),
    "an unknown rank": (
        "the rank of its input is unknown",
        PADDED.replace("[n, 2]", "").replace("[n, 1]", ""),
        "root: float32 = Product(padded, exponents=(0.5,))",
        "y: float32 = Product(x, root, exponents=(1, -1))",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays_and_says_how_it_differs(name):
    why, *statements = LOOK_ALIKES[name]
    assert_stays(lines(*statements, "return y"), why, TorchTarget(None))


@pytest.mark.parametrize(
    ("text", "avoided", "why"),
    [
        (RMS_NORM.replace("float32", "float64"), (), "would hold its epsilon and statistics in float32"),
        (RMS_NORM, ("RMSNormalization",), "and not as RMSNormalization"),
        (
            RMS_NORM.replace("n, 2", "n, 200, 200").replace("n, 1", "n, 1, 1").replace("=(1,)", "=(1, 2)"),
            (),
            "needs a weight as large as a feature map",
        ),
    ],
    ids=["float64", "avoided", "a feature map"],
)
def test_a_norm_that_its_operator_does_not_suit_stays_decomposed(text, avoided, why):
    assert_stays(lines(text, "return y"), why, OnnxTarget(None, 23, frozenset(avoided)))


def only_node(dtype, call):
    graph = graph_of(
        lines(f"x: {dtype}[n, 2, h, w] = input()", f"y: {dtype}[n, 2, h, w] = {call}", "return y")
    )
    return graph, *graph


@pytest.mark.parametrize("residual", [None, "x"])
def test_no_standard_operator_adds_a_residual(residual):
    _, norm = only_node(
        "float32", f"Norm(x, residual={residual}, statistic='variance', axes=(2, 3), eps=0.1)"
    )
    assert has_operator(norm, TorchTarget(None)) == (residual is None)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_unbiased_variance_is_not_corrected_in_half_precision(dtype):
    graph, norm = only_node(dtype, "Norm(x, statistic='variance', axes=(2, 3), eps=0.1, correction=1.0)")
    assert (correct_outside(graph, norm, TorchTarget(None)) is None) == (dtype == "float16")


X = "x: float32[2, 2] = input()"
LAYER_NORM = "statistic='variance', axes=(1,), eps=0.1"
STAY_APART = {
    "a gate times a higher power is no SiLU": (
        "Function Product",
        X,
        "gate: float32[2, 2] = Function(x, name='sigmoid')",
        "y: float32[2, 2] = Product(x, gate, x, exponents=(1, 1, 4))",
    ),
    "a constant for each row is no bias": (
        "Dense Affine",
        X,
        "w: float32[2, 2] = constant([1, 2, 3, 4])",
        "b: float32[2, 1] = constant([5, 6])",
        "h: float32[2, 2] = Dense(x, weight=w)",
        "y: float32[2, 2] = Sum(h, b, coefficients=(1, 1))",
    ),
    "scales along two axes are no per-channel affine": (
        "Affine Affine",
        X,
        "a: float32[2] = constant([2, 3])",
        "b: float32[2, 1] = constant([5, 6])",
        "h: float32[2, 2] = Product(x, a, exponents=(1, 1))",
        "y: float32[2, 2] = Product(h, b, exponents=(1, 1))",
    ),
    "a reshape to another shape ends no group norm": (
        "Reshape Norm Reshape",
        "x: float32[2, 4, 3] = input()",
        "grouped: float32[2, 2, 6] = Reshape(x)",
        "h: float32[2, 2, 6] = Norm(grouped, statistic='variance', axes=(2,), eps=0.1)",
        "y: float32[2, 6, 2] = Reshape(h)",
    ),
    "a float32 norm of a float64 tensor keeps its casts": (
        "Cast Norm Cast",
        "x: float64[2, 2] = input()",
        "single: float32[2, 2] = Cast(x)",
        f"h: float32[2, 2] = Norm(single, {LAYER_NORM})",
        "y: float64[2, 2] = Cast(h)",
    ),
    "a constant that rounds does not join a norm's bias": (
        "Norm Affine",
        X,
        "b: float32[2] = constant([12582912, 12582912])",
        f"h: float32[2, 2] = Norm(x, bias=b, along=(1,), {LAYER_NORM})",
        "y: float32[2, 2] = Sum(h, b, coefficients=(1, -1))",
    ),
}


@pytest.mark.parametrize("name", STAY_APART)
def test_nodes_are_not_viewed_as_one(name):
    expected, *statements = STAY_APART[name]
    assert op_names(lines(*statements, "return y"), TorchTarget(None), after="recognize") == expected

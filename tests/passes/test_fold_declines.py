"""Guards of the fold pass that exported models seldom reach, each on the smallest graph that needs it."""

import pytest

from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.frontends.torch.write_target import TorchTarget
from normfuse.passes.fold.rules import fold_affine
from normfuse.passes.ir import ops
from normfuse.passes.remarks import Reason
from tests.passes.checking import affine, assert_stays, compiled, graph_of, lines, op_names

X = "x: float32[n, 2] = input()"
W = "w: float32[2, 2] = constant([1, 2, 3, 4])"
DENSE = lines(X, W, "h: float32[n, 2] = Dense(x, weight=w)")
MAP = affine([2, 3], [4, 5])
SCALED = lines(X, W, f"a: float32[n, 2] = Affine(x, {MAP})")
HALF_DENSE = lines(
    "u: float16[n, 2] = input()",
    "v: float16[2, 2] = constant([1, 2, 3, 4])",
    "half: float16[n, 2] = Dense(u, weight=v)",
)
QUANTIZED = lines(X, "q: int8[2, 2] = constant([1, 2, 3, 4])", "s: float32[2] = constant([1e-30, 1])")
LAYER_NORM = "statistic='variance', axes=(1,), eps=0.1, along=(1,)"

STAYS = {
    "a classifier gives probabilities": (
        "h does more than a linear map",
        X,
        W,
        "h: float32[n, 2] = Dense(x, weight=w, has_postprocessing=True)",
        f"y: float32[n, 2] = Affine(h, {MAP})",
    ),
    "two scales whose product underflows": (
        "would round to zero in float32",
        X,
        f"a: float32[n, 2] = Affine(x, {affine([1e-30, 1], [0, 0])})",
        "copy: float32[n, 2] = Reshape(a)",
        f"y: float32[n, 2] = Affine(copy, {affine([1e-30, 1], [0, 0])})",
    ),
    "a norm with a run-time weight": (
        "h has run-time operands",
        X,
        "g: float32[2] = input()",
        f"h: float32[n, 2] = Norm(x, weight=g, {LAYER_NORM})",
        f"y: float32[n, 2] = Affine(h, {MAP})",
    ),
    "a modulated norm": (
        "h has run-time operands",
        X,
        f"h: float32[n, 2] = Norm(x, shift=x, {LAYER_NORM})",
        f"y: float32[n, 2] = Affine(h, {MAP})",
    ),
    "a variance": (
        "spread is not linear",
        SCALED,
        "spread: float32[1, 2] = Reduce(a, statistics=('variance',), axes=(0,))",
        "y: float32[1, 2] = Dense(spread, weight=w)",
    ),
    "a pixel shuffle of positions that are scaled differently": (
        "shuffled mixes or reorders the positions",
        "x: float32[n, 1, 2, 4] = input()",
        W,
        f"a: float32[n, 1, 2, 4] = Affine(x, {affine([1, 2, 3, 4], [0] * 4, (1, 1, 1, 4))})",
        "shuffled: float32[n, 4, 1, 2] = PixelShuffle(a, block=2, into_space=False, adjacent=True)",
        "y: float32[n, 4, 1, 2] = Dense(shuffled, weight=w)",
    ),
    "quantization scales that groups share": (
        "the groups of h share the scales",
        "x: float32[n, 4, 5] = input()",
        "q: int8[4, 2, 1] = constant([1, 2, 3, 4, 5, 6, 7, 8])",
        "s: float32[2] = constant([1, 2])",
        "w: float32[4, 2, 1] = Dequantize(q, s, axis=1)",
        "h: float32[n, 4, 5] = Conv(x, weight=w, strides=(1,), dilations=(1,), pads=((0, 0),), groups=2,",
        "                           transposed=True)",
        f"y: float32[n, 4, 5] = Affine(h, {affine([1, 2, 3, 4], [0] * 4, (1, 4, 1))})",
    ),
    "a quantized weight of unknown shape": (
        "the weights of h are quantized",
        QUANTIZED,
        "unshaped: float32 = Dequantize(q, s, axis=0)",
        "w: float32[2, 2] = Reshape(unshaped)",
        "h: float32[n, 2] = Dense(x, weight=w)",
        f"y: float32[n, 2] = Affine(h, {MAP})",
    ),
    "a quantized weight that is cast": (
        "the weights of h are quantized",
        QUANTIZED,
        "half: float16[2, 2] = Dequantize(q, s, axis=0)",
        "w: float32[2, 2] = Cast(half)",
        "h: float32[n, 2] = Dense(x, weight=w)",
        f"y: float32[n, 2] = Affine(h, {MAP})",
    ),
    "a quantization scale that would underflow": (
        "the new scales of h would not fit float32",
        QUANTIZED,
        "w: float32[2, 2] = Dequantize(q, s, axis=0)",
        "h: float32[n, 2] = Dense(x, weight=w)",
        f"y: float32[n, 2] = Affine(h, {affine([1e-20, 1], [0, 0])})",
    ),
    "casts that end in another dtype": (
        "it cannot cross upcast",
        HALF_DENSE,
        "upcast: float32[n, 2] = Cast(half)",
        f"a: float32[n, 2] = Affine(upcast, {MAP})",
        "y: bfloat16[n, 2] = Cast(a)",
    ),
    "a sum that promotes": (
        "total changes the dtype",
        DENSE,
        HALF_DENSE,
        "total: float32[n, 2] = Sum(h, half, coefficients=(1, 1))",
        f"y: float32[n, 2] = Affine(total, {MAP})",
    ),
    "one constant in two channels": (
        "joined needs c as it is",
        "c: float32[1, 1] = constant([7])",
        "joined: float32[1, 2] = Concat(c, c, axis=1)",
        f"y: float32[1, 2] = Affine(joined, {MAP})",
    ),
    "one result in two ranges of channels": (
        "joined needs h as it is",
        DENSE,
        "joined: float32[n, 4] = Concat(h, h, axis=1)",
        f"y: float32[n, 4] = Affine(joined, {affine([1, 2, 3, 4], [0] * 4, (1, 4))})",
    ),
    "addends that cancel, and so take no shift": (
        "zero needs h as it is",
        DENSE,
        "zero: float32[n, 2] = Sum(h, h, coefficients=(1, -1))",
        f"y: float32[n, 2] = Affine(zero, {MAP})",
    ),
    "a reshape to its shape": (
        "it cannot cross like",
        SCALED,
        "like: float32[n, 2] = Reshape(x, a)",
        "y: float32[n, 2] = Dense(like, weight=w)",
    ),
    "a layer that reads it as data and as bias": (
        "y does not read it as data",
        SCALED,
        "y: float32[n, 2] = Dense(a, weight=w, bias=a)",
    ),
    "a split of the channels by run-time sizes": (
        "splits its channels at run time",
        SCALED,
        "first: float32[n, j] = result()",
        "second: float32[n, k] = result()",
        "first, second = Split(a, axis=1, positions=None)",
        "y: float32[n, 2] = Dense(first, weight=w)",
    ),
    "a concatenation with a run-time number of channels": (
        "joined joins pieces of run-time sizes",
        SCALED,
        "other: float32[n, j] = input()",
        "joined: float32[n, k] = Concat(other, a, axis=1)",
        "y: float32[n, 2] = Dense(joined, weight=w)",
    ),
    "a shift that would swamp what another layer reads": (
        "another reader would lose a small value under its shift",
        X,
        W,
        "tiny: float32[2, 2] = constant([1e-9, 2e-9, 3e-9, 4e-9])",
        "h: float32[n, 2] = Dense(x, weight=tiny)",
        f"a: float32[n, 2] = Affine(h, {MAP})",
        "other: float32[n, 2] = Dense(h, weight=w)",
        "y: float32[n, 2] = Product(a, other, exponents=(1, 1))",
    ),
}


@pytest.mark.parametrize("name", STAYS)
def test_an_affine_stays(name):
    why, *statements = STAYS[name]
    assert_stays(lines(*statements, "return y"), why)


def test_a_search_that_is_cut_short_folds_nothing():
    graph = graph_of(
        lines(
            SCALED,
            "b: float32[n, 2] = Reshape(a)",
            "c: float32[n, 2] = Reshape(b)",
            "y: float32[n, 2] = Dense(c, weight=w)",
            "return y",
        )
    )
    (node,) = graph.nodes_of(ops.Affine)
    assert fold_affine(graph, node, OnnxTarget(None, 17), reach=3).detail == "into y"
    assert fold_affine(graph, node, OnnxTarget(None, 17), reach=2).reason == Reason.TOO_FAR


@pytest.mark.parametrize(
    ("between", "moves"), [("Reshape(h)", True), ("Sum(h, c, coefficients=(1, 1))", False)]
)
def test_the_weight_of_a_norm_does_not_move_across_a_sum(between, moves):
    text = lines(
        "x: float32[2, 2] = input()",
        W,
        "g: float32[2] = constant([2, 3])",
        "c: float32[2, 2] = constant([5, 6, 7, 8])",
        "h: float32[2, 2] = Norm(x, weight=g, statistic='mean_square', axes=(1,), eps=0.1, along=(1,))",
        f"between: float32[2, 2] = {between}",
        "y: float32[2, 2] = Dense(between, weight=w)",
        "return y",
    )
    assert bool(compiled(text, target=TorchTarget(None))[1].regions) == moves


@pytest.mark.parametrize(("shape", "expected"), [("n, 2", "Dense"), ("2, n", "Dense Reshape Reshape")])
def test_reshapes_after_a_fold_go_only_if_they_undo_each_other(shape, expected):
    text = lines(
        DENSE,
        f"a: float32[n, 2] = Affine(h, {MAP})",
        "flat: float32[2 * n] = Reshape(a)",
        f"y: float32[{shape}] = Reshape(flat)",
        "return y",
    )
    assert op_names(text) == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [(MAP, affine([2, 3], [4, 6])), (affine([2, 3], [1e6, 5]),) * 2],
    ids=["different affines", "a mean that would cancel"],
)
def test_affines_stay_before_a_concat(first, second):
    text = lines(
        "a: float32[1, 2] = input()",
        "b: float32[1, 2] = input()",
        f"first: float32[1, 2] = Affine(a, {first})",
        f"second: float32[1, 2] = Affine(b, {second})",
        "y: float32[2, 2] = Concat(first, second, axis=0)",
        "return y",
    )
    assert op_names(text, after="fold") == "Affine Affine Concat"


def test_a_fold_that_failed_its_check_is_not_made_again():
    text = lines(DENSE, f"y: float32[n, 2] = Affine(h, {MAP})", "return y")
    (region,) = compiled(text)[1].regions
    assert_stays(text, "did not pass its check", dropped=region.rewrites)

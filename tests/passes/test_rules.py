"""Each rule as a graph before and after. Tests through the frontends cover lifting, writing and rounding."""

import pytest

from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.frontends.torch.write_target import TorchTarget
from tests.passes.checking import affine, assert_rewrites, compiled

ROWS = "x: float32[n, 2] = input()"
IMAGE = "x: float32[n, 2, 5] = input()"
POINTWISE = "strides=(1,), dilations=(1,), pads=((0, 0),)"


def test_bake_stores_a_scaled_weight():
    assert_rewrites(
        f"""
        {ROWS}
        v: float32[1, 2] = constant([1, 2])
        g: float32[()] = constant([3])
        w: float32[1, 2] = constant([3, 6])
        w = Product(v, g, exponents=(1, 1))
        y: float32[n, 1] = Dense(x, weight=w)
        return y
        """,
        f"""
        {ROWS}
        w: float32[1, 2] = constant([3, 6])
        w = Constant()
        y: float32[n, 1] = Dense(x, weight=w)
        return y
        """,
    )


def test_recognize_sees_a_decomposed_rms_norm():
    assert_rewrites(
        f"""
        {ROWS}
        eps: float32[()] = constant([0.25])
        g: float32[2] = constant([2, 3])
        square: float32[n, 2] = Product(x, exponents=(2,))
        mean: float32[n, 1] = Reduce(square, statistics=('mean',), axes=(1,))
        padded: float32[n, 1] = Sum(mean, eps, coefficients=(1, 1))
        normed: float32[n, 2] = Product(x, padded, exponents=(1, -0.5))
        y: float32[n, 2] = Product(normed, g, exponents=(1, 1))
        return y
        """,
        f"""
        {ROWS}
        normed_weight: float32[1, 2] = constant([2, 3])
        y: float32[n, 2] = Norm(x, weight=normed_weight, statistic='mean_square', axes=(1,), eps=0.25,
                                along=(1,), layer='normed')
        return y
        """,
        after="recognize",
    )


def test_fold_backward_scales_the_outputs():
    assert_rewrites(
        f"""
        {ROWS}
        w: float32[2, 2] = constant([1, 2, 3, 4])
        h: float32[n, 2] = Dense(x, weight=w)
        y: float32[n, 2] = Affine(h, {affine([10, -1], [5, 6])})
        return y
        """,
        f"""
        {ROWS}
        w: float32[2, 2] = constant([10, 20, -3, -4])
        h_bias: float32[2] = constant([5, 6])
        y: float32[n, 2] = Dense(x, weight=w, bias=h_bias, layer='h')
        return y
        """,
    )


def test_fold_forward_crosses_a_mean_and_scales_the_inputs():
    assert_rewrites(
        f"""
        {IMAGE}
        w: float32[2, 2] = constant([1, 2, 3, 4])
        scaled: float32[n, 2, 5] = Affine(x, {affine([10, -1], [1, 2], (1, 2, 1))})
        pooled: float32[n, 2] = Reduce(scaled, statistics=('mean',), axes=(2,))
        y: float32[n, 2] = Dense(pooled, weight=w)
        return y
        """,
        f"""
        {IMAGE}
        w: float32[2, 2] = constant([10, -2, 30, -4])
        y_bias: float32[2] = constant([5, 11])
        pooled: float32[n, 2] = Reduce(x, statistics=('mean',), axes=(2,))
        y: float32[n, 2] = Dense(pooled, weight=w, bias=y_bias)
        return y
        """,
    )


def test_instance_norm_cancels_a_bias():
    def graph(bias):
        return f"""
        {IMAGE}
        w: float32[2, 2, 1] = constant([1, 2, 3, 4])
        b: float32[2] = constant([5, 6])
        h: float32[n, 2, 5] = Conv(x, weight=w, bias={bias}, {POINTWISE})
        y: float32[n, 2, 5] = Norm(h, statistic='variance', axes=(2,), eps=0.1, native='instance_norm')
        return y
        """

    assert_rewrites(graph("b"), graph(None))


def test_equal_affines_are_hoisted_over_a_concat():
    assert_rewrites(
        f"""
        a: float32[1, 2] = input()
        b: float32[1, 2] = input()
        first: float32[1, 2] = Affine(a, {affine([2, 3], [4, 5])})
        second: float32[1, 2] = Affine(b, {affine([2, 3], [4, 5])})
        y: float32[2, 2] = Concat(first, second, axis=0)
        return y
        """,
        f"""
        a: float32[1, 2] = input()
        b: float32[1, 2] = input()
        y: float32[2, 2] = Concat(a, b, axis=0)
        y_1: float32[2, 2] = Affine(y, {affine([2, 3], [4, 5])}, layer='first')
        return y_1
        """,
    )


def two_branches(other):
    return f"""
        {IMAGE}
        w: float32[2, 1, 3] = constant([1, 2, 3, 4, 5, 6])
        v: float32[2, 1, 1] = constant([10, 20])
        dense: float32[2, 2, 1] = constant([1, 2, 3, 4])
        main: float32[n, 2, 5] = Conv(x, weight=w, strides=(1,), dilations=(1,), pads=((1, 1),), groups=2)
        other: float32[n, 2, 5] = {other}
        y: float32[n, 2, 5] = Sum(main, other, coefficients=(1, 1))
        return y
        """


def test_merge_adds_a_small_kernel_to_the_centre_of_a_large_one():
    assert_rewrites(
        two_branches(f"Conv(x, weight=v, {POINTWISE}, groups=2)"),
        f"""
        {IMAGE}
        w: float32[2, 1, 3] = constant([1, 12, 3, 4, 25, 6])
        y: float32[n, 2, 5] = Conv(x, weight=w, strides=(1,), dilations=(1,), pads=((1, 1),), groups=2,
                                   layer='main')
        return y
        """,
    )


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (f"Conv(x, weight=dense, {POINTWISE})", "mixes channels across the groups of main"),
        (f"Conv(x, weight=v, {POINTWISE}, groups=2, transposed=True)", "is transposed"),
        ("Conv(x, weight=v, strides=(5,), dilations=(1,), pads=((0, 0),), groups=2)", "has another stride"),
        (
            "Conv(x, weight=v, strides=(1,), dilations=(1,), pads=((0, -4),), groups=2)",
            "has another output shape",
        ),
        ("Conv(x, weight=w, strides=(1,), dilations=(2,), pads=((2, 2),), groups=2)", "does not fit inside"),
        (f"Affine(x, {affine([1, 2, 3, 4, 5], [0] * 5, (1, 1, 5))})", "runs along another axis"),
        (f"Affine(x, {affine([1, 2, 3], [0] * 3, (1, 3, 1))})", "has another number of channels"),
    ],
)
def test_a_declined_merge_gives_its_reason(other, why):
    _, result = compiled(two_branches(other), skip=["fold"])
    (note,) = result.notes
    assert "were not merged at: y (" in note and why in note and not result.regions


def test_a_merge_that_would_harm_int8_gives_its_reason():
    text = two_branches("Reshape(x)").replace(
        "main, other, coefficients=(1, 1)", "main, x, coefficients=(1, 99)"
    )
    (note,) = compiled(text, ready_for="int8")[1].notes
    assert "were not merged" in note and "int8" in note


def test_fuse_puts_a_residual_and_an_activation_into_the_kernel():
    assert_rewrites(
        f"""
        {ROWS}
        skip: float32[n, 2] = input()
        total: float32[n, 2] = Sum(x, skip, coefficients=(1, 1))
        normed: float32[n, 2] = Norm(total, statistic='variance', axes=(1,), eps=0.1)
        y: float32[n, 2] = Function(normed, name='relu')
        return y
        """,
        f"""
        {ROWS}
        skip: float32[n, 2] = input()
        y: float32[n, 2] = Kernel(x, skip, site='1', layer='normed',
                                  spec=KernelSpec('layer', 2, eps=0.1,
                                                  before='x + residual', after=('relu(norm)',)))
        return y
        """,
        target=OnnxTarget(lambda spec: True, 17),
    )


def test_legalize_transposes_around_an_inner_axis_and_adds_the_bias_of_an_rms_norm():
    assert_rewrites(
        f"""
        {IMAGE}
        b: float32[2, 1] = constant([5, 6])
        mean: float32[n, 1, 5] = Reduce(x, statistics=('sum_of_squares',), axes=(1,))
        two: float32[()] = constant([2])
        half: float32[n, 1, 5] = Product(mean, two, exponents=(1, -1))
        normed: float32[n, 2, 5] = Product(x, half, exponents=(1, -0.5))
        y: float32[n, 2, 5] = Sum(normed, b, coefficients=(1, 1))
        return y
        """,
        f"""
        {IMAGE}
        normed_weight: float32[2] = constant([1, 1])
        normed_bias: float32[2] = constant([5, 6])
        y: float32[n, 5, 2] = Transpose(x, order=(0, 2, 1), layer='normed')
        y_1: float32[n, 5, 2] = StandardNorm(y, weight=normed_weight, form='rms', eps=0.0, layer='normed')
        y_2: float32[n, 5, 2] = Sum(y_1, normed_bias, coefficients=(1, 1), layer='normed')
        y_3: float32[n, 2, 5] = Transpose(y_2, order=(0, 2, 1), layer='normed')
        return y_3
        """,
        after="legalize",
        target=OnnxTarget(None, 23),
    )


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (OnnxTarget(None, 17), ["BatchNorm"]),
        (OnnxTarget(None, 6), ["Product", "Sum"]),
        (TorchTarget(None), ["MultiplyAdd"]),
    ],
)
def test_legalize_writes_a_collapsed_chain_as_the_target_does_best(target, expected):
    _, result = compiled(
        f"""
        {ROWS}
        p: float32[2] = constant([2, 3])
        a: float32[n, 2] = Sum(x, p, coefficients=(1, -1))
        b: float32[n, 2] = Product(a, p, exponents=(1, 1))
        y: float32[n, 2] = Sum(b, p, coefficients=(1, 1))
        return y
        """,
        target=target,
    )
    assert [type(node.op).__name__ for node in result.nodes] == expected


@pytest.mark.parametrize("steps", [1, 12])
def test_input_scaling_is_named_behind_any_number_of_layout_changes(steps):
    copies = "\n".join(f"v{i + 1}: float32[n, 2] = Reshape(v{i})" for i in range(steps))
    scale = f"p: float32[2] = constant([2, 3])\ny: float32[n, 2] = Product(v{steps}, p, exponents=(1, 1))"
    (remark,) = compiled(f"v0: float32[n, 2] = input()\n{copies}\n{scale}\nreturn y")[1].remarks
    assert remark.kind == "input scaling"

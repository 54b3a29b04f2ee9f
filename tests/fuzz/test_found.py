"""One small net for each kind of fault that the random ones have found, and the ops that it must end with."""

import numpy as np
import pytest
import torch

from normfuse.passes.compiler import observing
from tests.fuzz import layers
from tests.fuzz import operators as op
from tests.fuzz.frontends import FlatGraph, Onnx
from tests.fuzz.judge import judge
from tests.fuzz.net import Net

pytestmark = pytest.mark.parametrize("frontend", [Onnx, FlatGraph])


def ops_after(net, frontend, target="portable"):
    """Judge the net, and name the ops that its first run leaves. A star marks one that a rule made."""
    runs = []

    def record(label, stage, graph, nodes):
        if stage == "fuse":
            computed = (node for node in nodes if node.y.is_float and not node.y.is_constant)
            runs.append(" ".join(type(n.op).__name__ + "*" * (n not in graph.original) for n in computed))

    with observing(record):
        judge(net, [frontend], target)
    return runs[0]


def varied(net, *shape):
    return net.constant(net.numbers.uniform(0.5, 2, shape))


def test_a_sum_reads_a_chain_and_its_input(frontend):
    net = Net()
    x = layers.linear(net.input((3, 4)), varied(net, 4, 4))
    y = op.add(op.mul(x, varied(net, 4)), varied(net, 4))
    net.output(layers.linear(op.add(y, x), varied(net, 2, 4)))
    assert ops_after(net, frontend) == "Dense Affine* Sum Dense"


def test_a_norm_whose_shape_is_read_is_rewritten_as_the_operator_it_was(frontend):
    net = Net(opset=15)
    y = layers.instance_norm(net.input((2, 1, 6)), None, varied(net, 1))
    net.output(op.div(y, op.size(y, 0)))
    assert ops_after(net, frontend) == {Onnx: "Norm*", FlatGraph: "Norm Product"}[frontend]


def test_an_rms_norm_with_a_bias_is_not_rewritten_again(frontend):
    net = Net()
    y = layers.rms_norm(net.input((3, 4)), 1, varied(net, 4))
    net.output(op.add(op.add(y, varied(net, 4)), varied(net, 4)))
    assert ops_after(net, frontend) == "Norm*"


def test_a_chain_after_a_modulated_norm_is_collapsed(frontend):
    net = Net()
    x = net.input((2, 3, 4))
    centred = op.sub(x, op.reduce_mean(x, [2]))
    y = op.div(centred, op.sqrt(op.add(op.variance(x, [2], correction=1), 0.1)))
    y = op.add(op.mul(y, net.input((2, 1, 4))), net.input((2, 1, 4)))
    net.output(op.sub(op.sub(varied(net, 3, 1), y), varied(net, 3, 1)))
    assert ops_after(net, frontend) == "Norm* Product Sum Affine*"


def batch_norm(x):
    return layers.batch_norm(x, *(varied(x.net, x.shape[1]) for _ in range(4)))


def test_a_uniform_constant_along_the_rows_is_no_bias(frontend):
    net = Net()
    y = op.add(layers.matmul(net.input((2, 1, 5, 3)), varied(net, 3, 1)), net.constant(np.ones((5, 1))))
    net.output(batch_norm(y))
    assert ops_after(net, frontend) == "Dense*"


def test_a_norm_of_one_element_stays_exactly_its_bias(frontend):
    net = Net()
    y = layers.layer_norm(net.input((2, 3, 1)), 1, varied(net, 1), varied(net, 1), 1e-12)
    net.output(batch_norm(y))
    assert ops_after(net, frontend) == "Norm BatchNorm"


def test_a_factor_that_took_a_batch_norm_is_folded_on(frontend):
    net = Net()
    x = op.reduce_sum(op.div(op.relu(net.input((2, 3, 4))), 4.0), [1])
    net.output(layers.conv_transpose(batch_norm(x), varied(net, 1, 2, 2)))
    assert ops_after(net, frontend) == "Function Affine* Reduce* Conv*"


def test_a_distant_weight_that_took_a_shift_is_folded(frontend):
    net = Net()
    y = op.transpose(layers.layer_norm(net.input((2, 3, 4)), 1), (0, 2, 1))
    y = op.transpose(op.mul(y, varied(net, 4, 1)), (0, 2, 1))
    net.output(op.add(op.mul(y, 3.0), 2.0))
    assert ops_after(net, frontend) == "Norm* Transpose* Transpose*"


def test_reshapes_around_an_instance_norm_go(frontend):
    net = Net(opset=13)
    view = op.reshape(net.input((2, 3, 4)), (2, 3, 1, 4))
    y = op.reshape(layers.layer_norm(view, 2), (2, 3, 4))
    net.output(batch_norm(y))
    assert ops_after(net, frontend) == "Norm*"


def test_a_native_norm_with_a_tiny_epsilon_takes_no_bias(frontend):
    net = Net()
    y = layers.group_norm(net.input((2, 3, 4)), 1, eps=1e-12)
    net.output(op.add(y, varied(net, 3, 1)))
    assert ops_after(net, frontend) == "Norm Sum"


def test_one_group_takes_its_weight(frontend):
    net = Net()
    view = op.reshape(net.input((3, 4, 2)), (3, 1, -1))
    y = op.div(op.sub(view, op.reduce_mean(view, [2])), op.sqrt(op.add(op.variance(view, [2]), 0.1)))
    net.output(op.mul(op.reshape(y, (3, 4, 2)), varied(net, 4, 1)))
    assert ops_after(net, frontend) == "Norm*"


def test_two_chains_that_meet_after_a_fold_are_joined(frontend):
    net = Net()
    x = op.sub(op.sub(net.input((3, 4)), varied(net, 4)), varied(net, 3, 4))
    net.output(op.add(op.div(x, varied(net, 4)), varied(net, 4)))
    assert ops_after(net, frontend) == "Affine* Sum*"


def test_a_weight_that_no_kernel_takes_stays_outside_it(frontend):
    net = Net()
    y = op.transpose(layers.rms_norm(net.input((2, 3, 4)), 1), (0, 2, 1))
    net.output(op.add(op.mul(y, varied(net, 3)), varied(net, 3)))
    assert ops_after(net, frontend, "cpu") == "Kernel* Transpose Product Sum"


def test_a_scale_between_two_maps_on_other_axes_goes(frontend):
    net = Net()
    y = op.sub(varied(net, 4), op.add(batch_norm(net.input((2, 3, 4))), varied(net, 4)))
    net.output(y)
    assert ops_after(net, frontend) == "Affine* Affine*"


def test_a_sum_reads_a_chain_and_its_input_where_only_the_scale_could_move(frontend):
    net = Net()
    x = batch_norm(net.input((2, 3, 4)))
    assert (
        ops_after(
            net.output(op.relu(op.add(x, op.add(op.mul(x, varied(net, 3, 1)), varied(net, 3, 1))))), frontend
        )
        == "BatchNorm Affine* Sum Function"
    )


def test_a_layer_norm_with_a_tiny_epsilon_does_not_become_an_instance_norm(frontend):
    net = Net()
    y = layers.layer_norm(net.input((2, 3, 4)), 1, eps=1e-12)
    net.output(op.mul(y, varied(net, 3, 1)))
    assert ops_after(net, frontend) == "Norm Product"


def test_a_reader_that_only_gave_a_fixed_size_does_not_hold_up_a_fold(frontend):
    net = Net()
    x = batch_norm(net.input((2, 3, 4)))
    y = op.div(x, op.size(op.relu(x), 0))
    net.output(op.add(op.mul(y, varied(net, 3, 1)), varied(net, 3, 1)))
    assert (
        ops_after(net, frontend)
        == {Onnx: "Affine*", FlatGraph: "BatchNorm Function Product Affine*"}[frontend]
    )


def test_a_bias_with_leading_axes_of_one_becomes_a_vector(frontend):
    net = Net()
    y = op.add(layers.linear(net.input((2, 2, 3)), varied(net, 4, 3)), varied(net, 1, 1, 4))
    net.output(op.mul(y, varied(net, 4)))
    assert ops_after(net, frontend) == "Dense*"


def test_a_constant_in_a_sum_of_merged_branches_folds(frontend):
    net = Net()
    x, other = net.input((2, 3, 4, 4)), net.input((2, 3, 4, 4))
    branches = op.add(layers.conv(x, varied(net, 3, 3, 1, 1), varied(net, 3)), x)
    net.output(op.total([other, branches, varied(net, 1, 3, 1, 1)]))
    assert ops_after(net, frontend) == "Conv* Sum*"


def test_two_tiny_float16_weights_do_not_collapse_into_zero(frontend):
    net = Net()
    x = op.cast(net.input((2, 3, 4, 4)), torch.float16)
    weight = net.constant(np.array([1, 1, 1e-6]).reshape(3, 1, 1), torch.float16)
    y = op.mul(op.reshape(op.mul(x, weight), (2, 3, 4, 4)), weight)
    assert (
        ops_after(
            net.output(layers.conv(y, net.constant(np.full((3, 3, 1, 1), 0.01), torch.float16))), frontend
        )
        == "Cast Product Reshape Product Conv"
    )


def test_a_modulated_norm_cancels_a_bias(frontend):
    net = Net()
    y = layers.conv(net.input((1, 3, 4, 4)), varied(net, 1, 3, 1, 1), varied(net, 1))
    centred = op.sub(y, op.reduce_mean(y, (2, 3)))
    root = op.sqrt(op.add(op.reduce_mean(op.power(centred, 2), (2, 3)), 1e-12))
    net.output(op.mul(centred, op.div(net.input((1, 1, 4, 4)), root)))
    assert ops_after(net, frontend) == "Conv* Norm*"


def test_the_bias_of_a_float16_rms_norm_goes_on(frontend):
    net = Net(opset=23)

    def narrow(*shape):
        return net.constant(net.numbers.uniform(0.5, 2, shape), torch.float16)

    y = layers.rms_norm(op.cast(net.input((3, 4)), torch.float16), 1, narrow(4), 0.1)
    y = op.add(op.mul(y, 2.0), narrow(4))
    assert (
        ops_after(
            net.output(layers.batch_norm(op.concat([y, y], 1), *(narrow(8) for _ in range(4)))), frontend
        )
        == "Cast Norm* Concat* Affine*"
    )


def test_a_map_and_its_inverse_cancel(frontend):
    net = Net()
    x = layers.layer_norm(net.input((2, 3, 4)), 2, varied(net, 3, 4), varied(net, 3, 4))
    parameters = [varied(net, 3) for _ in range(4)]
    assert (
        ops_after(net.output(*(op.relu(layers.batch_norm(x, *parameters)) for _ in range(2))), frontend)
        == {Onnx: "Norm* Affine* Function Function", FlatGraph: "Norm* Function Function*"}[frontend]
    )


def test_a_weight_that_a_fold_leaves_unshared_takes_a_scale(frontend):
    net = Net()
    weight = varied(net, 3, 3)
    y = op.mul(layers.matmul(net.input((2, 3)), op.transpose(weight, (1, 0))), varied(net, 3))
    assert (
        ops_after(net.output(op.mul(layers.matmul(op.tanh(y), op.transpose(weight, (1, 0))), 0.3)), frontend)
        == "Dense* Function Dense*"
    )


def test_chunks_whose_maps_are_equal_once_rounded_join(frontend):
    net = Net()
    a, b = op.split(net.input((4, 3)), [2, 2], 0)
    weight, factor = net.numbers.uniform(0.5, 2, (2, 3)).astype(np.float32)
    twice = op.mul(op.mul(a, net.constant(weight)), net.constant(factor))
    assert (
        ops_after(net.output(op.concat([twice, op.mul(b, net.constant(weight * factor))], 0)), frontend)
        == "Affine*"
    )


def test_a_chain_behind_a_norm_with_two_readers_collapses(frontend):
    net = Net(opset=23)
    y = op.sub(op.div(op.sub(layers.rms_norm(net.input((3, 4)), 2), varied(net, 4)), 2.0), varied(net, 4))
    chain = op.sub(op.div(op.sub(op.transpose(y, (1, 0)), varied(net, 3)), 2.0), varied(net, 3))
    net.output(op.transpose(y, (1, 0)), chain)
    assert ops_after(net, frontend) == "Norm* Transpose Affine* Transpose"


def test_biases_that_took_in_a_norm_fold_into_a_shared_weight(frontend):
    net = Net()
    x, weight = net.input((2, 3, 4, 4)), varied(net, 3, 3, 1, 1)
    y = op.add(op.add(layers.conv(x, weight), varied(net, 3, 1, 1)), varied(net, 3, 1, 1))
    y = batch_norm(op.sub(layers.conv(op.tanh(x), varied(net, 3, 3, 1, 1)), y))
    net.output(layers.conv(op.tanh(y), weight))
    assert ops_after(net, frontend) == "Conv* Function Conv* Sum* Function Conv"


def test_chunks_that_become_norms_by_a_fold_join(frontend):
    net = Net()
    chunks = [op.add(op.mul(chunk, 3.0), 0.5) for chunk in op.split(net.input((2, 2, 3)), [1, 1], 1)]
    assert (
        ops_after(net.output(op.add(op.mul(op.concat(chunks, 1), varied(net, 3)), varied(net, 3))), frontend)
        == "Affine*"
    )

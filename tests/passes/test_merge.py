import pytest
import timm
import torch
from timm.models.byobnet import LayerFn, MobileOneBlock, RepVggBlock
from torch import nn

from tests.passes.frontends import Net, randomized, through_torch

IMAGE = (2, 4, 7, 7)


def branches(*layers, identity=False):
    return Net(
        lambda m, x: sum(layer(x) for layer in m.layers) + (x if identity else 0),
        layers=nn.ModuleList(layers),
    )


def conv(size, padding=0, **options):
    return nn.Conv2d(4, 4, size, padding=padding, **options)


MERGED = {
    "sizes": branches(conv(5, 2), conv(3, 1), conv(1), identity=True),
    "asymmetric": branches(conv((1, 3), (0, 1)), conv(3, 1), conv((3, 1), (1, 0))),
    "strided": branches(conv(3, 1, stride=2), conv(1, stride=2)),
    "dilated": branches(conv(3, 2, dilation=2), conv(1), nn.BatchNorm2d(4)),
    "dilated inside a larger one": branches(conv(5, 2), conv(3, 2, dilation=2)),
    "groups": branches(conv(3, 1, groups=2), conv(1, groups=4), nn.BatchNorm2d(4)),
    "difference": Net(lambda m, x: m.a(x) - m.b(x), a=conv(1), b=conv(3, 1)),
    "among other addends": Net(lambda m, x: m.a(x) - x.tanh() + m.b(x), a=conv(1), b=conv(3, 1)),
}
APART = {
    "would add taps": branches(conv((1, 3), (0, 1)), conv((3, 1), (1, 0))),
    "would lose groups": branches(conv(3, 1, groups=4), conv(1)),
    "taps between those of a dilation": branches(conv(3, 2, dilation=2), conv(3, 1, groups=2)),
    "outputs only broadcast": branches(conv(7), conv(1)),
    "strides differ": branches(conv(3, 1, stride=7), conv(1)),
    "inputs differ": Net(lambda m, x: m.a(x) + m.b(x.relu()), a=conv(1), b=conv(3, 1)),
    "a branch is read": Net(lambda m, x: ((y := m.a(x)) + m.b(x), y), a=conv(1), b=conv(3, 1)),
    "reflect padding": branches(conv(3, 1, padding_mode="reflect"), conv(3, 1)),
}


@pytest.mark.parametrize("name", MERGED)
def test_branches_become_one_convolution(optimize, name):
    result = optimize(randomized(MERGED[name]), IMAGE, dynamic=[0, 2, 3])
    assert (result.count("conv"), result.count("batch_norm")) == (1, 0)
    assert "parallel branches" in result.report.notes[0]


@pytest.mark.parametrize("name", APART)
def test_branches_stay_apart(optimize, name):
    assert optimize(randomized(APART[name]), IMAGE).count("conv") == 2


@pytest.mark.parametrize(
    "block",
    [
        RepVggBlock(4, 4, layers=LayerFn()),
        MobileOneBlock(4, 4, group_size=1, num_conv_branches=3, layers=LayerFn()),
    ],
    ids=["repvgg", "mobileone"],
)
def test_agrees_with_timm(optimize, block):
    result = optimize(randomized(block), IMAGE)
    assert set(result.fates) == {"folded"}
    assert result.count("conv") == 1
    if optimize is through_torch:
        oracle = timm.utils.reparameterize_model(nn.Sequential(block))[0].reparam_conv
        weight, bias = sorted(result.weights, key=torch.Tensor.dim, reverse=True)
        torch.testing.assert_close((weight, bias), (oracle.weight, oracle.bias))

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.passes.frontends import Net, export, optimize_onnx, randomized, through_onnx, through_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

IMAGE = (2, 4, 4, 4)
REPARAMETRIZATIONS = {
    "weight norm": (nn.utils.weight_norm, parametrizations.weight_norm),
    "spectral norm": (nn.utils.spectral_norm, parametrizations.spectral_norm),
}


@pytest.mark.parametrize("api", [0, 1], ids=["hook", "parametrization"])
@pytest.mark.parametrize(
    ("kind", "layer", "dim"),
    [
        *(("weight norm", nn.Conv2d, dim) for dim in (0, None, -2)),
        ("weight norm", nn.ConvTranspose2d, 1),
        ("spectral norm", nn.Conv2d, 0),
        ("spectral norm", nn.ConvTranspose2d, 1),
    ],
)
def test_reparametrized_weight(optimize, api, kind, layer, dim):
    model = REPARAMETRIZATIONS[kind][api](layer(4, 4, 2), dim=dim).eval()
    # A hook's cached weight is now stale, and the stored vectors of a spectral norm are far from converged.
    model.load_state_dict(
        {name: torch.rand_like(tensor) + 0.1 for name, tensor in model.state_dict().items()}
    )
    if (optimize, kind, api) == (through_onnx, "spectral norm", 1):
        pytest.skip("The legacy exporter cannot write the vdot of this parametrization.")
    result = optimize(model, IMAGE)
    assert (result.kinds, result.fates) == ([kind], ["baked"])
    assert result.count("reduce") == result.count("mul") == 0


def by_moments(weight):
    variance, mean = torch.var_mean(weight, (1, 2, 3), keepdim=True, unbiased=False)
    return (weight - mean) / (variance + 1e-5).sqrt()


def by_batch_norm(weight):
    return F.batch_norm(weight.reshape(1, 4, -1), None, None, training=True, momentum=0.0).reshape_as(weight)


def by_layer_norm(weight):
    return F.layer_norm(weight, weight.shape[1:])


@pytest.mark.parametrize("standardize", [by_moments, by_batch_norm, by_layer_norm])
def test_weight_standardization_then_batch_norm(optimize, standardize):
    model = Net(
        lambda m, x: m.bn(F.conv2d(x, standardize(m.weight))),
        weight=torch.randn(4, 4, 3, 3),
        bn=nn.BatchNorm2d(4),
    )
    result = optimize(randomized(model), IMAGE)
    assert (result.kinds, result.fates) == (["weight standardization", "batch norm"], ["baked", "folded"])
    assert result.count("reduce") == result.count("batch_norm") == 0


def test_constant_side_of_a_cosine_similarity(optimize):
    model = Net(lambda m, x: F.normalize(x, dim=-1) @ F.normalize(m.keys, dim=-1).T, keys=torch.randn(5, 4))
    result = optimize(model.eval(), (3, 4))
    assert sorted(result.fates) == ["baked", "no-operator"]
    assert result.count("reduce") == 1


def test_small_constant_is_not_blown_up(optimize):
    model = Net(lambda m, x: x @ (m.row / m.row.norm()).expand(64, 64), row=torch.randn(1, 64))
    result = optimize(model.eval(), (2, 64))
    sizes = (
        [tensor.numel() for tensor in result.weights]
        if optimize is through_torch
        else [len(tensor.raw_data) // 4 for tensor in result.model.graph.initializer]
    )
    assert sum(sizes) <= 128


def test_skipped_weight_is_not_baked_by_a_fold():
    model = randomized(nn.Sequential(parametrizations.weight_norm(nn.Conv2d(4, 4, 1)), nn.BatchNorm2d(4)))
    assert through_onnx(model, IMAGE, skip="bake").fates == ["skipped", "not-constant"]


def test_plain_weights_are_left_alone():
    proto = export(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)).eval(), (torch.randn(2, 3, 4),))
    assert optimize_onnx(proto).model.graph.node == proto.graph.node

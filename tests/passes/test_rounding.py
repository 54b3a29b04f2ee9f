"""Adding a large constant and taking it off again rounds. That is no identity, however it is spelled."""

import pytest
import torch
from torch import nn

from tests.passes.frontends import Net, through_torch

BIG = 1.5 * 2**23


def rounded_variance(m, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + BIG - BIG + 1).sqrt()


TRICKS = {
    "alone": lambda m, x: (x + BIG) - BIG,
    "downward": lambda m, x: m.dense((x - BIG) + BIG),
    "after a layer": lambda m, x: (m.dense(x) + BIG) - BIG,
    "to a grid": lambda m, x: m.dense(((x * m.weight + BIG) - BIG) / m.weight),
    "with a zero point": lambda m, x: m.dense((x + BIG) - (BIG - 128)),
    "across a reshape": lambda m, x: ((x + BIG).reshape(2, 8) - BIG) / 65536,
    "as a bias": lambda m, x: (x @ m.dense.weight + BIG - BIG) / 65536,
    "scaled in between": lambda m, x: (x + BIG) / 65536 - BIG / 65536,
    "after a half": lambda m, x: ((x + 0.5).reshape(2, 2, 4) + m.table[0]) - BIG,
    "to a fine grid": lambda m, x: m.dense(x + BIG / 256 - BIG / 256),
    "in a table": lambda m, x: (m.dense(x) + m.table - BIG) / 65536,
    "after a norm": lambda m, x: (m.norm(x) * m.weight + BIG - BIG) / 65536,
    "inside a norm": rounded_variance,
}


@pytest.mark.parametrize("name", TRICKS)
def test_rounding_stays(optimize, name):
    parts = {"weight": torch.tensor([1.0, 2, 4, 8]), "table": BIG + torch.arange(16.0).view(4, 4)}
    model = Net(TRICKS[name], dense=nn.Linear(4, 4), norm=nn.LayerNorm(4), **parts)
    assert optimize(model.eval(), (4, 4)).count("add") >= 1


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, 10), (torch.bfloat16, 7), (torch.float64, 52)])
def test_rounding_stays_in_every_type(dtype, bits):
    model = Net(lambda m, x: m.dense(x) + 1.5 * 2**bits - 1.5 * 2**bits, dense=nn.Linear(4, 4))
    y = through_torch(model.eval(), (4, 4), dtype=dtype).model(torch.randn(4, 4, dtype=dtype))
    assert torch.equal(y, y.round())

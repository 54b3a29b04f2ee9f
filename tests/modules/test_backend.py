from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.frontends.torch.models import Lambda, assert_agree, kernel_calls, randomized


@pytest.fixture
def model():
    torch.compiler.reset()

    def forward(self, x):
        y = self.fc(x)
        y[..., 0] = 1
        return self.head(self.norm(y + x))

    return randomized(Lambda(forward, fc=nn.Linear(64, 64), norm=nn.LayerNorm(64), head=nn.Linear(64, 8)))


def test_it_fuses_at_any_size_and_follows_changed_weights(model):
    compiled = torch.compile(model, backend="normfuse", fullgraph=True)
    for rows in (4, 9, 1):
        x = torch.randn(2, rows, 64)
        assert_agree(compiled, model, x)
        assert kernel_calls(compiled, x) == 1
        randomized(model)
        assert_agree(compiled, model, x)


def test_gradients_are_the_models(model):
    x = torch.randn(4, 64)
    modules = (torch.compile(model.train(), backend="normfuse"), model)
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), list(model.parameters())) for m in modules))


@pytest.mark.parametrize("dynamic", [False, True])
def test_constants_that_the_graph_makes(dynamic):
    def forward(self, x):
        y = x * torch.tensor(2.0) + torch.arange(64.0)
        return self.norm(y * torch.ones(64)) * torch.linspace(1, 2, 64)

    torch.compiler.reset()
    model, x = randomized(Lambda(forward, norm=nn.LayerNorm(64))), torch.randn(3, 64)
    compiled = torch.compile(model, backend="normfuse", fullgraph=True, dynamic=dynamic)
    assert_agree(compiled, model, x)
    assert kernel_calls(compiled, x) == 1


def test_it_covers_an_encoder_that_is_called_past_the_model():
    class Translator(nn.Module):
        config = SimpleNamespace(is_encoder_decoder=True)

        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = (Lambda(lambda m, x: m.norm(x), norm=nn.LayerNorm(8)) for _ in "ab")

        def get_encoder(self):
            return self.encoder

        def forward(self, state):
            return self.decoder(state)

        def generate(self, x):
            return self(self.encoder(x))

    torch.compiler.reset()
    model, x = Translator().eval(), torch.randn(2, 8)
    model.compile(backend="normfuse")
    torch.no_grad()(model.generate)(x)
    assert kernel_calls(model.generate, x) == 2

"""Small models, and ways to see what a call runs."""

from collections import Counter

import pytest
import torch
from torch import nn

import normfuse

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="torch has dropped TorchScript"
)


class Lambda(nn.Module):
    """A module from a function of itself and its inputs."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def randomized(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif tensor.is_floating_point() and tensor.ndim == 1:
                tensor.normal_()
    return model.eval()


def conv_block(channels=4):
    layers = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
    return randomized(nn.Sequential(*layers))


def optimized(model, example_inputs=None, **options):
    return normfuse.optimize(model, example_inputs, **{"verify": False} | options).model


@torch.no_grad()
def warm(model, *args):
    """After the calls that it takes for a snapshot to stand in for the guards on the module."""
    for _ in range(3):
        model(*args)
    assert model.forward.state.snapshot().shortcuts, model.forward.calls.unoptimized
    return model


def operators(graph_module):
    return [str(node.target) for node in graph_module.graph.nodes if node.op == "call_function"]


def assert_agree(a, b, *args, **kwargs):
    with torch.no_grad():
        torch.testing.assert_close(a(*args, **kwargs), b(*args, **kwargs))


def calls(model, *args, **kwargs):
    """How often each operator runs in a call, once its graph exists."""
    with torch.no_grad():
        model(*args, **kwargs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(*args, **kwargs)
    return Counter(event.name for event in profile.events())


def kernel_calls(model, *args, **kwargs):
    return sum(n for name, n in calls(model, *args, **kwargs).items() if name.startswith("normfuse::"))


def batch_norms(model, *args, **kwargs):
    return calls(model, *args, **kwargs)["aten::batch_norm"]

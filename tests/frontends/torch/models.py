"""Small models, and a trip through capture that needs no passes."""

import torch
from torch import nn

from normfuse.frontends.torch.capture import capture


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


def round_trip(model, example_inputs=None):
    captured = capture(model, example_inputs)
    return captured.assemble([part.graph for part in captured.parts])


def operators(graph_module):
    return [str(node.target) for node in graph_module.graph.nodes if node.op == "call_function"]


def assert_agree(a, b, *args, **kwargs):
    with torch.no_grad():
        torch.testing.assert_close(a(*args, **kwargs), b(*args, **kwargs))


def kernel_calls(model, *args, **kwargs):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(*args, **kwargs)
    return sum(event.name.startswith("normfuse::") for event in profile.events())

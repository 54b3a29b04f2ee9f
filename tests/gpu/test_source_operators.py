"""A kernel is held against the operators that the user wrote: their dtype under autocast, and their time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import normfuse
from normfuse.driver import tuning
from normfuse.support import timing


class Model(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.conv = form, nn.Conv2d(3, 8, 1)
        self.weight, self.bias = nn.Parameter(torch.rand(8) + 0.5), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.form(self, self.conv(x))


def rms_in_float32(x):
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)


# Each with the operator that its baseline must run.
FORMS = {
    "instance": (lambda m, x: F.instance_norm(x, weight=m.weight, bias=m.bias).relu(), None),
    "group": (lambda m, x: F.silu(F.group_norm(x, 8, m.weight, m.bias)), None),
    "layer": (lambda m, x: F.layer_norm(x, (8,), m.weight, m.bias), None),
    "channels": (
        lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), (8,), m.weight, m.bias).permute(0, 3, 1, 2),
        "native_layer_norm",
    ),
    "l2": (lambda m, x: F.normalize(x), "linalg_vector_norm"),
    "cast back": (lambda m, x: rms_in_float32(x).type_as(x), None),
    "cast back after the weight": (lambda m, x: (rms_in_float32(x) * m.weight).type_as(x), None),
}


def example(form):
    return Model(FORMS[form][0]).eval().cuda(), torch.randn(2, 3, 4, 8).cuda()


@pytest.mark.parametrize("form", FORMS)
def test_under_autocast_the_dtype_is_eagers(clock, form):
    model, x = example(form)
    result = normfuse.optimize(model, x, verify=False)
    assert result.report.counts["fused"] == 1
    with torch.no_grad(), torch.autocast("cuda"):
        torch.testing.assert_close(result.model(x), model(x), atol=0.01, rtol=0.01)


def test_an_exported_instance_norm_keeps_its_dtype_under_autocast(gpu, clock):
    model, x = example("instance")
    module = normfuse.optimize(torch.export.export(model, (x,)), target="cuda", verify=False).model.module()
    gpu.calls.clear()
    with torch.no_grad(), torch.autocast("cuda"):
        torch.testing.assert_close(module(x), model(x), atol=0.01, rtol=0.01)
    assert gpu.calls


@pytest.mark.parametrize("form", ["channels", "l2"])
def test_the_tuner_times_what_the_kernel_replaces(clock, monkeypatch, form):
    seen, compare = set(), timing.compare

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator._opname)
            return operator(*args, **(kwargs or {}))

    def watched(baseline, candidate, **options):
        with Watch():
            baseline()
        return compare(baseline, candidate, **options)

    monkeypatch.setattr(timing, "compare", watched)
    monkeypatch.setattr(tuning.graphs, "_race", compare)  # Races between whole graphs are not watched.
    normfuse.optimize(*example(form), verify=False)
    assert FORMS[form][1] in seen and not seen & {"convolution", "mean", "sum"}

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normfuse
from normfuse.passes.remarks import Outcome, Reason
from tests.frontends.torch.models import Lambda, assert_agree, conv_block

IMAGE = torch.rand(1, 4, 6, 6)


def outcomes(report):
    return {remark.name: remark.reason or remark.outcome for remark in report.remarks}


def test_a_model_that_branches_on_data_is_optimized_part_by_part():
    def forward(self, x):
        positive = x.sum() > 0
        for block in self.stages:
            x = block(x)
        return F.layer_norm(x, (x.shape[-1],), eps=1.0) if positive else self.rare(x)

    model = Lambda(forward, stages=nn.ModuleList([conv_block(), conv_block()]), rare=conv_block())
    result = normfuse.optimize(model, IMAGE, target="portable")
    assert outcomes(result.report) == {
        "stages.0.1": Outcome.FOLDED,
        "stages.1.1": Outcome.FOLDED,
        "rare.1": Reason.NOT_CAPTURED,
    }
    assert any("Parts: stages.0, stages.1." in note for note in result.report.notes)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in result.model.modules()) == 1
    for x in (torch.rand(3, 4, 5, 5), -IMAGE):
        assert_agree(copy.deepcopy(result.model), model, x)


def test_a_norm_called_as_a_function_outside_the_parts_is_reported():
    class Gated(nn.Module):
        def forward(self, x):
            return F.group_norm(x, 2) if x.sum() > 0 else x

    [remark] = normfuse.inspect(Gated().eval(), IMAGE).remarks
    assert (remark.kind, remark.reason) == ("group norm", Reason.NOT_CAPTURED)


@pytest.mark.parametrize(
    "use",
    [
        lambda self, x: self.outer[0](self.outer(x)),
        lambda self, x: self.outer(x) * next(self.outer.get_submodule("0").parameters()).mean(),
        lambda self, x: self.outer(x) * (2 if isinstance(self.outer, nn.Sequential) else 3),
    ],
)
def test_a_child_that_its_parent_reaches_into_is_not_replaced(use):
    model = Lambda(lambda self, x: use(self, x) if x.sum() > 0 else x, outer=nn.Sequential(conv_block()))
    result = normfuse.optimize(model, IMAGE, target="portable", verify=False)
    assert isinstance(result.model.outer, nn.Sequential)
    assert_agree(result.model, model, IMAGE)


def test_a_child_that_is_called_in_two_ways_is_divided_further():
    def forward(self, x):
        return self.scaled(x, 2) + self.scaled(x, 3) if x.sum() > 0 else x

    model = Lambda(forward, scaled=Lambda(lambda self, x, k: self.block(x) * k, block=conv_block()))
    result = normfuse.optimize(model, IMAGE, target="portable")
    assert outcomes(result.report) == {"scaled.block.1": Outcome.FOLDED}
    assert_agree(result.model, model, IMAGE)


def test_a_cache_that_the_model_fills_is_still_filled():
    def forward(self, x, cache):
        cache.append(self.block(x))
        return sum(cache)

    result = normfuse.optimize(Lambda(forward, block=conv_block()), (IMAGE, []), target="portable")
    result.model(IMAGE, cache := [])
    assert len(cache) == 1
    assert outcomes(result.report) == {"block.1": Outcome.FOLDED}


def test_what_the_first_call_keeps_of_its_data_is_state():
    def forward(self, x):
        if self.template is None:
            self.template = self.block(x)
        return self.block(x) + self.template

    model = Lambda(forward, block=conv_block(), template=None)
    result = normfuse.optimize(model, IMAGE, verify=False)
    assert outcomes(result.report) == {"block.1": Outcome.FOLDED}
    for _ in range(2):
        assert_agree(model, result.model, torch.rand_like(IMAGE))


def under_autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return self.block(x)


def in_a_branch(self, x):
    return torch.cond(x.sum() > 0, self.block, lambda x: self.block[0](x), (x,))


@pytest.mark.parametrize("forward", [under_autocast, in_a_branch])
def test_a_norm_in_a_nested_graph_is_reported(forward):
    report = normfuse.inspect(Lambda(forward, block=conv_block()), IMAGE)
    assert [(remark.kind, remark.reason) for remark in report.remarks] == [
        ("batch norm", Reason.NOT_CAPTURED)
    ]

"""transformers builds attention masks when it is compiled, which it skips in eager mode."""

import pytest
import torch

import normfuse
from normfuse.modules import eager
from tests.frontends.torch.models import Lambda, assert_agree, conv_block

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS, IMAGE = torch.randint(3, 9, (2, 5)), torch.randn(2, 4, 6, 6)
FULL, PADDED = torch.ones(2, 5, dtype=torch.int64), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
PACKED = torch.tensor([[0, 1, 0, 1, 2]] * 2)


def llama():
    config = transformers.LlamaConfig(vocab_size=9, num_key_value_heads=2, use_cache=False, **SIZES)
    return transformers.LlamaModel(config)


def bert():
    return transformers.BertModel(transformers.BertConfig(vocab_size=9, **SIZES))


@torch.no_grad()
def attention_and_mask_operators(model, call):
    """With the shapes of their operands, in a call that needs no new graph and no new snapshot."""
    for _ in range(3):
        model(**call)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**call)
    names = ("scaled_dot_product_attention", "le", "ge", "__and__", "all", "index")
    events = [event for event in profile.events() if event.cpu_parent is None]
    return {(e.name, str(e.input_shapes[:4])) for e in events if e.name.removeprefix("aten::") in names}


@pytest.mark.parametrize(
    ("make", "variants"),
    [
        (bert, [{"attention_mask": FULL}, {"attention_mask": PADDED}]),
        (llama, [{"attention_mask": PADDED}, {"attention_mask": FULL}]),
        (llama, [{}, {"position_ids": PACKED}, {"position_ids": PACKED * 0 + torch.arange(5)}]),
    ],
)
def test_attention_gets_a_mask_only_where_it_does_in_eager_mode(make, variants):
    model, calls = make().eval(), [{"input_ids": TOKENS, **variant} for variant in variants]
    result = normfuse.optimize(model, calls[0], target="portable", verify=False)
    for call in calls * 2:
        assert_agree(lambda **call: result.model(**call)[0], lambda **call: model(**call)[0], **call)
    for call in calls:
        ours, theirs = (attention_and_mask_operators(each, call) for each in (result.model, model))
        assert ours <= theirs and any("attention" in name for name, _ in ours)
    (row,) = result.report.coverage()
    assert (row.module, len(row.graphs), row.unoptimized) == ("", len(calls), {})


def reads_its_mask(self, x, mask):
    return self.block(x) * (2 if not transformers.utils.is_tracing(mask) and mask.all() else 3)


def writes_its_mask_first(self, x, mask):
    mask[0] = 1
    return reads_its_mask(self, x, mask)


def draws_its_mask(self, x, mask):
    return reads_its_mask(self, x, torch.rand_like(mask.float()) < 2)


@pytest.mark.parametrize("forward", [reads_its_mask, writes_its_mask_first, draws_its_mask])
def test_a_branch_becomes_a_guard_only_if_the_arguments_decide_it(forward, monkeypatch):
    monkeypatch.setattr(eager, "_MASK_CODE", {__name__})
    model = Lambda(forward, block=conv_block())
    result = normfuse.optimize(model, (IMAGE, torch.tensor([0, 1])), target="portable", verify=False)
    for values in ([0, 1], [1, 0], [1, 1]):
        assert_agree(
            *(lambda m=m, values=values: m(IMAGE, torch.tensor(values)) for m in (result.model, model))
        )
    assert bool(result.report.coverage()[0].optimized) == (forward is reads_its_mask)

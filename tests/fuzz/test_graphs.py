"""Random graphs keep their outputs, stay valid, are not changed in place, and are done after one run.

The long run: pytest tests/fuzz --graphs=20000 -rP
"""

import numpy as np
import pytest
from hypothesis import strategies as st

from normfuse.passes.fold import absorbing
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.remarks import Outcome
from tests.fuzz.frontends import FlatGraph, Module, Onnx
from tests.fuzz.graphs import random_graph
from tests.fuzz.judge import judge
from tests.fuzz.seeded import SEEDS, for_each

RECIPES = st.tuples(SEEDS, st.lists(SEEDS, min_size=2, max_size=10))


def judge_random_graphs(count, frontends, target="portable", stream=0):
    """Each frontend's verdicts."""
    results = for_each(RECIPES, count, lambda r: judge(random_graph(*r), frontends, target), stream=stream)
    by_host = list(zip(*results, strict=True))
    for frontend, verdicts in zip(frontends, by_host, strict=True):
        rewritten, lenient = np.sum([(v.rewritten, v.lenient) for v in verdicts], axis=0)
        print(
            f"{frontend.__name__}, {target}: {len(verdicts)} graphs, {rewritten} rewritten, {lenient} lenient"
        )
    return by_host


def test_portable(graphs):
    for verdicts in judge_random_graphs(graphs, (Onnx, FlatGraph)):
        assert np.mean([verdict.rewritten for verdict in verdicts]) > 0.4
        assert np.mean([verdict.lenient for verdict in verdicts]) < 0.01
        assert {remark.outcome for verdict in verdicts for remark in verdict.remarks} == set(Outcome)


def test_modules(graphs):
    (verdicts,) = judge_random_graphs(8 + graphs // 200, (Module,), stream=1)
    assert any(verdict.rewritten for verdict in verdicts)


def test_kernels(graphs):
    for verdicts in judge_random_graphs(8 + graphs // 400, (Onnx, FlatGraph), "cpu", stream=2):
        assert any("kernel" in remark.detail for verdict in verdicts for remark in verdict.remarks)


def test_a_batch_norm_that_a_fold_makes_of_a_negation_is_fused_in_the_first_run():
    (verdict,) = judge(random_graph(0, [100663693, 3171673667]), [FlatGraph], "cpu")
    assert verdict.rewritten


@pytest.mark.parametrize("frontend", [Onnx, FlatGraph])
@pytest.mark.parametrize(
    "spoil",
    [lambda m: ChannelMap(m.scale * 1.001, m.shift), lambda m: ChannelMap(m.scale, m.shift + 1e-3)],
    ids=["scale", "shift"],
)
def test_a_fold_that_is_off_by_a_thousandth_fails(monkeypatch, frontend, spoil):
    vectors = absorbing._channel_vectors
    monkeypatch.setattr(absorbing, "_channel_vectors", lambda n, m, *rest: vectors(n, m and spoil(m), *rest))
    with pytest.raises(AssertionError, match="is off by"):
        for seed in range(20):
            judge(random_graph(seed, range(5 * seed, 5 * seed + 5)), [frontend])

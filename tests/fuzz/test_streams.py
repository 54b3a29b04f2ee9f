"""Rescaling keeps random graphs bit for bit, and conversion keeps them finite and close."""

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.fuzz.seeded import SEEDS, for_each
from tests.fuzz.streams import (
    ConvertedFlatGraph,
    ConvertedOnnx,
    judge_converted,
    judge_rescaled,
    planted_graph,
)

RECIPES = st.tuples(SEEDS, st.lists(SEEDS, min_size=2, max_size=8))
FRONTENDS = pytest.mark.parametrize("frontend", [ConvertedOnnx, ConvertedFlatGraph])


@FRONTENDS
def test_rescaled(graphs, frontend):
    found = for_each(RECIPES, graphs // 16, lambda recipe: judge_rescaled(planted_graph(*recipe), frontend))
    assert np.mean([bool(each.regions) for each in found]) > 0.3


@FRONTENDS
def test_converted(graphs, frontend):
    found = for_each(RECIPES, graphs // 32, lambda r: judge_converted(planted_graph(*r), frontend), stream=1)
    assert np.mean([bool(each.overflows) for each in found]) > 0.2


@FRONTENDS
def test_an_epsilon_that_is_left_behind_fails(monkeypatch, frontend):
    monkeypatch.setattr("normfuse.passes.precision.rewriting.op_at", lambda node, reads: node.op)
    with pytest.raises(AssertionError):
        for seed in range(20):
            judge_rescaled(planted_graph(seed, range(6 * seed, 6 * seed + 6)), frontend)

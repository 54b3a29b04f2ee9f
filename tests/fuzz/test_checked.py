"""With the check on, no correct rewrite of a random graph is dropped.

The long run: pytest tests/fuzz/test_checked.py --graphs=100000, which checks a twentieth as many.
"""

import numpy as np
import pytest

import normfuse
from normfuse.verification import check_regions
from tests.fuzz.frontends import Onnx, annotate, compile_graph, rewrite
from tests.fuzz.graphs import random_graph
from tests.passes.frontends import assert_close, random_feeds, run_onnx


def graph_of(seed):
    random = np.random.default_rng(seed)
    first, rest = random.integers(2**32), random.integers(2**32, size=random.integers(2, 11))
    return random_graph(int(first), rest.tolist())


def false_alarms(seed):
    """In either frontend. The other fuzz tests show that the rewrites are right."""
    net = graph_of(seed)
    report = normfuse.optimize(Onnx(net, "portable").original).report
    alarms = [remark.name for remark in report.remarks if remark.reason == "failed-check"]
    alarms += [note for note in report.notes if "failed its check" in note]
    module = net.to_torch()
    annotate(module, net.feeds())
    rewritten, compiled = rewrite(module, "portable", compile_graph)
    checks = check_regions(module, rewritten, compiled.regions, tuple(net.feeds()[0]))
    return alarms + [f"{check.name}: {check.detail}" for check in checks if check.status == "different"]


def test_no_false_alarm(graphs):
    assert not {seed: alarms for seed in range(graphs // 20) if (alarms := false_alarms(seed))}


def test_a_tiny_scale_and_its_shift_are_not_undone_one_after_the_other():
    """The check rightly refused that fold, which lost 0.6% of another reader's output."""
    assert not false_alarms(7717)
    net = graph_of(7717)
    original = Onnx(net, "portable").original
    feeds, unchecked = random_feeds(original), normfuse.optimize(original, verify=False).model
    assert_close(run_onnx(unchecked, feeds), run_onnx(original, feeds))


@pytest.mark.parametrize("seed", [8466, 15016])
def test_no_bias_folds_into_an_instance_norm_with_a_tiny_epsilon(seed):
    """On a constant plane the operator would add it to a million times the mean."""
    assert not false_alarms(seed)


@pytest.mark.parametrize("seed", [752, 885, 84, 274, 1086, 3816, 3998, 5399])
def test_false_alarms_that_were_found(seed):
    """An unread item of a split, norms of constant, tiny or centred rows, and float16 cast to float32."""
    assert not false_alarms(seed)


@pytest.mark.parametrize("seed", [12393, 13866, 16291, 13370])
def test_rounding_of_the_original_is_not_blamed_on_a_rewrite(seed):
    """The root of a variance that cancels, x/2 - x/2, float16 between nodes, a weight stored as float16."""
    assert not false_alarms(seed)


def test_a_tiny_value_is_not_recovered_from_under_a_shift():
    """The check rightly refused that fold, which lost a tenth of another reader's output."""
    assert not false_alarms(10652)
    original = Onnx(graph_of(10652), "portable").original
    feeds, unchecked = random_feeds(original), normfuse.optimize(original, verify=False).model
    (found,), (expected,) = run_onnx(unchecked, feeds), run_onnx(original, feeds)
    np.testing.assert_allclose(found[:, 6:12], expected[:, 6:12], rtol=1e-4, atol=1e-11)

"""Every spelling of a norm is found, and no look-alike is rewritten into something else."""

import numpy as np
from hypothesis import strategies as st

from normfuse.passes.remarks import Outcome, Reason
from tests.fuzz.judge import judge
from tests.fuzz.seeded import SEEDS, for_each
from tests.fuzz.spellings import random_corruption, random_spelling


def check_found(seed):
    net, meaning, _ = random_spelling(seed)
    for verdict in judge(net):
        norms = [r for r in verdict.remarks if r.kind.endswith("norm") or r.reason == Reason.LOOK_ALIKE]
        assert len(norms) == 1 and norms[0].kind in meaning.kinds, (meaning, verdict.remarks)
        if meaning.standard:
            assert norms[0].outcome == Outcome.FUSED or norms[0].reason == Reason.ALREADY_FUSED, norms[0]
    return norms[0].kind


def test_spellings_are_found(graphs):
    kinds = for_each(SEEDS, 150 + graphs // 10, check_found)
    print(f"{len(kinds)} spellings")
    assert set(kinds) == {"layer norm", "RMS norm", "group norm", "instance norm", "L2 norm"}


def test_corruptions_keep_their_outputs(graphs):
    results = for_each(st.tuples(SEEDS, SEEDS), 150 + graphs // 10, lambda s: judge(random_corruption(*s)))
    verdicts = [verdict for both in results for verdict in both]
    declined = [any(r.reason == Reason.LOOK_ALIKE for r in verdict.remarks) for verdict in verdicts]
    rewritten = [verdict.rewritten for verdict in verdicts]
    print(f"{len(results)} corruptions, twice each: {sum(declined)} look-alikes, {sum(rewritten)} rewritten")
    # The edits land on both sides of the line: some leave a norm, and some only the look of one.
    assert np.mean(declined) > 0.1 and np.mean(rewritten) > 0.1

"""Hypothesis as these tests use it: the same cases on every run, and no clock."""

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

# Drawn as bytes, seeds are spread evenly. Integers would mostly be small, and so repeat.
SEEDS = st.binary(min_size=4, max_size=4).map(int.from_bytes)


def for_each(strategy, count, check, *, stream=0):
    """What `check` returns for each of `count` cases. A case that fails is shrunk and raised."""
    results = []

    @seed(stream)
    @settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(strategy)
    def run(case):
        results.append(check(case))

    run()
    return results

import pytest

from normfuse.support import timing


def test_a_drifting_machine_does_not_bias_the_ratio(monkeypatch):
    clock = [0.0]

    def work(cost):
        clock[0] += cost * (1 + clock[0])  # Everything slows down as time passes.

    monkeypatch.setattr(timing, "clock", lambda: clock[0])
    result = timing.compare(lambda: work(0.003), lambda: work(0.001), seconds=2)
    assert result.speedup == pytest.approx(3, rel=0.005)
    assert result.spread[0] < 3 < result.spread[1]
    assert result.baseline_seconds > 2.9 * result.candidate_seconds

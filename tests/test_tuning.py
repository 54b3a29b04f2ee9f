import numpy as np
import pytest

from normfuse.driver.tuning import Tuner
from normfuse.driver.tuning.choice import KernelCall
from normfuse.driver.tuning.results import agree
from normfuse.errors import KernelError
from normfuse.passes.spec import KernelSpec
from normfuse.passes.trials import KernelTrial
from normfuse.support import timing


class Device:
    """Each call moves the clock on by what it is said to cost."""

    def __init__(self, monkeypatch, tmp_path):
        self.now = 0.0
        monkeypatch.setattr(timing, "clock", lambda: self.now)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def costing(self, milliseconds):
        def call():
            if milliseconds is None:
                raise KernelError("It is broken.")
            self.now += milliseconds / 1000

        return call

    def trials(self, standard, kernels, sites=("a",), conditions="one GPU", wrong=()):
        def results(spec):
            return [np.full(8, 1.01 if spec.schedule in wrong else 1.0)], [np.ones(8)]

        tuner = Tuner("cuda", attempt_with=None, shapes=None, is_checked=True)
        for site in sites:
            candidate = lambda spec: self.costing(kernels[spec.schedule])  # noqa: E731
            spec = KernelSpec("layer", 8)
            tuner.try_out(
                KernelCall(site, spec, "cuda", conditions, candidate, lambda: self.costing(standard), results)
            )
        return tuner.trials


@pytest.fixture
def device(monkeypatch, tmp_path):
    return Device(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("kernels", "schedule", "speedup", "reason"),
    [
        ((2, 1, 3), 1, 4, None),
        ((2, 3, 0.5), 2, 8, None),
        ((2, 1.99, 3), 0, 2, None),
        ((4.04, 3.96, 5), 1, 4 / 3.96, None),
        ((8, 5, 16), 1, 0.8, "slower"),
    ],
)
def test_the_fastest_wins(device, kernels, schedule, speedup, reason):
    trial = device.trials(4, kernels)["a"]
    assert (trial.schedule, trial.speedup) == (schedule, pytest.approx(speedup))
    assert (trial.veto and trial.veto.reason) == reason


@pytest.mark.parametrize("milliseconds", [0.01, 1, 20, 50, 100])
def test_a_distinct_kernel_takes_at_most_two_seconds(device, milliseconds):
    assert len(device.trials(2 * milliseconds, [milliseconds] * 3, sites="abcd")) == 4
    assert 0.9 < device.now < 2


def test_the_choice_is_remembered_for_the_same_conditions(device):
    first, spent = device.trials(4, (2, 1, 3)), device.now
    assert device.trials(4, (1, 2, 3)) == first and device.now - spent < 0.01
    assert device.trials(4, (1, 2, 3), conditions="another GPU")["a"].schedule == 0


def test_a_failure_is_not_remembered(device):
    assert device.trials(4, (None, 1, 3))["a"] == KernelTrial(failure="It is broken")
    assert device.trials(4, (2, 1, 3))["a"].veto is None


def test_a_schedule_with_a_wrong_result_is_dropped(device):
    assert device.trials(4, (3, 1, 2), wrong={1})["a"] == KernelTrial(2, pytest.approx(2))
    veto = device.trials(4, (3, 1, 2), wrong={0, 1, 2}, conditions="another GPU")["a"].veto
    assert veto.reason == "kernel-failed"


@pytest.mark.parametrize(
    ("found", "expected", "agrees"),
    [
        ([1.002, 0], [1, 0], True),
        ([1, 0.02], [1, 0], False),
        ([1, np.nan], [1, 0], False),
        ([1, 6e4], [1, np.inf], True),
        ([1], [1, 1], False),
    ],
)
def test_results_agree_up_to_rounding(found, expected, agrees):
    assert agree([np.array(found, "f2")], [np.array(expected, "f2")], "float16") is agrees

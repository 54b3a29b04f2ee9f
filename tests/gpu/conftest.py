"""These tests need a GPU: a real one, or that of `python -m tests.emulator pytest tests/gpu`."""

import pytest
import torch

from normfuse.kernels.cuda import bundle
from normfuse.support import timing
from tests import emulator as machine
from tests.gpu.gpus import Gpu


def pytest_addoption(parser):
    parser.addoption("--bundle", help="from `python -m tests.gpu.catalogue`, for a machine with no TVM")


def pytest_configure(config):
    if not torch.cuda.is_available():
        raise pytest.UsageError("There is no GPU, so run `python -m tests.emulator pytest tests/gpu`.")
    if path := config.getoption("--bundle"):
        bundle.load(path)


@pytest.fixture(autouse=True)
def fresh_emulator():
    if machine.FOLDER:
        machine.emulator().driver.emulator_reset()
    yield
    assert not machine.FOLDER or machine.emulator().driver.emulator_unreleased() == 0


@pytest.fixture
def emulator():
    return machine.emulator() if machine.FOLDER else pytest.skip("needs the emulator")


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Makes kernels `clock.speedup` times as fast as their peers, which in the emulator they never are."""

    class Clock:
        speedup = 2.0

    def compare(baseline, candidate, **_):
        baseline(), candidate()
        return timing.PairedTimes((Clock.speedup,) * 2, (1.0,) * 2)

    def compare_in_turns(*loaders, **_):
        for load in loaders:
            load()()
        return timing.PairedTimes((Clock.speedup,) * 2, (1.0,) * 2)

    monkeypatch.setattr(timing, "compare", compare)
    monkeypatch.setattr(timing, "compare_in_turns", compare_in_turns)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # It would remember another test's times.
    return Clock

import pytest
import torch

from tests.emulator import Emulator
from tests.kernels.cuda.gpus import EmulatedGpu, Gpu


@pytest.fixture(scope="session")
def built_emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulator(built_emulator):
    built_emulator.driver.emulator_reset()
    yield built_emulator
    assert built_emulator.driver.emulator_unreleased() == 0


@pytest.fixture
def emulated_gpu(monkeypatch, emulator):
    return EmulatedGpu(monkeypatch, emulator)


@pytest.fixture
def gpu(monkeypatch, request):
    """A real one where there is one."""
    return Gpu(monkeypatch) if torch.cuda.is_available() else request.getfixturevalue("emulated_gpu")

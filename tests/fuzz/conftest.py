import pytest

from tests.passes.checking import checked_after_every_pass  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=400, help="how many random graphs tests/fuzz optimizes")


@pytest.fixture
def graphs(request):
    return request.config.getoption("--graphs")

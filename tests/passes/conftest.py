import pytest

from tests.passes import hosts
from tests.passes.checking import checked_after_every_pass  # noqa: F401


@pytest.fixture(params=["torch", "onnx"])
def optimize(request):
    """`optimize(module, *input shapes, **options)` through one frontend, checked against the original."""
    return getattr(hosts, f"through_{request.param}")

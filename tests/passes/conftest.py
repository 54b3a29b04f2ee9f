import pytest

from tests.passes import hosts


@pytest.fixture(params=["torch", "onnx"])
def optimize(request):
    """`optimize(module, *input shapes, **options)` through one frontend, checked against the original."""
    return getattr(hosts, f"through_{request.param}")

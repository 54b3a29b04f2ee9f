import pytest

from tests.passes import frontends
from tests.passes.checking import checked_after_every_pass  # noqa: F401


@pytest.fixture(params=["torch", "onnx"])
def optimize(request):
    """`optimize(module, *input shapes, **options)` through one frontend, checked against the original."""
    return getattr(frontends, f"through_{request.param}")

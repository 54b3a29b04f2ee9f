from tests.passes.checking import checked_after_every_pass  # noqa: F401

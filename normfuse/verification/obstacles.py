"""Failures of the machine or of normfuse, such as lack of memory, which say nothing about the models."""

import re

from normfuse.errors import KernelError
from normfuse.verification.verdict import Status, Verdict

# Only NumPy and torch's GPU allocator have an exception for it.
_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|Failed to allocate memory|bad_alloc|ALLOC_FAILED"
)


def is_obstacle(error: Exception) -> bool:
    return isinstance(error, KernelError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def unfinished(error: Exception) -> Verdict:
    """The inconclusive verdict for a lack of memory or a failed kernel. Any other error is raised again."""
    if not is_obstacle(error):
        raise error
    if isinstance(error, KernelError):
        return Verdict(Status.INCONCLUSIVE, f"A normfuse kernel cannot run here. {error}")
    return Verdict(Status.INCONCLUSIVE, "The check ran out of memory, so give it smaller inputs.")

"""The schedules that tuning chooses between. `KernelSpec.schedule` is an index into them."""

from dataclasses import dataclass, replace

from normfuse.formats.cuda_program import UNLIMITED
from normfuse.passes.spec import KernelSpec

WIDEST_ROW = 16384
"""The most elements of a row that one block holds in its registers."""


@dataclass(frozen=True)
class Candidate:
    vectors_a_thread: int
    """How many vectors of a row each thread holds."""
    one_pass: bool
    """Whether a group that fits in a block's or a cluster's registers is read only once."""
    most_cluster_bytes: int = UNLIMITED
    """The largest channels-last tensor that uses clusters. A larger one takes two launches."""
    least_slab_bytes: int = 32
    """The fewest contiguous bytes that a one-pass block reads at each position of a channels-last tensor."""
    activates_once: bool = False
    """True if the first of two passes stores the activation before the norm for the second to read."""


SCHEDULES = (
    Candidate(4, one_pass=True, most_cluster_bytes=40 * 10**6),
    Candidate(2, one_pass=True, least_slab_bytes=64, activates_once=True),
    Candidate(8, one_pass=False),
)
"""The candidates: the default, one pass wherever it fits, and always two passes.

Saved models name them by index.
"""


def candidates(spec: KernelSpec) -> list[KernelSpec]:
    return [replace(spec, schedule=index) for index in range(len(SCHEDULES))]


def schedule_of(spec: KernelSpec) -> Candidate:
    """The candidate that a spec names.

    All compute the same, so the default stands in for an unknown index.
    """
    return SCHEDULES[spec.schedule if spec.schedule in range(len(SCHEDULES)) else 0]

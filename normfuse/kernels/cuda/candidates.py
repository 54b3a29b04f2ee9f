"""The schedules that tuning chooses between. `KernelSpec.schedule` is an index into them."""

from dataclasses import dataclass, replace

from normfuse.formats.cuda_program import UNLIMITED
from normfuse.passes.spec import KernelSpec

WIDEST_ROW = 16384
"""The most elements of a row that one block holds in its registers."""


@dataclass(frozen=True)
class Candidate:
    vectors_a_thread: int
    """How much of a row each thread holds."""
    one_pass: bool
    """Whether a group that fits in a block's or a cluster's registers is read only once."""
    most_cluster_bytes: int = UNLIMITED
    """A larger channels-last tensor takes two launches rather than clusters."""
    least_slab_bytes: int = 32
    """How much of each position a block reads in one pass over a channels-last tensor."""
    activates_once: bool = False
    """The first of two passes stores the activation that precedes the norm, so that the second reads it."""


SCHEDULES = (
    Candidate(4, one_pass=True, most_cluster_bytes=40 * 10**6),
    Candidate(2, one_pass=True, least_slab_bytes=64, activates_once=True),
    Candidate(8, one_pass=False),
)
"""The default, one pass wherever it fits, and two passes always. Saved models name them by position."""


def candidates(spec: KernelSpec) -> list[KernelSpec]:
    return [replace(spec, schedule=index) for index in range(len(SCHEDULES))]


def schedule_of(spec: KernelSpec) -> Candidate:
    """Any schedule computes the same, so the default stands in for one that this version does not know."""
    return SCHEDULES[spec.schedule if spec.schedule in range(len(SCHEDULES)) else 0]

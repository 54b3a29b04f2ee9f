"""A variant's compiled kernels, with the rules for launching them as plain data.

The launchers for torch (runtime/cuda.py) and ONNX Runtime (ort_library/cuda.c) only read these rules, and
know nothing of any schedule. Every kernel takes the variant's pointers, a scratch pointer and its sizes.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

WARP = 32
VECTOR_BYTES = 16
RECORD_BYTES = 16
"""The size of a partial statistic in the scratch memory."""

MULTIPROCESSORS = 132
"""The number of multiprocessors in an H100. The choice between plans assumes about as many."""

CLUSTER_CAPABILITY = 90
"""The first compute capability with thread block clusters."""

UNLIMITED = 2**63 - 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Extent:
    """A count that depends on the call, such as a grid size: ceil(batch * times * tiles / over).

    There are only as many tiles as keep batch * times * tiles within `most`, and within
    `most_per_multiprocessor` for each multiprocessor of the GPU unless that is zero.
    """

    times: int = 1
    per: int = 0
    tile: int = 1
    over: int = 1
    most: int = UNLIMITED
    most_per_multiprocessor: int = 0

    def at(self, batch: int, positions: int, multiprocessors: int = MULTIPROCESSORS) -> int:
        most = min(self.most, self.most_per_multiprocessor * multiprocessors or UNLIMITED)
        tiles = min(ceil_div(positions * self.per, self.tile), most // (batch * self.times or 1))
        return ceil_div(batch * self.times * max(1, tiles), self.over)


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: Extent
    most_warps: int
    warps: Extent
    """The warps wanted for a batch of one. More than `most_warps` are divided into equal turns."""
    cluster: int = 1
    """How many neighbouring blocks run together and may use each other's shared memory."""

    def threads(self, positions: int) -> int:
        warps = self.warps.at(1, positions)
        return WARP * ceil_div(warps, ceil_div(warps, self.most_warps))


@dataclass(frozen=True)
class LaunchPlan:
    """The launches that together compute the variant, for the calls that the plan admits."""

    launches: tuple[Launch, ...]
    records: Extent = field(default=Extent(times=0))
    """The number of scratch records that the launches share."""
    lanes: int = 1
    """The elements in one memory access. Above one, all pointers must be aligned to `VECTOR_BYTES`."""
    whole_vectors: tuple[int, ...] = ()
    """The indices of the sizes that must be multiples of `lanes`."""
    most_batch: int = UNLIMITED
    most_positions: int = UNLIMITED
    least_batch: int = 0
    most_rows: int = UNLIMITED
    """The limit on batch * positions."""

    def admits(self, sizes: Sequence[int], aligned: bool, has_clusters: bool = True) -> bool:
        return (
            (aligned or self.lanes == 1)
            and (has_clusters or all(launch.cluster == 1 for launch in self.launches))
            and all(sizes[index] % self.lanes == 0 for index in self.whole_vectors)
            and self.least_batch <= sizes[0] <= self.most_batch
            and sizes[1] <= self.most_positions
            and sizes[0] * sizes[1] <= self.most_rows
        )


@dataclass(frozen=True)
class Program:
    source: str
    image: bytes
    """A cubin, or null-terminated PTX."""
    plans: tuple[LaunchPlan, ...]
    """The launch plans, best first. The last one admits every call."""

    def plan_for(self, sizes: Sequence[int], aligned: bool, has_clusters: bool = True) -> LaunchPlan:
        return next(plan for plan in self.plans if plan.admits(sizes, aligned, has_clusters))

    def to_bytes(self) -> bytes:
        header = {"source": self.source, "plans": [asdict(plan) for plan in self.plans]}
        return json.dumps(header).encode() + b"\n" + self.image

    @staticmethod
    def from_bytes(stored: bytes) -> "Program":
        line, _, image = stored.partition(b"\n")
        header = json.loads(line, object_hook=_revive)
        return Program(image=image, **header)


def _revive(fields: dict[str, Any]) -> Any:
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    # A record's class is known by its first field.
    kinds = {"times": Extent, "kernel": Launch, "launches": LaunchPlan}
    return kinds.get(next(iter(fields)), dict)(**fields)

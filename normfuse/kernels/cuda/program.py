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

UNLIMITED = 2**63 - 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Count:
    """ceil(batch * times * tiles / over), where tiles is ceil(positions * per / tile) and at least one."""

    times: int = 1
    per: int = 0
    tile: int = 1
    over: int = 1

    def at(self, batch: int, positions: int) -> int:
        return ceil_div(batch * self.times * max(1, ceil_div(positions * self.per, self.tile)), self.over)


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: Count
    most_warps: int
    warps: Count
    """For a batch of one, and capped at `most_warps`."""

    def threads(self, positions: int) -> int:
        return WARP * min(self.most_warps, self.warps.at(1, positions))


@dataclass(frozen=True)
class Plan:
    """Up to three launches that together compute the variant, for the calls that the plan admits."""

    launches: tuple[Launch, ...]
    records: Count = field(default=Count(times=0))
    """How much scratch memory they share."""
    lanes: int = 1
    """Elements an access. Above one, all pointers must be aligned to `VECTOR_BYTES`."""
    whole_vectors: tuple[int, ...] = ()
    """Which of the sizes must be multiples of `lanes`."""
    most_batch: int = UNLIMITED
    most_positions: int = UNLIMITED

    def admits(self, sizes: Sequence[int], aligned: bool) -> bool:
        return (
            (aligned or self.lanes == 1)
            and all(sizes[index] % self.lanes == 0 for index in self.whole_vectors)
            and sizes[0] <= self.most_batch
            and sizes[1] <= self.most_positions
        )


@dataclass(frozen=True)
class Program:
    source: str
    image: bytes
    """A cubin, or PTX with a final zero."""
    plans: tuple[Plan, ...]
    """The best first. The last admits every call."""

    def plan_for(self, sizes: Sequence[int], aligned: bool) -> Plan:
        return next(plan for plan in self.plans if plan.admits(sizes, aligned))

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
    for kind in (Count, Launch, Plan):
        if fields.keys() == kind.__dataclass_fields__.keys():
            return kind(**fields)
    return fields

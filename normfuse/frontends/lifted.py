"""What a frontend makes of one host node."""

from dataclasses import dataclass

from normfuse.passes import ops
from normfuse.passes.graph import Value


@dataclass(frozen=True)
class Lifted:
    """An op whose inputs or outputs are not simply the node's. Whatever input it leaves out is a constant."""

    op: ops.Op
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...] | None = None

"""Weights that several layers share: a fold into one of those layers gives it a copy."""

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.ir.shapes import elements
from normfuse.passes.notes import Note, Topic
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason

_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
_MOST_BYTES_ADDED = 1 << 20


def copy_notes(graph: Graph, old: Node, new: Node, *, may_copy: bool) -> list[Note]:
    """A note on the bytes added by copying the shared weight of `old`.

    Raises a `Veto` if a copy is not allowed, or if one for each reader would add too much.
    """
    if not isinstance(old.op, ops.Linear) or (weight := old.weight) is None or weight is new.weight:
        return []
    size, others = (elements(weight.shape) or 0) * _BYTES[str(weight.dtype)], 0
    source = weight if weight.is_constant else None
    while source is not None and source.origin is not None:
        if graph.sole_reader(source) is None:
            others += max(len(graph.readers(source)) - 1, 1)
        producer = graph.producer(source)
        source = producer.x if producer and isinstance(producer.op, ops.Transpose | ops.Reshape) else None
    if not others:
        return []
    # The limit counts all possible copies, not those made so far, so that a second run changes nothing.
    if not may_copy or (others > 1 and others * size > _MOST_BYTES_ADDED):
        detail = f"the weight of {old.name} is shared, and its copies would add {others * size:,} bytes"
        raise Veto(Reason.SHARED_WEIGHT, old, detail)
    return [Note(Topic.COPIED, old.name, size)]

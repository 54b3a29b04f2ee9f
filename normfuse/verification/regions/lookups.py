"""Embedding tables, of which any one input reads only a few rows."""

from dataclasses import replace

import numpy as np

from normfuse.verification.arrays import for_arithmetic, is_matrix
from normfuse.verification.regions.model import RegionModel
from normfuse.verification.running.operators import LOOKUPS


def at_differing_rows(first: RegionModel, second: RegionModel) -> tuple[RegionModel, RegionModel]:
    """Two lookups with the same indices, aimed at the rows in which their tables differ most."""
    if (ours := _lookup(first)) is None or (theirs := _lookup(second)) is None:
        return first, second
    (indices, table), (other_indices, other_table) = ours, theirs
    if table.shape != other_table.shape or not np.array_equal(indices, other_indices):
        return first, second
    with np.errstate(all="ignore"):
        gaps = np.abs(other_table - table).max(axis=1) / (np.abs(table).max(axis=1) + np.finfo("f").tiny)
    rows = np.resize(np.argsort(gaps)[::-1], indices.shape).astype(indices.dtype)
    first, second = (replace(side, fixed=dict.fromkeys(side.fixed, rows)) for side in (first, second))
    return first, second


def _lookup(side: RegionModel) -> tuple[np.ndarray, np.ndarray] | None:
    """The indices and the table, if nothing else goes into the side that would have to change with them."""
    flow = side.subgraph.flow
    readers = [step for step in side.subgraph.steps if not side.fixed.keys().isdisjoint(step.inputs)]
    if len(side.fixed) != 1 or len(readers) != 1 or readers[0].op not in LOOKUPS:
        return None
    ((name, indices),) = side.fixed.items()
    source = flow.producers.get(readers[0].inputs[0])
    if source is None or source.op != "constant":
        return None
    (stored,) = source.compute([], False)
    (found,) = readers[0].compute([stored, flow.from_array(name, indices)], False)
    table = flow.to_array(stored)
    reads_rows = is_matrix(table) and table.ndim == 2 and found.shape == (*indices.shape, table.shape[1])
    return (indices, for_arithmetic(table)) if reads_rows else None

"""Rescaling and conversion, in order. They run on what the other passes have written, as it was measured."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from normfuse.passes.committer import skips
from normfuse.passes.compiler import decomposed_norms
from normfuse.passes.convert import kept_wide
from normfuse.passes.ir.graph import Graph
from normfuse.passes.precision import findings
from normfuse.passes.precision.editing import Editor, edit
from normfuse.passes.precision.findings import RangeFindings
from normfuse.passes.precision.masks import makes_mask
from normfuse.passes.precision.operations import WIDE, Operation, Operations, WideReason
from normfuse.passes.precision.placing import Placement, place
from normfuse.passes.precision.ranges import TensorRange
from normfuse.passes.precision.regions import Regions
from normfuse.passes.precision.windows import Windows

RESCALE = "rescale"
"""Its name on a skip list."""
_OF_MASKS = (WideReason.PREPARATION, WideReason.BOUND)


def narrow(
    graph: Graph,
    stated: Iterable[Operation],
    editor: Editor,
    dtype: str,
    measured: Mapping[str, TensorRange] | None,
    skip: Collection[str] = (),
) -> RangeFindings:
    """Rescale for float16 by what was `measured`, if anything was, and convert to `dtype`.

    With float32 as `dtype` no type changes, and every operator is made fit for another tool's cast.
    """

    def is_skipped(name: str) -> bool:
        return any(skips(glob, name) for glob in skip)

    stated = [
        each.without_law() if is_skipped(RESCALE) or is_skipped(each.node.name) else each for each in stated
    ]
    operations = Operations(graph, stated)
    with np.errstate(all="ignore"):
        norms = {} if dtype == WIDE else decomposed_norms(graph)
        wide = _left_to_a_cast(operations) if dtype == WIDE else kept_wide(operations, norms)
        wide |= {each: WideReason.SKIPPED for each in operations.in_order if is_skipped(each.node.name)}
        placement, found, outputs = Placement(wide), RangeFindings(), {}
        if measured is not None:
            windows = Windows(operations, measured)
            regions = Regions(operations, windows, wide)
            placement = place(operations, windows, regions, wide)
            found = findings.of_ranges(operations, placement, windows, regions)
            outputs = _large_outputs(operations, windows) if dtype == WIDE else {}
        edit(editor, operations, placement, dtype)
    told = (each for each in (outputs | placement.wide).items() if dtype != WIDE or each[1] not in _OF_MASKS)
    return replace(found, wide=findings.wide_operators(told, norms), operators=len(operations.in_order))


def _large_outputs(operations: Operations, windows: Windows) -> dict[Operation, WideReason]:
    """A multiplication gives each its size back, and another tool must not cast that."""
    return {
        operation: WideReason.OUTPUT
        for operation in operations.in_order
        for value in operation.outputs
        if value in operations.graph.outputs and windows.of_output(value).high < 0
    }


def _left_to_a_cast(operations: Operations) -> dict[Operation, WideReason]:
    """Converters know masks. What a body holds is not measured."""
    masks = (each for each in operations.in_order if makes_mask(operations, each))
    bodies = (each for each in operations.in_order if each.obstacle is WideReason.BODY)
    return dict.fromkeys(masks, WideReason.PREPARATION) | dict.fromkeys(bodies, WideReason.BODY)

"""Rescaling and converting the graphs that were traced from a module."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from normfuse.frontends.job import Change, Narrow
from normfuse.frontends.torch import probing, scaling_edits
from normfuse.modules.traced import Rewriting


def narrow_graphs(calls: Sequence[Sequence[Rewriting]], changes: Sequence[Change], narrow: Narrow) -> None:
    """Each item of `calls` holds calls of one traced graph. The `changes` are those of the first of each."""
    pending, groups = iter(changes), list[list[fx.GraphModule]]()
    examples: dict[fx.GraphModule, list[Any]] = {}
    for first, *others in calls:
        first.read_every_weight()
        groups.append([next(pending).after for _ in first.flats])
        for index, (piece, flat) in enumerate(zip(first.traced.pieces, groups[-1], strict=True)):
            if not piece.under_autocast:  # There the types are autocast's to choose.
                examples[flat] = [each.inputs[index] for each in (first, *others)]
    is_made_up = not all(first.is_real for first, *_ in calls)
    with probing.neutral_modes():
        narrowed = scaling_edits.narrowed(examples, narrow, is_made_up=is_made_up)
    results = dict(zip(examples, narrowed, strict=True))
    for (first, *_), flats in zip(calls, groups, strict=True):
        first.start_from([results.get(flat, flat) for flat in flats])

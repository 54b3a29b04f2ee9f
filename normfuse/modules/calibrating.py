"""Collects the inputs on which a module's graphs are measured before they are rescaled or converted."""

from collections.abc import Iterator, Sequence

from normfuse.frontends.job import Calibration, Change
from normfuse.modules.traced import Rewriting


def calibrations(calls: Sequence[Sequence[Rewriting]], changes: Sequence[Change]) -> Iterator[Calibration]:
    """Yields a calibration for each piece of each traced graph, except pieces under autocast.

    Each item of `calls` holds the calls of one graph. `changes` are those of the first call of each.
    """
    pending = iter(changes)
    is_made_up = not all(first.is_real for first, *_ in calls)
    for first, *others in calls:
        first.start_conversion()
        for index, (piece, change) in enumerate(zip(first.traced.pieces, pending, strict=False)):
            if not piece.under_autocast:  # Under autocast, the dtypes are autocast's to choose.
                examples = [each.inputs[index] for each in (first, *others)]
                yield Calibration([first.label_of(index)], change.after, examples, is_made_up)

"""Symbolic shapes, and how a reshape maps their axes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Size:
    """A dynamic size: `factor` times a product of symbols. Different sizes may be equal at run time."""

    symbols: tuple[str, ...]
    factor: int = 1

    def __mul__(self, other: "Dim") -> "Dim":
        if isinstance(other, Size):
            return Size(tuple(sorted(self.symbols + other.symbols)), self.factor * other.factor)
        return Size(self.symbols, self.factor * other) if other else 0

    __rmul__ = __mul__

    def __str__(self) -> str:
        return "*".join((str(self.factor),) * (self.factor != 1) + self.symbols)


Dim = int | Size
Shape = tuple[Dim, ...]


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def divide(whole: Dim, part: Dim) -> Dim | None:
    """`whole / part`, or None unless the division is exact for every value of the symbols."""
    a, b = (dim if isinstance(dim, Size) else Size((), dim) for dim in (whole, part))
    if not b.factor or a.factor % b.factor or Counter(b.symbols) - Counter(a.symbols):
        return None
    symbols = tuple(sorted((Counter(a.symbols) - Counter(b.symbols)).elements()))
    return Size(symbols, a.factor // b.factor) if symbols else a.factor // b.factor


def static(dims: Iterable[Dim] | None) -> tuple[int, ...] | None:
    """The sizes as integers, or None unless all are static."""
    if dims is None:
        return None
    given = tuple(dims)
    known = tuple(dim for dim in given if isinstance(dim, int))
    return known if len(known) == len(given) else None


def elements(dims: Iterable[Dim] | None) -> int | None:
    sizes = static(dims)
    return None if sizes is None else math.prod(sizes)


def spans(sizes: Iterable[int]) -> tuple[range, ...]:
    """The index ranges of consecutive pieces of these sizes."""
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))


def align(shape: Shape, rank: int) -> Shape:
    """`shape` with leading ones added up to `rank`, as in broadcasting."""
    return (1,) * (rank - len(shape)) + shape


def broadcasts_to(shape: Shape | None, full: Shape) -> bool:
    """True if `shape` is certain to broadcast to `full` without enlarging it."""
    if shape is None or len(shape) > len(full):
        return False
    return all(dim in (1, size) for dim, size in zip(align(shape, len(full)), full, strict=True))


def may_equal(shape: Shape | None, full: Shape) -> bool:
    """True if two shapes differ only in the symbols of their dynamic sizes."""
    if shape is None or len(shape) != len(full):
        return False
    return all(
        a == b or not (isinstance(a, int) or isinstance(b, int)) for a, b in zip(shape, full, strict=True)
    )


def regroup(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that a reshape is certain to map onto each other, ignoring size 1."""
    left, right = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (old, new))
    a, b = [old[axis] for axis in left], [new[axis] for axis in right]
    runs, i0, j0 = [], 0, 0
    for i in range(1, len(a)):
        for j in range(j0 + 1, len(b)):
            if product(a[i0:i]) == product(b[j0:j]) or product(a[i:]) == product(b[j:]):
                runs.append((left[i0:i], right[j0:j]))
                i0, j0 = i, j
                break
    return [*runs, (left[i0:], right[j0:])]


def refine(a: Shape, b: Shape) -> Shape | None:
    """The coarsest shape that gives both `a` and `b` by merging neighbouring axes, or None."""
    left, right = ([dim for dim in reversed(shape) if dim != 1] for shape in (a, b))
    common = []
    while left and right:
        if (rest := divide(left[-1], right[-1])) is None:
            left, right = right, left
            if (rest := divide(left[-1], right[-1])) is None:
                return None
        common.append(right.pop())
        left[-1:] = [] if rest == 1 else [rest]
    return None if left or right else tuple(common)


def gather(sizes: Sequence[Dim], shape: Shape) -> list[range] | None:
    """For each axis of `shape`, the range of `sizes` that it merges. None if the sizes do not line up."""
    runs, start = [], 0
    for dim in shape:
        ends = (end for end in range(start, len(sizes) + 1) if product(sizes[start:end]) == dim)
        if (end := next(ends, None)) is None:
            return None
        runs.append(range(start, end))
        start = end
    return runs if start == len(sizes) else None

"""Variables, loops and vector helpers for writing CPU schedules inside an open `IRBuilder`.

An extent is a Python int where the spec fixes it, and then code that cannot run is not generated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.formula import Expr, lanes, splat, vector

UNROLL = 4
"""The number of vectors in one loop iteration.

They hide the latency of each other's dependent instructions.
"""


class Variable:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, value: Expr) -> None:
        self._cell = T.alloc_buffer((1,), str(value.ty.dtype))
        self.set(value)

    def get(self) -> Expr:
        return T.Bind(self._cell[0])

    def set(self, value: Expr) -> None:
        T.buffer_store(self._cell, value, [0])

    def add(self, value: Expr) -> None:
        self.set(self.get() + value)


class Array:
    """A flat buffer at `address`, or on the stack if there is no address."""

    def __init__(self, dtype: str, *, address: Expr = None, size: int = 1 << 60) -> None:
        self._dtype = dtype
        if address is None:
            self._buffer = T.alloc_buffer((size,), dtype)
        else:
            pointer = T.Bind(T.reinterpret(T.handle(dtype).ty, address))
            self._buffer = T.decl_buffer((T.int64(size),), dtype, data=pointer, align=1)

    def address_of(self, at: Expr) -> Expr:
        return T.reinterpret("int64", T.address_of(self._buffer[at]))

    def load(self, at: Expr, width: int = 1, mask: Expr = None) -> Expr:
        """Load `width` elements.

        Lanes that `mask` leaves out are not read, and their values are undefined.
        """
        if mask is None:
            return T.Bind(self._buffer[_indices(at, width)])
        return T.Bind(T.masked_load(vector(self._dtype, width), self._buffer, _indices(at, width), mask))

    def store(self, at: Expr, value: Expr, mask: Expr = None) -> None:
        if mask is None:
            T.buffer_store(self._buffer, value, [_indices(at, lanes(value))])
        else:
            T.evaluate(T.masked_store(self._buffer, value, _indices(at, lanes(value)), mask))

    def add(self, at: Expr, value: Expr) -> None:
        self.store(at, self.load(at, lanes(value)) + value)

    def prefetch(self, at: Expr) -> None:
        """Prefetch the cache line of an element. That is safe even outside the buffer."""
        read, keep, data = T.int32(0), T.int32(3), T.int32(1)
        T.evaluate(
            T.call_llvm_intrin("void", "llvm.prefetch", T.address_of(self._buffer[at]), read, keep, data)
        )


def _indices(at: Expr, width: int) -> Expr:
    return index(at) if width == 1 else T.ramp(index(at), T.int64(1), width)


def index(value: Expr) -> Expr:
    return T.int64(value) if isinstance(value, int) else value


def opaque(value: Expr) -> Expr:
    """Hides a value from TVM's analysis, which would spend seconds on bounds that LLVM finds anyway."""
    return Variable(value).get()


def quotient(a: Expr, b: Expr) -> Expr:
    """a // b, for operands that are not negative."""
    return a // b if isinstance(a, int) and isinstance(b, int) else opaque(T.truncdiv(index(a), index(b)))


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    whole = quotient(a, b)
    return whole, a - whole * b


def smaller(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else opaque(T.min(index(a), index(b)))


def larger(a: Expr, b: Expr) -> Expr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else opaque(T.max(index(a), index(b)))


def share(extent: Expr, part: Expr, parts: Expr, step: Expr) -> tuple[Expr, Expr]:
    """The start and stop of one of `parts` near-equal ranges, which start at multiples of `step`."""
    steps = quotient(extent, step)
    start, stop = (quotient(steps * i, parts) * step for i in (part, part + 1))
    return T.Bind(start), T.Bind(T.Select(part + 1 < parts, stop, index(extent)))


def zeros(width: int, dtype: str = "float32") -> Expr:
    return splat(T.cast(0, dtype), width)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def loop(start: Expr, stop: Expr, step: int = 1) -> Iterator[Expr]:
    with T.serial(T.int64(0), index(quotient(stop - start + (step - 1), step))) as i:
        yield opaque(i * step + start)


@contextmanager
def pieces(start: Expr, stop: Expr, length: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loop over a range cut at multiples of `length`.

    Yields each piece's index, and start and stop within it.
    """
    done = Variable(index(start))
    # The head, the whole pieces and the tail each take one turn, so LLVM hoists what depends on their length.
    with loop(0, 3):
        at = done.get()
        with when(at >= stop):
            T.evaluate(T.break_loop())
        first_number, first = divide(at, length)
        last = smaller(stop - first_number * length, length)
        count = opaque(T.Select(last - first < length, index(1), quotient(stop - at, length)))
        with loop(first_number, first_number + count) as number:
            yield number, first, last
        done.add(count * (last - first))


@dataclass(frozen=True)
class Span:
    """Consecutive elements that are handled as one vector."""

    at: Expr
    width: int
    mask: Expr = None
    """The active lanes, if this is a partial vector at the end of a range."""

    def moved(self, distance: Expr) -> "Span":
        return Span(self.at + distance, self.width, self.mask)

    def cleared(self, value: Expr) -> Expr:
        """`value` with zeros in the inactive lanes."""
        if self.mask is None:
            return value
        return T.Bind(T.Select(self.mask, value, splat(T.cast(0, value.ty.dtype.with_lanes(1)), self.width)))


def first_lanes(count: Expr, width: int) -> Expr:
    """A mask of the first `count` lanes.

    Never bind a mask to a name, because TVM's analysis fails on that.
    """
    return T.ramp(T.int32(0), T.int32(1), width) < splat(T.cast(index(count), "int32"), width)


def cover(start: Expr, stop: Expr, width: int, body: Callable[[Span], None], unroll: int = UNROLL) -> None:
    """Generate `body` over a range: for unrolled spans, then for single vectors, then for a masked tail."""
    extent, done = stop - start, 0
    for step in dict.fromkeys((unroll * width, width)):
        whole = quotient(extent, step) * step
        if isinstance(whole, int) and whole - done < UNROLL * width:
            for offset in range(done, whole, step):
                body(Span(start + offset, step))
        else:
            with loop(done, whole, step) as offset:
                body(Span(start + offset, step))
        done = whole
    if not (isinstance(extent, int) and extent == done):
        with when(index(done) < extent):
            body(Span(start + done, width, first_lanes(extent - done, width)))


def split(value: Expr, width: int) -> list[Expr]:
    if lanes(value) == width:
        return [value]
    value = opaque(value)
    return [T.Shuffle([value], list(range(first, first + width))) for first in range(0, lanes(value), width)]


def joined(values: Sequence[Expr]) -> Expr:
    return T.Shuffle(list(values), list(range(sum(map(lanes, values))))) if values[1:] else values[0]


def evens_and_odds(value: Expr) -> tuple[Expr, Expr]:
    value = opaque(value)
    evens, odds = (T.Bind(T.Shuffle([value], list(range(first, lanes(value), 2)))) for first in (0, 1))
    return evens, odds


def neighbour_sums(value: Expr, count: int) -> Expr:
    """Reduce a vector to `count` lanes by summing equal runs of lanes, each in the same order."""
    while lanes(value) > count:
        value = T.Bind(tree_sum(evens_and_odds(value)))
    return value


def any_lane(mask: Expr) -> Expr:
    return mask if lanes(mask) == 1 else T.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", mask)


def tree_sum(values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return tree_sum(values[:half]) + tree_sum(values[half:]) if half else values[0]


def transposed(rows: Sequence[Expr]) -> Sequence[Expr]:
    """Transpose a square of vectors. Interleaving its halves log2(n) times moves each lane to its place."""
    count, half = len(rows), len(rows) // 2
    zips = [[first + i // 2 + i % 2 * count for i in range(count)] for first in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [T.Bind(T.Shuffle([rows[i], rows[i + half]], order)) for i in range(half) for order in zips]
    return rows

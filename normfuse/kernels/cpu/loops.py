"""Variables, loops and vector helpers for writing CPU schedules inside an open `IRBuilder`.

An extent is a Python int where the spec fixes it, and then code that cannot run is not generated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.formula import Expr, lanes, splat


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
    """Elements at an address, or on the stack."""

    def __init__(self, dtype: str, *, address: Expr = None, size: int = 1 << 60) -> None:
        if address is None:
            self._buffer = T.alloc_buffer((size,), dtype)
        else:
            pointer = T.Bind(T.reinterpret(T.handle(dtype).ty, address))
            self._buffer = T.decl_buffer((T.int64(size),), dtype, data=pointer, align=1)

    @property
    def address(self) -> Expr:
        return T.reinterpret("int64", T.address_of(self._buffer[0]))

    def load(self, at: Expr, width: int = 1) -> Expr:
        return T.Bind(self._buffer[_span(at, width)])

    def store(self, at: Expr, value: Expr) -> None:
        T.buffer_store(self._buffer, value, [_span(at, lanes(value))])

    def add(self, at: Expr, value: Expr) -> None:
        self.store(at, self.load(at, lanes(value)) + value)

    def prefetch(self, at: Expr) -> None:
        """Harmless at any address."""
        read, keep, data = T.int32(0), T.int32(3), T.int32(1)
        T.evaluate(
            T.call_llvm_intrin("void", "llvm.prefetch", T.address_of(self._buffer[at]), read, keep, data)
        )


def _span(at: Expr, width: int) -> Expr:
    return index(at) if width == 1 else T.ramp(index(at), T.int64(1), width)


def index(value: Expr) -> Expr:
    return T.int64(value) if isinstance(value, int) else value


def _opaque(value: Expr) -> Expr:
    """Hides an index from TVM's analysis, which would spend seconds on bounds that LLVM finds anyway."""
    return Variable(value).get()


def quotient(a: Expr, b: Expr) -> Expr:
    """a // b, for operands that are not negative."""
    return a // b if isinstance(a, int) and isinstance(b, int) else _opaque(T.truncdiv(index(a), index(b)))


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    whole = quotient(a, b)
    return whole, a - whole * b


def smaller(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _opaque(T.min(index(a), index(b)))


def zeros(width: int, dtype: str = "float32") -> Expr:
    return splat(T.cast(0, dtype), width)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def loop(start: Expr, stop: Expr, step: int = 1) -> Iterator[Expr]:
    with T.serial(T.int64(0), index(quotient(stop - start + (step - 1), step))) as i:
        yield _opaque(i * step + start)


@contextmanager
def sweep(start: Expr, stop: Expr, width: int) -> Iterator[Expr]:
    """Vectors that cover a range. The last steps back to end at `stop`, and may repeat elements."""
    extent = stop - start
    exact = width == 1 or (isinstance(extent, int) and extent % width == 0)
    with loop(start, stop, width) as at:
        yield at if exact else smaller(at, stop - width)


def with_width(extent: Expr, widest: int, body: Callable[[int], None]) -> None:
    """Generate `body` for a vector width that `extent` can fill."""
    if isinstance(extent, int):
        body(min(widest, 1 << extent.bit_length() - 1))
        return
    with T.If(extent >= widest):
        with T.Then():
            body(widest)
        with T.Else():
            body(1)


def last_lanes(count: Expr, width: int) -> Expr:
    lane = T.ramp(T.int32(0), T.int32(1), width)
    return lane >= splat(T.cast(width - count, "int32"), width)


def tree_sum(values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return tree_sum(values[:half]) + tree_sum(values[half:]) if half else values[0]


def transposed(rows: Sequence[Expr]) -> Sequence[Expr]:
    """The columns of a square of vectors: zipping its halves log2(n) times moves each lane to its place."""
    count, half = len(rows), len(rows) // 2
    zips = [[first + i // 2 + i % 2 * count for i in range(count)] for first in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [T.Bind(T.Shuffle([rows[i], rows[i + half]], order)) for i in range(half) for order in zips]
    return rows


def lane_sum(value: Expr) -> Expr:
    value = T.Bind(value)
    while half := lanes(value) // 2:
        low, high = (T.Shuffle([value], list(range(first, first + half))) for first in (0, half))
        value = T.Bind(low + high)
    return value

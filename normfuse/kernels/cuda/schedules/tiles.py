"""The vectors that a thread has in flight: how it loads, sums, holds and writes them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tvm.script.ir_builder import tirx as T

from normfuse.formats.variant import DTYPES, Variant
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Normalizers, Place, Words, is_uniform, when
from normfuse.kernels.cuda.schedules.statistics import Accumulator
from normfuse.kernels.cuda.schedules.tilings import Placer, Tiling
from normfuse.kernels.formula import Expr
from normfuse.passes import expression
from normfuse.passes.spec import KernelSpec, stem

_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}
_SIGNS = 0x80008000
_MOST_PREDICATED = 4
"""The most slots that load under predicates.

More use nested branches, or the assembler would delay the loads that it has no predicate register for.
"""


def is_rounded(variant: Variant) -> bool:
    """Whether the values that the norm reads have the dtype of `x`, so that storing them loses nothing."""
    spec = variant.spec
    is_unrounded = spec.float32_sum and spec.before != "x" and spec.dtype != "float32"
    return variant.dtype_of("x") == spec.dtype and not is_unrounded


def after_operands(spec: KernelSpec) -> list[str]:
    """The operands that are read once the statistics are known."""
    read = expression.operands(*map(expression.parse, spec.after))
    return [name for name in spec.operands if name in read or name in ("weight", "bias")]


def streamed(variant: Variant, tiling: Tiling, names: Sequence[str]) -> list[str]:
    """The operands among `names` that a thread loads ahead into registers, anew for each item."""
    if not tiling.keeps_channels:
        return list(names)
    # A `shift` before the norm is usually the same at all positions, so it comes from the L1 cache.
    cached = [name for name in variant.spec.before_operands if stem(name) == "shift"]
    return [name for name in names if name not in (*variant.spec.parameters, *cached)]


def registers(variant: Variant, tiling: Tiling, names: Sequence[str]) -> int:
    """The number of registers that one item takes for the streamed operands among `names`."""
    return sum(
        1 if is_uniform(variant, name) else max(1, tiling.lanes * DTYPES[variant.dtype_of(name)] // 4)
        for name in streamed(variant, tiling, names)
    )


class Column:
    """The items of a run that one thread handles, `step` apart and up to `end`."""

    def __init__(self, k: KernelBody, tiling: Tiling, placer: Placer, step: Expr, end: Expr) -> None:
        self.k, self.tiling, self.placer, self.step, self.end = k, tiling, placer, step, end
        self._top = placer(T.int32(0))
        if tiling.keeps_channels:
            self._top = replace(
                self._top, fetched={name: k.words(name, self._top) for name in k.spec.parameters}
            )

    def tile(self, first: Expr, slots: int) -> list["Slot"]:
        items = [T.Bind(first + slot * self.step) for slot in range(slots)]
        return [
            Slot(self.k, replace(self.placer(i), fetched=self._top.fetched), T.Bind(i < self.end))
            for i in items
        ]

    def fetch(self, tile: Sequence["Slot"], names: Sequence[str]) -> None:
        """Start all the loads before any is used, so that they wait for memory together."""
        k = self.k
        names = [
            name for name in streamed(k.variant, self.tiling, names) if name not in tile[0].place.fetched
        ]
        fetched = [
            {name: _variables(k.tensors[name].registers, k.tensors[name].word_type) for name in names}
            for _ in tile
        ]
        with ExitStack() as branches:
            for slot, variables in zip(tile, fetched, strict=True):
                branches.enter_context(when(slot.valid))
                for name in names:
                    _assign(variables[name], k.words(name, slot.place))
                slot.place = replace(slot.place, fetched={**slot.place.fetched, **variables})
                if len(tile) <= _MOST_PREDICATED:
                    branches.close()

    def hold_parameters(self, names: Sequence[str]) -> None:
        self.k.hold_parameters(self._top, [name for name in names if name in self._top.fetched])

    def folded(self, normalizers: Normalizers) -> Normalizers:
        """Load the parameters for the output pass, and fold them in if the thread keeps its channels."""
        self.hold_parameters(after_operands(self.k.spec))
        return self.k.folded(self._top, normalizers) if self.tiling.keeps_channels else normalizers


class Slot:
    """One vector of a thread's tile. Past the end of the run it is not `valid`, and must not be used."""

    def __init__(self, k: KernelBody, place: Place, valid: Expr) -> None:
        self.k, self.place, self.valid = k, place, valid

    def read(self) -> list[Expr]:
        """Compute `before`, the norm's input, as float32 values."""
        return (
            self.k.tensors["x"].unpack(self.read_words()) if self._is_packed_sum else self.k.read(self.place)
        )

    def read_words(self) -> Words:
        """Compute `before`, the norm's input, as packed words in the dtype of `x`."""
        k = self.k
        if k.spec.before == "x":
            return k.words("x", self.place)
        if not self._is_packed_sum:
            return k.tensors["x"].pack(k.read(self.place))
        operands = {name: self._pairs(name) for name in k.spec.before_operands}
        functions = _packed_functions(k.spec.dtype)
        return [
            expression.evaluate(
                (k.spec.before,), dict(zip(operands, pair, strict=True)).__getitem__, functions, T.Bind
            )[0]
            for pair in zip(*operands.values(), strict=True)
        ]

    def keep(self, totals: Sequence[Accumulator], *, is_first: bool) -> Callable[[], Sequence[Expr]]:
        """Add the norm's input to `totals`, and keep it in the fewest registers that hold it exactly.

        Returns a function that reads it back.
        """
        x, packs = self.k.tensors["x"], is_rounded(self.k.variant)
        kept = _variables(x.registers, x.word_type) if packs else _variables(self.k.lanes, "float32")

        def values() -> Sequence[Expr]:
            return x.unpack(kept) if packs else kept

        with when(self.valid):
            _assign(kept, self.read_words() if packs else self.read())
            add_pieces(totals, values(), is_first=is_first)
        return values

    def write(self, values: Sequence[Expr], normalizers: Normalizers, skip: str = "") -> None:
        self.k.write(self.place, list(map(T.Bind, values)), self.k.folded(self.place, normalizers), skip)

    @property
    def _is_packed_sum(self) -> bool:
        """Whether `before` is arithmetic that the GPU can do on two 16-bit values at once."""
        variant, spec = self.k.variant, self.k.spec
        if spec.dtype == "float32" or self.k.lanes == 1 or not is_rounded(variant):
            return False
        same_types = all(variant.dtype_of(name) == spec.dtype for name in spec.before_operands)
        return same_types and _is_arithmetic(expression.parse(spec.before))

    def _pairs(self, name: str) -> Words:
        words = self.k.words(name, self.place)
        if not is_uniform(self.k.variant, name):
            return words
        return [T.Bind(T.cast(words[0], "uint32") * T.uint32(0x10001))] * (self.k.lanes // 2)


def add_pieces(totals: Sequence[Accumulator], values: Sequence[Expr], *, is_first: bool) -> None:
    values, size = list(map(T.Bind, values)), len(values) // len(totals)
    for piece, total in enumerate(totals):
        total.add(values[piece * size : (piece + 1) * size], moves_pivot=is_first)


def _is_arithmetic(part: expression.Expression) -> bool:
    if isinstance(part, expression.Application):
        return part.function in ("add", "sub", "mul") and all(map(_is_arithmetic, part.arguments))
    return isinstance(part, str)


def _packed_functions(dtype: str) -> dict[str, Callable[..., Expr]]:
    """Add, subtract and multiply on packed 16-bit pairs, with the same bits as rounded float32 arithmetic."""

    def fma(a: Expr, b: Expr, c: Expr) -> Expr:
        return T.call_pure_extern("uint32", f"fma_{dtype}x2", a, b, c)

    return {
        "add": lambda a, b: fma(a, T.uint32(_ONES[dtype]), b),
        "sub": lambda a, b: fma(b, T.uint32(_ONES[dtype] | _SIGNS), a),
        "mul": lambda a, b: fma(a, b, T.uint32(_SIGNS)),  # Adding -0 keeps the sign of a zero.
    }


def _variables(count: int, dtype: str) -> list[Expr]:
    buffer = T.alloc_buffer((count,), dtype, scope="local")
    return [buffer[i] for i in range(count)]


def _assign(variables: Sequence[Expr], values: Sequence[Expr]) -> None:
    for variable, value in zip(variables, values, strict=True):
        T.buffer_store(variable.source, value, list(variable.indices))

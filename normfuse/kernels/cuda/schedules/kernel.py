"""What all schedules share: a kernel's signature, its vector loads and stores, and its launch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import VECTOR_BYTES, WARP, Extent, Launch, LaunchPlan
from normfuse.formats.variant import DTYPES, Variant
from normfuse.kernels.cuda.candidates import schedule_of
from normfuse.kernels.formula import Arithmetic, Expr, Operands, vector
from normfuse.passes.spec import NEXT

Words = Sequence[Expr]
"""A vector as it is stored: float32 values, packed pairs of 16-bit values, or a single 16-bit value."""

TARGET = tvm.target.Target(
    {"kind": "cuda", "arch": "sm_80"}
)  # The source does not depend on the architecture.
_KERNEL_ATTRIBUTES = {
    "target": TARGET,
    "calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH,
    "tirx.noalias": True,
}


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`divmod` for non-negative operands, without the sign corrections that TVM's own makes."""
    quotient = T.Bind(T.truncdiv(a, b))
    return quotient, T.Bind(a - quotient * b)


def as_int64(index: Expr) -> Expr:
    return T.cast(index, "int64")


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def intrinsic(name: str, dtype: str = "int32") -> Expr:
    """The value of a function in intrinsics.h that takes no arguments."""
    return T.Bind(T.call_pure_extern(dtype, name))


def _pack(dtype: str, low: Expr, high: Expr) -> Expr:
    return T.call_pure_extern("uint32", f"pack_{dtype}", low, high)


class GpuFormula(Arithmetic):
    VARIABLES = "local"

    def upcast(self, stored: Expr, dtype: str) -> Expr:
        return stored if dtype == "float32" else T.call_pure_extern("float32", f"unpack_{dtype}", stored)

    def downcast(self, value: Expr) -> Expr:
        return value if self.spec.dtype == "float32" else _pack(self.spec.dtype, value, T.float32(0))

    def exp2(self, x: Expr) -> Expr:
        return T.call_pure_extern("float32", "fast_exp2", x)

    def quotient(self, a: Expr, b: Expr) -> Expr:
        return a * T.call_pure_extern("float32", "fast_reciprocal", b)


@dataclass(frozen=True)
class Place:
    """A vector's position in the variant's (batch, lines, length). `index` and `offset` count vectors."""

    batch: Expr
    line: Expr
    index: Expr
    offset: Expr
    """The distance from the start of a dense tensor."""
    fetched: Mapping[str, "Words"] = field(default_factory=dict)
    """The operands that have already been loaded at this place, by name."""


@dataclass(frozen=True)
class Normalizer:
    """Computes (value - mean) * factor.

    The mean is `high + low`, because one float32 would lose the data's last bits under a large mean.
    """

    high: Expr
    low: Expr
    factor: Expr

    def __call__(self, value: Expr) -> Expr:
        return (value - self.high - self.low) * self.factor


@dataclass(frozen=True)
class FoldedNormalizer:
    """A normalizer with a channel's weight and bias multiplied in, which halves the work on each element."""

    high: Expr
    scale: Expr
    shift: Expr

    def __call__(self, value: Expr) -> Expr:
        return (value - self.high) * self.scale + self.shift


Normalizers = Sequence[Normalizer | FoldedNormalizer]
"""One normalizer for each equal share of a vector's lanes. An affine kernel has none."""


class Tensor:
    """A pointer argument, read and written `lanes` elements at a time, as float32."""

    def __init__(self, name: str, dtype: str, lanes: int, formula: GpuFormula) -> None:
        self.dtype, self.formula = dtype, formula
        size = lanes * DTYPES[dtype]
        # Float32 parameters of 16-bit data take two accesses.
        self.accesses = max(1, size // VECTOR_BYTES)
        self.words = size // self.accesses // 4
        self.word_type = "float32" if dtype == "float32" else "uint32" if self.words else "uint16"
        self.registers = self.accesses * max(1, self.words)
        self._storage = vector(self.word_type, max(1, self.words))
        self._pointer = T.arg(name, T.handle(self._storage, "global"))

    def declare(self) -> None:
        """Declare the buffer.

        This is a separate step because TVM wants all arguments before any statement.
        """
        self.buffer = T.decl_buffer((T.int64(2**62),), self._storage, data=self._pointer)

    def load(self, offset: Expr) -> list[Expr]:
        return self.unpack(self.load_words(offset))

    def store(self, offset: Expr, values: Sequence[Expr]) -> None:
        T.buffer_store(self.buffer, join(self.pack(values)), [offset])

    def load_words(self, offset: Expr) -> Words:
        loaded = [T.Bind(self.buffer[offset * self.accesses + i]) for i in range(self.accesses)]
        return [word for value in loaded for word in split(value, self.words)]

    def unpack(self, words: Words) -> list[Expr]:
        if self.dtype != "float32" and self.words:
            words = [half for word in words for half in (word, word >> 16)]
        return [self.formula.upcast(word, self.dtype) for word in words]

    def pack(self, values: Sequence[Expr]) -> Words:
        if not self.words:
            return [T.cast(_pack(self.dtype, values[0], T.float32(0)), "uint16")]
        if self.dtype == "float32":
            return values
        return [_pack(self.dtype, *pair) for pair in zip(values[::2], values[1::2], strict=True)]


def split(value: Expr, lanes: int) -> list[Expr]:
    return [T.Shuffle([value], [lane]) for lane in range(lanes)] if lanes > 1 else [value]


def join(values: Sequence[Expr]) -> Expr:
    return T.Shuffle(list(values), list(range(len(values)))) if len(values) > 1 else values[0]


class KernelBody:
    """Builds the body of one kernel. A list of values holds one expression for each lane."""

    block: Expr
    thread: Expr

    def __init__(self, variant: Variant, lanes: int) -> None:
        self.variant, self.spec, self.lanes = variant, variant.spec, lanes
        self.formula = GpuFormula(self.spec)
        self.tensors = {
            name: Tensor(
                name, variant.dtype_of(name), 1 if is_uniform(variant, name) else lanes, self.formula
            )
            for name in variant.pointers
        }
        self.scratch = Tensor("scratch", "float32", 4, self.formula)
        self._sizes = {name: T.arg(name, T.int64()) for name in variant.sizes}
        self.batch, self.positions = self._sizes["batch"], self._sizes["positions"]
        self._held: dict[str, list[Expr]] = {}
        for tensor in (*self.tensors.values(), self.scratch):
            tensor.declare()

    def in_vectors(self, elements: Expr) -> Expr:
        return elements >> (self.lanes.bit_length() - 1)

    def hold_parameters(self, place: Place, names: Sequence[str]) -> None:
        """Load and convert these operands once, for a thread that stays on the channels of `place`."""
        self._held |= {name: self._load(name, place) for name in names}

    def following(self) -> "KernelBody":
        """A view of this body for the spec's second norm, `spec.then`, whose `x` is this body's `y`."""
        then, body = self.spec.then, copy(self)
        assert then is not None
        body.spec, body.formula = then, GpuFormula(then)
        body.tensors = {"x": self.tensors["y"], **_after_next(self.tensors)}
        body._sizes = _after_next(self._sizes)
        return body

    def read(self, place: Place) -> list[Expr]:
        """Compute `before`, the norm's input, at `place`."""
        return [self.formula.before(operand) for operand in self._operands(place)]

    def write(self, place: Place, values: Sequence[Expr], normalizers: Normalizers, skip: str = "") -> None:
        """Normalize `values`, apply the `after` expressions, and store each output except `skip`."""
        outputs = zip(self.spec.own_outputs, self.outputs(place, values, normalizers), strict=True)
        first, *others = outputs
        for name, output in (*others, first):
            if name != skip:
                self.tensors[name].store(place.offset, output)

    def folded(self, place: Place, normalizers: Normalizers) -> Normalizers:
        """Fold the weight and bias at `place` into one normalizer per lane, if many elements share them."""
        if self.spec.kind != "group" or self.spec.rounds_before_weight:
            return normalizers
        folded = []
        for lane, operand in enumerate(self._operands(place)):
            each = normalizers[lane * len(normalizers) // self.lanes]
            if isinstance(each, Normalizer):
                scale = T.Bind(each.factor * operand("weight") if self.spec.weight else each.factor)
                bias = operand("bias") if self.spec.bias else T.float32(0)
                each = FoldedNormalizer(each.high, scale, T.Bind(bias - each.low * scale))
            folded.append(each)
        return folded

    def outputs(self, place: Place, values: Sequence[Expr], normalizers: Normalizers) -> list[Sequence[Expr]]:
        def norms(values: Sequence[Expr], operands: list[Operands]) -> list[Expr]:
            if normalizers:
                values = [normalizers[i * len(normalizers) // self.lanes](v) for i, v in enumerate(values)]
            if normalizers and isinstance(normalizers[0], FoldedNormalizer):
                return list(map(self.formula.opaque, values))
            return list(map(self.formula.affine, values, operands))

        operands = self._operands(place)
        own, swapped = norms(values, operands), [None] * self.lanes
        if self.spec.exchange == "swapped_pairs" and self.lanes > 1:
            swapped = [own[lane ^ 1] for lane in range(self.lanes)]
        elif self.spec.exchange:
            half = self.spec.channels // 2 // self.lanes
            is_first = place.index < half if self.spec.swaps else (place.index & 1) < 1
            distance = half if self.spec.swaps else 1
            step = T.Bind(T.Select(is_first, T.int64(distance), T.int64(-distance)))
            opposite = replace(place, index=place.index + step, offset=place.offset + step)
            swapped = norms(self.read(opposite), self._operands(opposite))
        return list(zip(*map(self.formula.after, own, values, operands, swapped), strict=True))

    def words(self, name: str, place: Place) -> Words:
        return place.fetched.get(name) or self.tensors[name].load_words(self._offset(name, place))

    def _operands(self, place: Place) -> list[Operands]:
        loaded = dict(self._held)

        def operand(name: str, lane: int) -> Expr:
            if name not in loaded:
                loaded[name] = self._load(name, place)
            return loaded[name][lane]

        return [partial(operand, lane=lane) for lane in range(self.lanes)]

    def _load(self, name: str, place: Place) -> list[Expr]:
        values = self.tensors[name].unpack(self.words(name, place))
        return values * (self.lanes // len(values))

    def _offset(self, name: str, place: Place) -> Expr:
        uniform = is_uniform(self.variant, name)
        if name in self.spec.parameters:
            return place.line if uniform else place.index
        if name not in self.spec.tensors:
            return place.offset
        indices = {"batch": place.batch, "line": place.line}
        if name in self.spec.tables:
            indices["outer"], indices["batch"] = divide(place.batch, self._sizes["inner_batch"])
        offset = 0 if uniform else place.index
        for axis, index in indices.items():
            stride = self._sizes[f"{name}_{axis}_stride"]
            offset += index * (stride if uniform else self.in_vectors(stride))
        return offset


def is_uniform(variant: Variant, name: str) -> bool:
    """Whether all lanes of a vector share one element of this operand."""
    return name in variant.uniform or (name in variant.spec.parameters and variant.layout == "first")


def _after_next(named: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(NEXT): item for name, item in named.items() if name.startswith(NEXT)}


class Module:
    """The kernels of one variant."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.schedule = variant, schedule_of(variant.spec)
        self.functions: dict[str, tvm.tirx.PrimFunc] = {}

    def launch(self, body: Callable[[KernelBody], None], lanes: int, blocks: Extent, threads: int) -> Launch:
        """Add a kernel whose blocks have at most `threads` threads, and return its launch."""
        name = f"{body.__name__}_x{lanes}_{len(self.functions)}"
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_attr({"global_symbol": name, **_KERNEL_ATTRIBUTES})
            kernel = KernelBody(self.variant, lanes)
            with (
                T.launch_thread("blockIdx.x", 2**31 - 1) as block,
                T.launch_thread("threadIdx.x", threads) as thread,
            ):
                kernel.block, kernel.thread = as_int64(block), thread
                body(kernel)
        self.functions[name] = builder.get()
        return Launch(name, blocks, threads // WARP, Extent(threads // WARP))

    def plan(self, lanes: int, *launches: Launch, **terms: Any) -> LaunchPlan:
        variant = self.variant
        steps = [
            f"{name}_{axis}_stride"
            for name in variant.spec.tensors
            if name not in variant.uniform
            for axis in ("batch", "line", *["outer"] * (name in variant.spec.tables))
        ]
        if variant.layout == "first":
            steps.append("positions")
        return LaunchPlan(
            launches, lanes=lanes, whole_vectors=tuple(map(variant.sizes.index, steps)), **terms
        )

"""A kernel's view of its arguments, and the elementwise work along one line of its block."""

from collections.abc import Callable, Iterable
from copy import copy

from tvm.script.ir_builder import tirx as T

from normfuse.formats.variant import DTYPES, Variant, dtype_of
from normfuse.kernels.cpu import call_fields, is_costly
from normfuse.kernels.cpu.instructions import arithmetic_for
from normfuse.kernels.cpu.loops import Array, Span, cover, divide, index, opaque
from normfuse.kernels.cpu.processor import GENERIC, Processor
from normfuse.kernels.cpu.streaming import store_or_stream
from normfuse.kernels.formula import Expr, splat
from normfuse.passes.spec import NEXT

Norm = Callable[[Expr, Span], Expr]
"""A callback that computes `norm` from `before`, for one span of a line."""

_CACHE_LINE = 64


class Call:
    def __init__(self, variant: Variant, processor: Processor, table: Expr) -> None:
        self.variant, self.spec, self.processor = variant, variant.spec, processor
        self.width, self.formula = processor.lanes, arithmetic_for(variant.spec, processor)
        entries = Array("int64", address=table)
        self.fields = {name: entries.load(i) for i, name in enumerate(call_fields(variant))}
        self.batch, self.positions, self.stage = (self.fields[n] for n in ("batch", "positions", "stage"))
        self.dtypes = {name: dtype_of(self.spec, name) for name in variant.pointers}
        self.tensors = {
            name: Array(self.formula.storage(dtype), address=self.fields[name])
            for name, dtype in self.dtypes.items()
        }
        axes: tuple[Expr, Expr] = (self.positions, self.spec.channels)
        self.lines, self.length = axes if variant.layout == "last" else axes[::-1]
        self.uniform = {*variant.uniform, *(self.spec.parameters if variant.layout == "first" else ())}
        reads_y = self.keeps_before or self.spec.then or self.spec.pads
        can_stream = processor != GENERIC and not reads_y
        self.streams = self.fields["streams"] > 0 if can_stream else None
        """The run-time flag that asks for non-temporal stores. None if this kernel never uses them."""

    def then(self) -> "Call":
        """A view of this call for the spec's second norm, `spec.then`, whose `x` is this call's `y`."""

        def renamed(names: Iterable[str]) -> dict[str, str]:
            return {name.removeprefix(NEXT): name for name in names if name.startswith(NEXT)} | {"x": "y"}

        assert self.spec.then
        call = copy(self)
        call.spec, call.formula = self.spec.then, arithmetic_for(self.spec.then, self.processor)
        call.fields = {new: self.fields[old] for new, old in renamed(self.fields).items()}
        call.dtypes = {new: self.dtypes[old] for new, old in renamed(self.dtypes).items()}
        call.tensors = {new: self.tensors[old] for new, old in renamed(self.tensors).items()}
        call.uniform = {name for name in call.tensors if NEXT + name in self.uniform}
        return call

    @property
    def is_costly(self) -> bool:
        return is_costly(self.spec.before, *self.spec.after)

    @property
    def keeps_before(self) -> bool:
        """True if `before` is stored in `y` while its statistics are taken.

        A cheap one is recomputed instead.
        """
        spec = self.spec
        fits = not (spec.pads or self.variant.transposes or (spec.float32_sum and spec.dtype != "float32"))
        return fits and spec.kind != "affine" and is_costly(spec.before)

    def upcast_parameters(self) -> None:
        """Convert the parameters to float32 once, on the stack, instead of again in every line."""
        for name in self.spec.own_operands:
            if name in self.spec.parameters and self.dtypes[name] != "float32":
                self.tensors[name], self.dtypes[name] = self._upcast(name), "float32"

    def _upcast(self, name: str) -> Array:
        wide = Array("float32", size=self.spec.channels + self.width)
        cover(0, self.spec.channels, self.width, lambda span: wide.store(span.at, self.load(name, span)), 1)
        return wide

    def load(self, name: str, span: Span) -> Expr:
        return T.Bind(
            self.formula.upcast(self.tensors[name].load(span.at, span.width, span.mask), self.dtypes[name])
        )


class Line:
    def __init__(self, call: Call, sample: Expr, number: Expr) -> None:
        self.call, self.sample, self.number = call, sample, number
        names = (*call.spec.own_operands, *call.spec.own_outputs)
        self.starts = {name: T.Bind(self._start(name)) for name in names}
        # Uniform operands are loaded once here, because LLVM cannot prove that the outputs do not alias them.
        self._uniform = {n: call.load(n, Span(self.starts[n], 1)) for n in names if n in call.uniform}

    def operand(self, name: str, span: Span) -> Expr:
        if name in self._uniform:
            return splat(self._uniform[name], span.width)
        return self.call.load(name, span.moved(self.starts[name]))

    def measured(self, span: Span) -> Expr:
        """Compute `before` for the statistics pass, and store it in `y` if the call keeps it."""
        value = self._before(span)
        if self.call.keeps_before:
            self._store("y", span, value)
        return value

    def before(self, span: Span) -> Expr:
        """The norm's input for the output pass, loaded from `y` if the call kept it and else recomputed."""
        return self.operand("y", span) if self.call.keeps_before else self._before(span)

    def affine(self, normalized: Expr, span: Span) -> Expr:
        return self.call.formula.affine(normalized, lambda name: self.operand(name, span))

    def outputs(self, span: Span, **results: Expr) -> list[Expr]:
        return self.call.formula.after(operand=lambda name: self.operand(name, span), **results)

    def store_outputs(self, span: Span, **results: Expr) -> None:
        for name, value in zip(self.call.spec.own_outputs, self.outputs(span, **results), strict=True):
            self._store(name, span, value)

    def write(self, span: Span, norm: Norm) -> None:
        before = self.before(span)
        value, swapped = norm(before, span), None
        if self.call.spec.exchange:  # Spans start at even channels, so each holds whole pairs.
            swapped = T.Shuffle([value := opaque(value)], [lane ^ 1 for lane in range(span.width)])
        self.store_outputs(span, before=before, norm=value, swapped=swapped)

    def write_halves(self, span: Span, norm: Norm) -> None:
        """Write a span in a row's first half and its twin in the second, for a spec that swaps halves."""
        halves = (span, span.moved(self.call.spec.channels // 2))
        befores = [self.before(half) for half in halves]
        norms = list(map(norm, befores, halves))
        for half, before, own, other in zip(halves, befores, norms, norms[::-1], strict=True):
            self.store_outputs(half, before=before, norm=own, swapped=other)

    def prefetch(self, span: Span) -> None:
        """Prefetch the operands of `before`.

        Only unrolled spans do so, and they cover nearly all of a line.
        """
        call = self.call
        for name in call.spec.before_operands:
            if name not in (*call.uniform, *call.spec.parameters) and span.width > call.width:
                for offset in range(0, span.width, _CACHE_LINE // DTYPES[call.dtypes[name]]):
                    call.tensors[name].prefetch(self.starts[name] + span.at + offset)

    def _before(self, span: Span) -> Expr:
        return T.Bind(self.call.formula.before(lambda name: self.operand(name, span)))

    def _store(self, name: str, span: Span, value: Expr) -> None:
        call, at = self.call, self.starts[name] + span.at
        if call.streams is not None and span.width > call.width:
            store_or_stream(
                call.tensors[name], at, call.formula.downcast(value), call.processor, call.streams
            )
        else:
            call.tensors[name].store(at, call.formula.downcast(value), span.mask)

    def _start(self, name: str) -> Expr:
        call = self.call
        if name in call.spec.tensors:
            batch_stride, line_stride = (call.fields[f"{name}_{axis}_stride"] for axis in ("batch", "line"))
            if name in call.spec.tables:
                outer, inner = divide(self.sample, call.fields["inner_batch"])
                start = outer * call.fields[f"{name}_outer_stride"] + inner * batch_stride
                return start + self.number * line_stride
            return self.sample * batch_stride + self.number * line_stride
        if name in call.spec.parameters:
            return index(self.number if call.variant.layout == "first" else 0)
        return (self.sample * call.lines + self.number) * call.length

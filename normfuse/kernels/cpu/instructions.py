"""Overrides of a kernel's arithmetic for x86-64 levels that have better instructions, or lack some."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.loops import evens_and_odds, joined, opaque, split
from normfuse.kernels.cpu.processor import AVX512, SSE2, Processor
from normfuse.kernels.formula import (
    EXP2,
    ROUNDER,
    Arithmetic,
    Expr,
    bits_as,
    cast,
    constant,
    lanes,
    polynomial,
    splat,
)
from normfuse.passes.spec import KernelSpec

_TAIL_STEP, _TAIL_DEGREE = 0.39, 5
"""The interval width and polynomial degree that keep the normal distribution's tail within 1e-8."""


def arithmetic_for(spec: KernelSpec, processor: Processor) -> Arithmetic:
    return {AVX512.name: Avx512, SSE2.name: Sse2}.get(processor.name, Arithmetic)(spec)


def _by_register(instruction: Callable[..., Expr], *values: Expr) -> Expr:
    registers = zip(*(split(value, AVX512.lanes) for value in values), strict=True)
    return opaque(joined([T.Bind(instruction(*arguments)) for arguments in registers]))


def _scaled(value: Expr, exponent: Expr) -> Expr:
    every_lane, current_rounding = T.int16(-1), T.int32(4)
    name = "llvm.x86.avx512.mask.scalef.ps.512"
    return T.call_llvm_pure_intrin("float32x16", name, value, exponent, value, every_lane, current_rounding)


def _looked_up(table: Sequence[float], places: Expr) -> Expr:
    register = joined([T.float32(entry) for entry in table])
    return T.call_llvm_pure_intrin("float32x16", "llvm.x86.avx512.permvar.sf.512", register, places)


@cache
def _tail_coefficients() -> list[list[float]]:
    """Polynomial coefficients of the normal tail, by power and then by interval.

    The last interval is zero.
    """
    nodes = np.polynomial.chebyshev.chebpts1(_TAIL_DEGREE + 1) / 2
    centres = range(AVX512.lanes - 1)
    tails = [[math.erfc((i + node) * _TAIL_STEP / math.sqrt(2)) / 2 for i in centres] + [0] for node in nodes]
    return np.polynomial.polynomial.polyfit(nodes, tails, _TAIL_DEGREE).tolist()


def _as_upper_halves(stored: Expr) -> Expr:
    order = [i // 2 + i % 2 * 16 for i in range(32)]
    return T.reinterpret("float32x16", T.Shuffle([splat(T.uint16(0), 16), stored], order))


class Avx512(Arithmetic):
    """Arithmetic for AVX-512. It converts bfloat16 by shuffles and masks, as shifts compete for two ports."""

    def upcast(self, stored: Expr, dtype: str) -> Expr:
        if dtype != "bfloat16" or lanes(stored) < AVX512.lanes:
            return super().upcast(stored, dtype)
        return _by_register(_as_upper_halves, stored)

    def downcast(self, value: Expr) -> Expr:
        if self.spec.dtype != "bfloat16" or lanes(value) < AVX512.lanes:
            return super().downcast(value)
        pairs = split(self._rounded_bits(value), min(lanes(value), 2 * AVX512.lanes))
        return joined([evens_and_odds(T.reinterpret(f"uint16x{2 * lanes(pair)}", pair))[1] for pair in pairs])

    def rounded(self, value: Expr) -> Expr:
        if self.spec.dtype != "bfloat16":
            return super().rounded(value)
        return T.Bind(
            bits_as(self._rounded_bits(value) & splat(T.uint32(0xFFFF0000), lanes(value)), "float32")
        )

    def _rounded_bits(self, value: Expr) -> Expr:
        """The bits of `value`, adjusted so that their upper half is the nearest bfloat16."""
        value = opaque(value)
        bits = opaque(bits_as(value, "uint32"))
        # Float32 parameters can bring a NaN with low bits set, which would round to zero.
        if self.spec.float32_parameters:
            bits = T.Bind(T.Select(T.isnan(value), splat(T.uint32(0x7FC00000), lanes(value)), bits))
        is_odd = (bits & 0x10000) > splat(T.uint32(0), lanes(value))
        return T.Bind(T.Select(is_odd, bits + 0x8000, bits + 0x7FFF))

    def normal_tail(self, beyond: Expr) -> Expr:
        """The normal tail as a polynomial on each of 16 intervals, with coefficients held in registers."""
        if lanes(beyond) < AVX512.lanes:
            return super().normal_tail(beyond)
        place = opaque(T.min(beyond * constant(1 / _TAIL_STEP, beyond), constant(AVX512.lanes - 1, beyond)))
        rounder = constant(ROUNDER, place)
        interval = opaque(place + rounder)  # This leaves the interval's index in the low bits.
        rest, value = opaque(place - (interval - rounder)), None
        for coefficients in _tail_coefficients()[::-1]:
            found = _by_register(partial(_looked_up, coefficients), bits_as(interval, "int32"))
            value = found if value is None else opaque(value * rest + found)
        return value

    def exp2(self, x: Expr) -> Expr:
        if lanes(x) < AVX512.lanes:
            return super().exp2(x)
        # `scalef` saturates by itself, and an infinite exponent overrides the NaN in the fractional part.
        x = T.Bind(x)
        whole = T.Bind(T.nearbyint(x))
        return _by_register(_scaled, polynomial(EXP2, T.Bind(x - whole)), whole)


class Sse2(Arithmetic):
    """Arithmetic for SSE2, which has no float16 instructions. LLVM would call a library for each lane."""

    _REBIAS = (127 - 15) << 23
    _SMALLEST_NORMAL = 2.0**-14

    def storage(self, dtype: str) -> str:
        return "uint16" if dtype == "float16" else super().storage(dtype)

    def upcast(self, stored: Expr, dtype: str) -> Expr:
        if dtype != "float16":
            return super().upcast(stored, dtype)
        bits = T.Bind(cast(stored, "int32"))
        magnitude = T.Bind(bits & 0x7FFF)
        normal = T.Bind((magnitude << 13) + self._REBIAS)
        subnormal = bits_as(cast(magnitude, "float32") * constant(2.0**-24, bits), "int32")
        finite = T.Select(magnitude < 0x400, subnormal, normal)
        unsigned = T.Select(magnitude < 0x7C00, finite, normal + self._REBIAS)
        return bits_as(unsigned | (bits ^ magnitude) << 16, "float32")

    def downcast(self, value: Expr) -> Expr:
        if self.spec.dtype != "float16":
            return super().downcast(value)
        value = T.Bind(value)
        size = T.Bind(T.abs(value))
        bits = T.Bind(bits_as(size, "int32"))
        infinity, nan = (splat(T.int32(code), lanes(value)) for code in (0x7C00, 0x7E00))
        normal = T.min((bits - self._REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13, infinity)
        # Just above 0.5, float32 has the spacing of float16's subnormals, so adding 0.5 rounds to them.
        subnormal = bits_as(size + constant(0.5, size), "int32") & 0x7FF
        unsigned = T.Select(size < constant(self._SMALLEST_NORMAL, size), subnormal, normal)
        sign = (bits_as(value, "int32") >> 16) & 0x8000
        return cast(T.Select(T.isnan(value), nan, unsigned) | sign, "uint16")

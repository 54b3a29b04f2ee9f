"""Non-temporal stores, which bypass the cache. They save reading each cache line of a large output first."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.loops import Array, split, when
from normfuse.kernels.cpu.processor import Processor
from normfuse.kernels.formula import Expr

# TVM cannot mark a store as non-temporal, and LLVM has no intrinsic for it, so this is written in LLVM IR.
_FUNCTION = """
define linkonce_odr i32 @normfuse_stream(i64 %address, <{lanes} x i32> %value) alwaysinline {{
  %pointer = inttoptr i64 %address to ptr
  store <{lanes} x i32> %value, ptr %pointer, align {bytes}, !nontemporal !0
  ret i32 0
}}
!0 = !{{i32 1}}
"""


@contextmanager
def streaming(processor: Processor, is_wanted: Expr) -> Iterator[None]:
    """The scope in which `store_or_stream` may be used."""
    source = _FUNCTION.format(lanes=processor.lanes, bytes=4 * processor.lanes)
    with T.attr(0, "pragma_import_llvm", source):
        yield
        with when(is_wanted):  # Other threads see non-temporal stores in order only after a fence.
            T.evaluate(T.call_llvm_intrin("void", "llvm.x86.sse.sfence"))


def store_or_stream(array: Array, at: Expr, value: Expr, processor: Processor, is_wanted: Expr) -> None:
    """Store `value`, which fills whole registers.

    It bypasses the cache if wanted and if the address is aligned.
    """
    value, size = T.Bind(value), 4 * processor.lanes
    address, count = T.Bind(array.address_of(at)), size * 8 // value.ty.dtype.bits
    with T.If(T.And(is_wanted, (address & (size - 1)) < 1)):
        with T.Then():
            for i, part in enumerate(split(value, count)):
                register = T.reinterpret(f"int32x{processor.lanes}", part)
                T.evaluate(T.call_extern("int32", "normfuse_stream", address + i * size, register))
        with T.Else():
            array.store(at, value)

"""Compiles a variant to an object file with TVM's LLVM backend."""

import os
from collections.abc import Callable
from contextlib import nullcontext

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.tirx.build import codegen_build

from normfuse.formats.variant import Variant
from normfuse.kernels.cpu import symbol_of
from normfuse.kernels.cpu.call import Call
from normfuse.kernels.cpu.loops import Array, index
from normfuse.kernels.cpu.processor import Processor
from normfuse.kernels.cpu.schedules import schedule_for
from normfuse.kernels.cpu.streaming import streaming
from normfuse.kernels.formula import Expr

_ROOM_FOR_AN_OBJECT = 1 << 20


def build(variant: Variant, processor: Processor) -> bytes:
    def run(begin: Expr, end: Expr, table: Expr) -> None:
        call = Call(variant, processor, table)
        with streaming(processor, call.streams) if call.streams is not None else nullcontext():
            schedule_for(call).run(begin, end)

    def plan(table: Expr, answer: Expr) -> None:
        schedule = schedule_for(Call(variant, processor, table))
        for i, value in enumerate((schedule.units, schedule.stages, schedule.workspace_bytes)):
            Array("int64", address=answer).store(i, index(value))

    # The schedules are unrolled already. Higher levels do that again, take twice as long, and gain nothing.
    target = tvm.target.Target({"kind": "llvm", "mcpu": processor.name, "opt-level": 1})
    symbol = symbol_of(variant, processor)
    functions = {
        symbol: _function(symbol, run, ("begin", "end", "call"), target),
        f"{symbol}_plan": _function(f"{symbol}_plan", plan, ("call", "plan"), target),
    }
    # The schedules are already flat and vectorized. TVM's usual pipeline would only add the packed calling
    # convention, and with it a dependency on its runtime.
    module = tvm.tirx.transform.LowerIntrin()(tvm.IRModule(functions))
    # LLVM writes objects only to files, and ends the process if that fails. So it writes to a memory file,
    # and truncating that first raises an ordinary error under a file size limit. LLVM empties it again.
    with open(os.memfd_create("kernel"), "rb+") as file:
        file.truncate(_ROOM_FOR_AN_OBJECT)
        codegen_build(module, target).write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()


def _function(
    name: str, body: Callable[..., None], parameters: tuple[str, ...], target: tvm.target.Target
) -> tvm.tirx.PrimFunc:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"global_symbol": name, "target": target})
        body(*(T.arg(parameter, T.int64()) for parameter in parameters))
    return builder.get()

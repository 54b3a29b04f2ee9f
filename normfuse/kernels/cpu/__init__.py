"""CPU kernels, as object files that own no threads and allocate nothing.

A host fills a table of int64, `call_fields(variant)`, and uses the two C functions that an object exports:

    void SYMBOL_plan(const int64_t* call, int64_t plan[3]);     // units, stages, bytes of workspace
    void SYMBOL(int64_t begin, int64_t end, const int64_t* call);

For each stage in turn it runs the units from 0 up, in ranges of its choice, on threads of its choice. The
result does not depend on those choices. Where there are two stages, the workspace ends in a byte for each
unit. If the first stage has left none of those zero, the second has nothing to do.

A host sets `streams` if the outputs are larger than the last cache, and their pages exist already. Then they
are stored straight to memory. A page that the system has just cleared is still in the cache.
"""

from normfuse.formats.variant import Variant
from normfuse.kernels.cache import cached
from normfuse.kernels.compiler import building, import_generator
from normfuse.kernels.cpu.processor import Processor
from normfuse.passes import expression
from normfuse.passes.spec import KernelSpec

ELEMENTS_A_TASK = 16384
"""The fewest elements that are worth waking a thread for."""

MAX_GROUP_NORM_CHANNELS = 16384
"""The most channels of a group or response norm, which keeps up to 88 bytes a channel on the stack."""

_CHEAP = {"add", "sub", "mul", "neg", "abs", "at_least", "at_most", "relu", "leaky_relu", "clip"}


def is_costly(*texts: str) -> bool:
    """Whether the arithmetic of these expressions takes longer than moving their operands does."""
    return any(not _CHEAP.issuperset(expression.functions(expression.parse(text))) for text in texts)


def overwritable_operands(spec: KernelSpec) -> int:
    """How many leading operands may share memory with the output of the same index, to save memory traffic.

    A costly `before` is stored in `y`, where it would overwrite an `x` that the statistics may read again.
    """
    if spec.pads or is_costly(spec.before):
        return 0
    return 2 if len(spec.outputs) > 1 and spec.operands[1:2] == spec.tensors[:1] != () else 1


def call_fields(variant: Variant) -> tuple[str, ...]:
    return (*variant.pointers, "workspace", "stage", "streams", *variant.sizes)


def symbol_of(variant: Variant, processor: Processor) -> str:
    return f"{variant.symbol}_{processor.name.replace('-', '_')}"


def object_code(variant: Variant, processor: Processor) -> bytes:
    def build() -> bytes:
        with building:
            return import_generator("normfuse.kernels.cpu.build").build(variant, processor)

    return cached((variant, processor), ".o", build)

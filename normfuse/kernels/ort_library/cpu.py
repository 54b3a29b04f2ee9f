"""The CPU's part of an operator library."""

from collections.abc import Sequence
from pathlib import Path

from normfuse.formats.variant import Variant
from normfuse.kernels.cpu import ELEMENTS_A_TASK, object_code
from normfuse.kernels.cpu.processor import host_processor


def files(variants: Sequence[Variant]) -> dict[str, bytes]:
    processor = host_processor()
    header = [
        f"#define ELEMENTS_A_TASK {ELEMENTS_A_TASK}",
        "#define REQUIREMENTS " + " ".join(f'REQUIRE("{feature}")' for feature in processor.features),
    ]
    for symbol in (variant.symbol for variant in variants):
        header += [
            f"void {symbol}_plan(const int64_t*, int64_t*), {symbol}(int64_t, int64_t, const int64_t*);",
            f"const DeviceKernel {symbol}_kernel = {{{symbol}_plan, {symbol}}};",
        ]
    return {
        "cpu.c": Path(__file__).with_suffix(".c").read_bytes(),
        "cpu_kernels.h": "\n".join(header).encode(),
        **{f"{variant.symbol}.o": object_code(variant, processor) for variant in variants},
    }

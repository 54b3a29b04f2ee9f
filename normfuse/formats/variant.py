"""What is compiled, and how it is called, on either device.

A kernel sees its tensors as a dense block of three axes, (batch, lines, length):

| layout | lines     | length    | covers                                  |
|--------|-----------|-----------|-----------------------------------------|
| last   | positions | channels  | rows, and channels-last feature maps    |
| first  | channels  | positions | NCHW and its kin                        |

`x` and the outputs are that block, and the spec's `parameters` are dense vectors. Its `tensors` broadcast:
element (b, l, i) is at `b * batch_stride + l * line_stride + i`, or without the `i` where the operand is
uniform along a line. No pointer is aligned to more than its element, and no size is zero.

A table has a third stride: with b = outer * `inner_batch` + inner, it is read at `outer * outer_stride` +
`inner * batch_stride`. So (1, positions, 1, head size) serves (batch, positions, heads, head size) in place.

With `pads` the layout is "first", and the positions are whole planes of `height` rows of `width`. In `y` each
plane is padded. Where only one axis is padded, the height is 1.
"""

import hashlib
from dataclasses import dataclass
from typing import Literal

from normfuse.passes.spec import NEXT, KernelSpec

Layout = Literal["last", "first"]

DTYPES = {"float32": 4, "float16": 2, "bfloat16": 2}
"""The dtypes that have kernels, with their sizes in bytes."""


@dataclass(frozen=True)
class Variant:
    """A spec, and the memory layout that a call turned out to have."""

    spec: KernelSpec
    layout: Layout = "last"
    uniform: tuple[str, ...] = ()
    """The spec's `tensors` that hold one element for each line, such as (N, C, 1, 1) or a mask of rows."""
    transposes: bool = False
    """True if a CPU layer norm reads channels-first and writes `y` channels-last.

    GPUs never ask for that, although old CUDA bundles hold such kernels.
    """
    dtypes: tuple[tuple[str, str], ...] = ()
    """The names and dtypes of the tensors whose dtype is not the spec's, as under CUDA autocast."""

    def dtype_of(self, tensor: str) -> str:
        return dict(self.dtypes).get(tensor, dtype_of(self.spec, tensor))

    @property
    def symbol(self) -> str:
        return "normfuse_" + hashlib.sha256(repr(self).encode()).hexdigest()[:16]

    @property
    def pointers(self) -> tuple[str, ...]:
        """The tensors of a call, in order."""
        return (*self.spec.operands, *self.spec.outputs)

    @property
    def sizes(self) -> tuple[str, ...]:
        """The int64 arguments of a call, in order. Strides count elements."""
        strides = (f"{name}_{axis}_stride" for name in self.spec.tensors for axis in ("batch", "line"))
        outer = [f"{name}_outer_stride" for name in self.spec.tables]
        planes = ("height", "width") if self.spec.pads else ()
        return ("batch", "positions", *strides, *outer, *["inner_batch"] * bool(outer), *planes)


def dtype_of(spec: KernelSpec, tensor: str) -> str:
    """The dtype of an operand or an output."""
    if spec.then and tensor.startswith(NEXT):
        return dtype_of(spec.then, tensor.removeprefix(NEXT))
    is_float32 = (
        spec.float32_tables
        if tensor in spec.tables
        else spec.float32_parameters and tensor in ("weight", "bias")
    )
    return "float32" if is_float32 else spec.dtype

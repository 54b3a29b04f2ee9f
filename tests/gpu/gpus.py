"""The torch operator on a GPU. In the emulator a kernel may touch nothing but its own tensors."""

import ctypes
import math

import numpy as np
import torch

import normfuse.runtime.torch as operators
from normfuse.formats.variant import DTYPES
from normfuse.runtime import cuda
from tests import emulator as machine
from tests.kernels import cases

_MARGIN = 64  # So that an access out of one tensor's bounds cannot be in another's.


def array_of(tensor):
    dtype = cases.DTYPES[str(tensor.dtype).removeprefix("torch.")]
    return tensor.float().cpu().numpy().astype(dtype)


class Gpu:
    device = "cuda"

    def __init__(self, monkeypatch):
        self.calls = []
        """The variant, the sizes and the addresses of each launch."""
        self._monkeypatch, self._launcher, self._program, self._poisons = (
            monkeypatch,
            cuda.launcher,
            cuda._program,
            True,
        )
        monkeypatch.setattr(operators, "_plans", {})
        monkeypatch.setattr(cuda, "launcher", self.launcher)
        if machine.FOLDER:
            monkeypatch.setattr(cuda, "allocator", self._scratch_allocator)

    def launcher(self, variant, sizes, device):
        launch = self._launcher(variant, sizes, device)
        extents = [_extent(variant, sizes, name) for name in variant.pointers]

        def recorded(*addresses):
            self.calls.append((variant, sizes, addresses))
            if machine.FOLDER:
                spans = list(zip(addresses, extents, strict=True))
                machine.emulator().driver.emulator_forbid_all()
                for position, span in enumerate(spans):
                    self._allow(*span, is_output=position >= len(variant.spec.operands))
            launch(*addresses)

        return recorded

    def _scratch_allocator(self, shape, strides, dtype, device):
        def new():
            scratch = torch.empty(shape, dtype=dtype, device=device)
            self._allow(scratch.data_ptr(), scratch.nbytes, is_output=True)
            return scratch

        return new

    def _allow(self, address, size, is_output):
        machine.emulator().allow(address, size)
        if is_output and self._poisons:
            ctypes.memset(address, 0xFF, size)  # NaN, wherever the kernel fails to write.

    @property
    def has_clusters(self):
        return torch.cuda.get_device_capability(self.device) >= (9, 0)

    def program(self, variant):
        return self._program(variant, torch.device(self.device))

    def substitute(self, program):
        """Launches run this program from now on."""
        self._monkeypatch.setattr(operators, "_plans", {})
        self._monkeypatch.setattr(cuda, "_program", lambda *_: program)

    def empty(self, variant, shape, dtype, offset=0):
        """In the variant's layout, and `offset` elements past an aligned address."""
        padded = torch.empty(math.prod(shape) + 2 * _MARGIN, dtype=getattr(torch, dtype), device=self.device)
        memory = padded[_MARGIN + offset :][: math.prod(shape)]
        if variant.spec.axis == 1 and variant.layout == "last" and len(shape) > 2:
            return memory.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        return memory.view(shape)

    def tensors(self, variant, arrays, misaligned=()):
        return [
            self.empty(variant, array.shape, array.dtype.name, name in misaligned).copy_(
                torch.from_numpy(array.astype(np.float32))
            )
            for name, array in zip(variant.spec.operands, arrays, strict=True)
        ]

    def call(self, variant, tensors):
        """The operator's outputs, which that very variant must have computed."""
        before = len(self.calls)
        operator, arguments = operators.operator_call(variant.spec, tensors)
        outputs = operator(*arguments)
        assert {call[0] for call in self.calls[before:]} == {variant}
        return list(outputs) if len(variant.spec.outputs) > 1 else [outputs]

    def run(self, variant, arrays, misaligned=()):
        return list(map(array_of, self.call(variant, self.tensors(variant, arrays, misaligned))))

    def only_last(self, share):
        """Says that the test reads no more than that share of the work, at its end."""
        if machine.FOLDER:
            self._poisons = False  # Untouched pages cost no memory.
            machine.emulator().skip(1 - share)


def _extent(variant, sizes, name):
    """The bytes that the calling convention lets a kernel touch."""
    spec, size = variant.spec, dict(zip(variant.sizes, sizes, strict=True))
    lines, length = (size["positions"], spec.channels)[:: 1 if variant.layout == "last" else -1]
    if name in spec.tensors:
        last_line = (size["batch"] - 1) * size[f"{name}_batch_stride"] + (lines - 1) * size[
            f"{name}_line_stride"
        ]
        if name in spec.tables:
            inner = size["inner_batch"]
            last_line += (size["batch"] // inner - 1) * size[f"{name}_outer_stride"]
            last_line -= (size["batch"] - inner) * size[f"{name}_batch_stride"]
        elements = last_line + (1 if name in variant.uniform else length)
    else:
        elements = spec.channels if name in spec.parameters else size["batch"] * lines * length
    return elements * DTYPES[variant.dtype_of(name)]

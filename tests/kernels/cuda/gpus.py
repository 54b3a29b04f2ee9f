"""The torch operator on a GPU, or on CPU tensors through the same launch code and the emulator."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np
import torch

import normfuse.runtime.torch as operators
from normfuse.kernels import supports
from normfuse.kernels.cuda import bundle
from normfuse.kernels.cuda.build import program_for
from normfuse.kernels.variant import DTYPES, STRIDED, dtype_of
from normfuse.runtime import cuda
from normfuse.runtime.cuda_driver import Driver
from normfuse.runtime.torch import launch as torch_launch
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
        self._launcher = cuda.launcher
        monkeypatch.setattr(operators, "_plans", {})
        monkeypatch.setattr(cuda, "launcher", self.launcher)

    def launcher(self, variant, sizes, device):
        launch = self._launcher(variant, sizes, device)

        def recorded(*addresses):
            self.calls.append((variant, sizes, addresses))
            launch(*addresses)

        return launch and recorded

    def program(self, variant):
        major, minor = torch.cuda.get_device_capability()
        return bundle.find(variant, 10 * major + minor) or program_for(variant, f"sm_{major}{minor}")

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
        return list(outputs) if variant.spec.gives_sum else [outputs]

    def run(self, variant, arrays, misaligned=()):
        return list(map(array_of, self.call(variant, self.tensors(variant, arrays, misaligned))))

    def only_last(self, share):
        """Says that the test reads no more than that share of the work, at its end."""


class EmulatedGpu(Gpu):
    device = "cpu"

    def __init__(self, monkeypatch, emulator):
        super().__init__(monkeypatch)
        self.emulator, self.index, self.capability, self._poisons = emulator, 1, (9, 0), True
        self.streams = {0: 0, 1: 0}
        monkeypatch.setitem(torch_launch._DEVICES, "cpu", cuda.__name__)
        monkeypatch.setattr(torch_launch, "supports", lambda spec, _, host: supports(spec, "cuda", host))
        monkeypatch.setattr(cuda, "system_driver", lambda: Driver(str(emulator.path)))
        monkeypatch.setattr(cuda, "_scratch", self._scratch)
        monkeypatch.setattr(cuda, "program_for", lambda *key: self._installed(program_for(*key)))
        monkeypatch.setattr(
            cuda, "bundle", SimpleNamespace(find=lambda *key: self._installed(bundle.find(*key)))
        )
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: self.capability)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", self.streams.get, raising=False)

    def launcher(self, variant, sizes, device):
        launch = super().launcher(variant, sizes, torch.device("cuda", self.index))
        extents = [_extent(variant, sizes, name) for name in variant.pointers]

        def guarded(*addresses):
            spans = list(zip(addresses, extents, strict=True))
            self.emulator.allow_only(spans)
            for address, size in spans[len(variant.spec.operands) :] if self._poisons else ():
                ctypes.memset(address, 0xFF, size)  # NaN, wherever the kernel fails to write.
            launch(*addresses)

        return launch and guarded

    def only_last(self, share):
        self._poisons = False  # Untouched pages cost no memory.
        self.emulator.skip(1 - share)

    def _installed(self, program):
        if program:
            self.emulator.install(program.image, program.source)
        return program

    def _scratch(self, size, device):
        scratch = torch.empty(size, dtype=torch.uint8)
        self.emulator.allow(scratch.data_ptr(), size)
        return scratch.fill_(0xFF) if self._poisons else scratch


def _extent(variant, sizes, name):
    """The bytes that the calling convention lets a kernel touch."""
    spec, size = variant.spec, dict(zip(variant.sizes, sizes, strict=True))
    lines, length = (size["positions"], spec.channels)[:: 1 if variant.layout == "last" else -1]
    if name in STRIDED:
        last_line = (size["batch"] - 1) * size[f"{name}_batch_stride"] + (lines - 1) * size[
            f"{name}_line_stride"
        ]
        elements = last_line + (1 if name in variant.uniform else length)
    else:
        elements = size["batch"] * lines * length if name in ("x", "y", "sum") else spec.channels
    return elements * DTYPES[dtype_of(spec, name)]

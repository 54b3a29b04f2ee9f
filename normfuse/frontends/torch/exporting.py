"""`torch.export`, with as many sizes left free as the model allows."""

import contextlib
import io
from collections.abc import Iterator

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from normfuse import torch_internals
from normfuse.frontends.torch import symbols, trees
from normfuse.support import threads

_ALL_AXES, _BATCH_AXIS, _NO_AXIS = slice(None), slice(1), slice(0)


def export(module: nn.Module, call: trees.ModuleCall) -> ExportedProgram:
    for free_axes in (_ALL_AXES, _BATCH_AXIS):
        with contextlib.suppress(Exception):  # Whatever is not due to the free sizes is raised again below.
            return _export(module, call, free_axes)
    return _export(module, call, _NO_AXIS)


def _export(module: nn.Module, call: trees.ModuleCall, free_axes: slice) -> ExportedProgram:
    shapes = ShapesCollection()
    for tensor in trees.flatten(call)[0]:
        shapes[tensor] = dict.fromkeys(range(tensor.ndim)[free_axes], Dim.AUTO)
    with exporting(), symbols.supervising(module):
        program = torch.export.export(module, *call, dynamic_shapes=shapes)
    if free_axes == _ALL_AXES:
        symbols.require_meaningful(program.graph)
    return program


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """A context for export that keeps sizes of 1 symbolic, and hides warnings, logs and partial graphs."""
    with (
        threads.silenced(),
        contextlib.redirect_stderr(io.StringIO()) if threads.is_alone() else contextlib.nullcontext(),
        torch_internals.shape_config.patch(backed_size_oblivious=True),
    ):
        yield

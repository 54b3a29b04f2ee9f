"""One call of a module, traced by torch.export into a flat graph and the calls that it covers."""

import contextlib
import inspect
import io
import logging
import pickle
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from normfuse.frontends.torch import functional, sizes, symbols, trees
from normfuse.frontends.torch.aliasing import share_memory
from normfuse.frontends.torch.copying import first_line
from normfuse.frontends.torch.flat import Flat, flatten_program
from normfuse.frontends.torch.interface import Call, Interface, TensorType, tensor_names

_ALL_AXES, _BATCH_AXIS, _NO_AXIS = slice(None), slice(1), slice(0)


class Untraceable(Exception):
    """No single graph stands for the module. The message says why, as a clause."""


@dataclass(frozen=True)
class Trace:
    flat: Flat
    interface: Interface
    inputs: tuple[torch.Tensor, ...]
    """Example arguments for the flat graph."""


def trace(module: nn.Module, call: Call) -> Trace:
    """The graph shares its weights with `module`, and leaves as many sizes free as export can."""
    for free_axes in (_ALL_AXES, _BATCH_AXIS, _NO_AXIS):
        try:
            with exporting():
                return _trace(_Flattened(module, call), free_axes)
        except Untraceable:
            raise
        except Exception as error:
            failure = error
            if isinstance(error, GuardOnDataDependentSymNode):
                raise Untraceable("its control flow depends on the values in a tensor") from error
    raise Untraceable(f"torch.export fails on it ({first_line(failure)})") from failure


def export(module: nn.Module, call: Call, free_axes: slice = _ALL_AXES) -> ExportedProgram:
    shapes = ShapesCollection()
    for tensor in trees.flatten(call)[0]:
        shapes[tensor] = dict.fromkeys(range(tensor.ndim)[free_axes], Dim.AUTO)
    with symbols.supervising(module):
        return torch.export.export(module, *call, dynamic_shapes=shapes)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Sizes of 1 stay symbolic, and export keeps its warnings, logs and partial graphs to itself."""
    threshold = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        ):
            yield
    finally:
        logging.disable(threshold)


class _Flattened(nn.Module):
    """Tensors in and out, so that export need not know the types that the model takes and returns."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self.call = _FlatCall(inspect.signature(model.forward), call)

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self.call.run(self.model, tensors)


class _FlatCall:
    def __init__(self, signature: inspect.Signature, call: Call) -> None:
        self.signature, self.positional, self.keywords = signature, len(call[0]), tuple(call[1])
        bound = signature.bind(*call[0], **call[1])
        omitted = {n: p.default for n, p in signature.parameters.items() if n not in bound.arguments}
        bound.apply_defaults()
        values = [trees.Fixed(v) if omitted.get(n, self) is v else v for n, v in bound.arguments.items()]
        self.tensors, template = trees.flatten(tuple(values))
        assert isinstance(template, trees.Branch)
        self.arguments = template.children
        self.result: trees.Template = trees.Fixed(None)
        _require_plain(call, "takes")

    def run(self, model: nn.Module, tensors: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
        args, kwargs = self.interface(()).call_with(tensors)
        before, entropy = trees.snapshot((args, kwargs)), _python_rng_state()
        buffers = dict(model.named_buffers(remove_duplicate=False))
        result = model(*args, **kwargs)
        if trees.snapshot((args, kwargs)) != before:
            raise Untraceable("it changes a container or a cache that it is given")
        if _python_rng_state() != entropy:
            raise Untraceable("it draws random numbers outside torch")
        _require_plain(result, "returns")
        outputs, self.result = trees.flatten(result)
        return _store_assignments(model, buffers, outputs)

    def interface(self, conditions: tuple[str, ...], **facts: Any) -> Interface:
        parameters = zip(self.arguments, self.signature.parameters, strict=True)
        names = [name for template, path in parameters for name in tensor_names(template, path)]
        types = tuple(map(TensorType.of, self.tensors, names))
        return Interface(
            self.signature,
            self.arguments,
            self.positional,
            self.keywords,
            types,
            conditions,
            self.result,
            **facts,
        )


def _trace(flattened: _Flattened, free_axes: slice) -> Trace:
    call = flattened.call
    tensors = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in call.tensors)
    program = export(flattened, (tensors, {}), free_axes)
    if free_axes == _ALL_AXES:
        symbols.require_meaningful(program.graph)
    flat = flatten_program(program, prefix="model.")
    fakes = [node.meta["val"] for node in flat.graph.graph.find_nodes(op="placeholder")]
    interface = call.interface(
        sizes.conditions(fakes[: len(tensors)]),
        changed=tuple(index for index in flat.updates if index < len(tensors)),
        sets_autocast=_sets_autocast(program),
    )
    return Trace(flat, interface, (*tensors, *(weight.tensor.detach().clone() for weight in flat.state)))


def _store_assignments(
    model: nn.Module, buffers: dict[str, torch.Tensor], outputs: list[Any]
) -> tuple[Any, ...]:
    """Export loses `self.buffer = value` in any module but the root, so it becomes a write in place."""
    current = dict(model.named_buffers(remove_duplicate=False))
    if current.keys() != buffers.keys():
        raise Untraceable("it adds or removes a buffer as it runs")
    assigned = [(old, current[name].clone()) for name, old in buffers.items() if current[name] is not old]
    for old, new in assigned:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise Untraceable("it replaces a buffer by one of another shape or type")
        outputs = [output.clone() if share_memory(output, old) else output for output in outputs]
        old.copy_(new)
    return tuple(outputs)


def _sets_autocast(program: ExportedProgram) -> bool:
    modules = (module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))
    return any(node.target is functional.AUTOCAST_REGION for module in modules for node in module.graph.nodes)


def _require_plain(value: Any, verb: str) -> None:
    for item in trees.items(value):
        if not isinstance(item, trees.LEAVES) and not trees.is_plain(item):
            raise Untraceable(f"it {verb} a {type(item).__name__}")


def _python_rng_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))

"""Keeping a trace's symbolic sizes dynamic and simple.

To choose strides, torch asks whether sizes are 1, and guards the graph on the answers: a transformer traced
at batch 1 would take no other batch. Our graphs hold no strides, so those guards are suppressed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import sympy
import torch
from torch import fx, nn

from normfuse import torch_internals
from normfuse.frontends.torch.aliasing import gives_tensors

aten = torch.ops.aten

_MAX_TERMS = 40
_RECURRENT = {aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input}
# On a GPU these ask whether cuDNN takes the batch, which they do again when they run.
_CHOOSE_A_BACKEND = {aten.batch_norm.default, aten.instance_norm.default}
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class SizesTooComplex(Exception):
    """The symbolic sizes are too complex, so the graph should be traced with fewer dynamic ones."""


@contextmanager
def supervising(module: nn.Module) -> Iterator[None]:
    """Suppress the guards on strides while `module` is exported within the block."""
    with ExitStack() as tracing:

        def begin(_: nn.Module, *call: Any) -> None:
            for fake in [
                leaf
                for leaf in torch_internals.pytree.tree_leaves(call)
                if isinstance(leaf, torch_internals.FakeTensor)
            ][:1]:
                tracing.enter_context(_supervised(fake))

        with (
            module.register_forward_pre_hook(begin, with_kwargs=True),
            module.register_forward_hook(lambda *_: tracing.close()),
        ):
            yield


@contextmanager
def _supervised(fake: Any) -> Iterator[None]:
    """Patch the fake and proxy modes that are tracing with this tensor, since export offers no hook."""
    mode, recorder = fake.fake_mode, torch_internals.get_proxy_mode()
    evaluate, record = mode.dispatch, recorder.__torch_dispatch__  # type: ignore[union-attr]
    off_the_record = mode.shape_env.suppress_guards

    def evaluate_quietly(op: Any, *call: Any) -> Any:
        with off_the_record() if op is aten.as_strided.default else nullcontext():  # It is told its shape.
            return evaluate(op, *call)

    def contiguous(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        with off_the_record():
            return torch.Tensor.contiguous(tensor, *args, **kwargs)

    def record_quietly(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _RECURRENT:
            return _record_recurrent(recorder, op, args)
        if getattr(op, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            _guard_squeezed_sizes(*args, **(kwargs or {}))
        if op in _CHOOSE_A_BACKEND and args[0].is_cuda:
            for vector in (each for each in args[1:5] if each is not None):
                torch_internals.assume(args[0].shape[1] == vector.shape[0])
            with off_the_record():
                return record(op, types, args, kwargs)
        dense = _on_dense_operands(op, args, kwargs or {})
        with nullcontext() if dense is None else off_the_record():
            result = record(op, types, args, kwargs)
        if dense is not None:
            for actual, expected in zip(_sizes(result), _sizes(dense), strict=True):
                torch_internals.assume(actual == expected)
        _require_simple(result)
        return result

    with (
        torch_internals.patched(mode, "dispatch", evaluate_quietly),
        torch_internals.patched(recorder, "__torch_dispatch__", record_quietly),
        torch_internals.patched(torch_internals.FakeTensor, "contiguous", contiguous),
    ):
        yield


def _guard_squeezed_sizes(x: torch.Tensor, dim: int | list[int] | None = None) -> None:
    """Guard on whether `squeeze` drops each axis, since that decides what every later axis means."""
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes if x.ndim else ():
        bool(x.shape[axis] == 1)


def _record_recurrent(recorder: Any, op: Any, args: Any) -> Any:
    """Trace a recurrent layer as one node. Torch would unroll the sequence, which fixes its length."""
    x, hidden, weights, bidirectional = args[0], args[1], args[2], args[7]
    states = torch_internals.pytree.tree_leaves(hidden)
    torch_internals.assume(x.shape[2] == weights[0].shape[1])
    with torch_internals.proxy_tensor.disable_proxy_modes_tracing():
        sequence = x.new_empty(*x.shape[:2], states[0].shape[2] * (2 if bidirectional else 1))
        results = (sequence, *(state.new_empty(state.shape) for state in states))
    tracer = recorder.tracer
    proxy = tracer.create_proxy(
        "call_function", op, torch_internals.pytree.tree_map(tracer.unwrap_proxy, args), {}
    )
    return torch_internals.proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=tracer)


def _on_dense_operands(op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's result on contiguous operands, or None if they already are or it cannot be rerun.

    The result has the same shape, and this run records the guards that the shape really depends on.
    """
    if (
        not isinstance(op, torch_internals.OpOverload)
        or torch_internals.schema(op).is_mutable
        or op is aten.as_strided.default
    ):
        return None
    if op.namespace != "aten" or _DATA_DEPENDENT.intersection(op.tags) or not gives_tensors(op):
        return None
    tensors = [
        leaf for leaf in torch_internals.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
    ]
    with (
        torch_internals.proxy_tensor.disable_proxy_modes_tracing(),
        torch_internals.function_modes_disabled(),
    ):
        if torch_internals.has_unbacked_symbols(tensors) or all(
            map(torch_internals.is_contiguous_or_false, tensors)
        ):
            return None
        args, kwargs = torch_internals.pytree.tree_map_only(torch.Tensor, _dense, (args, kwargs))
        return op(*args, **kwargs)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if torch_internals.is_contiguous_or_false(tensor) else tensor.new_empty(tensor.shape)


def _sizes(result: Any) -> list[int | torch.SymInt]:
    return [
        size
        for leaf in torch_internals.pytree.tree_leaves(result)
        if isinstance(leaf, torch.Tensor)
        for size in leaf.shape
    ]


def _expressions(result: Any) -> list[sympy.Expr]:
    return [size.node.expr for size in _sizes(result) if isinstance(size, torch.SymInt)]


def _require_simple(result: Any) -> None:
    """Raise `SizesTooComplex` for a size with many terms.

    SymPy takes minutes over those that "same" padding makes.
    """
    for size in _expressions(result):
        if list(islice(sympy.preorder_traversal(size), _MAX_TERMS, _MAX_TERMS + 1)):
            raise SizesTooComplex("its sizes are too intricate")


def require_meaningful(graph: fx.Graph) -> None:
    """Raise `SizesTooComplex` if the dynamic sizes are tied to each other.

    An image that is flattened to a fixed width is dynamic in name only, and hides where its channels go.
    """
    fakes = [
        value for node in graph.nodes if isinstance(value := node.meta.get("val"), torch_internals.FakeTensor)
    ]
    guards = [guard.expr for fake in fakes[:1] for guard in fake.fake_mode.shape_env.guards]  # type: ignore[union-attr]
    equations = [guard.args for guard in guards if isinstance(guard, sympy.Eq)]
    fixed = [side for sides in equations if any(each.is_Integer for each in sides) for side in sides]
    quotients = {
        quotient
        for size in _expressions(fakes)
        for quotient in size.atoms(torch_internals.sympy_functions.FloorDiv)
    }
    has_fixed_area = any(size.is_Mul and len(size.free_symbols) > 1 for size in fixed)
    if has_fixed_area or any(q.divisor.is_Integer and len(q.free_symbols) > 2 for q in quotients):
        raise SizesTooComplex("its sizes are tied to each other")

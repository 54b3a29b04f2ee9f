"""The graphs of one module's calls. TorchDynamo traces each, guards it and replays its side effects."""

import inspect
import logging
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from types import CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.frontends.torch.copying import first_line
from normfuse.modules import aten, eager
from normfuse.modules.aten import Untraceable
from normfuse.modules.bound import ModuleGraph
from normfuse.modules.guards import CLASSES, UnsealedGuards
from normfuse.modules.methods import Methods
from normfuse.modules.seal import Seal, Sealer
from normfuse.modules.traced import lock

MISS = object()
"""No graph covers the call, and nothing of it has run."""
MOST_GRAPHS = 32
MOST_GRAPHS_IN_A_ROW = 8
"""With none used twice. A forward that counts its calls in Python would be traced anew for each."""

Backend = Callable[[nn.Module, fx.GraphModule, Sequence[Any]], ModuleGraph]

_NAME, _GRAPH = "normfuse_call_", "normfuse_graph"
_numbers = count()
_state = threading.local()


def _call(forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    return forward(module, *args, **kwargs)


class Tracer:
    def __init__(self) -> None:
        # Dynamo keeps graphs, limits and what it learns of sizes by code object, so each tracer has its own.
        scope = {"__name__": __name__, "__builtins__": __builtins__, "torch": torch, "MISS": MISS}
        code = _call.__code__.replace(co_name=f"{_NAME}{next(_numbers)}")
        self._call = FunctionType(code, scope)
        weakref.finalize(self, _release, self._call)
        self._compiled = torch.compile(self._call, backend=_compile, fullgraph=True)
        self._unsealed: dict[Any, UnsealedGuards] = {}
        self._in_a_row = 0

    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any, sealer: Sealer) -> Any:
        """The result of a graph whose guards hold, or MISS."""
        arguments = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
        seal = sealer.intact()
        for fits, guards, function in seal.shortcuts if seal else ():
            if fits(arguments) and torch_internals.are_in_use(guards):
                self._in_a_row = 0
                return function(forward, module, args, kwargs)
        if (found := torch_internals.guarded_code(self._call.__code__, arguments)) is None:
            return MISS
        self._in_a_row = 0
        # Another thread may have changed the module between the guards and the new seal.
        is_new = seal is None and (seal := sealer.renewed(module)) is not None
        if is_new and not torch_internals.guard_tree(found[1]).check(arguments):
            seal = None
        return self._bound(*found, module, seal)(forward, module, args, kwargs)

    def trace_and_run(self, backend: Backend, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Raises `Untraceable` before anything has run."""
        graphs = len(torch_internals.cache_entries(self._call.__code__))
        if graphs >= MOST_GRAPHS or self._in_a_row >= MOST_GRAPHS_IN_A_ROW:
            raise Untraceable("it needed a new graph too often, as one that keeps Python state does")
        code: CodeType | None = None
        with lock, _tracing(partial(_with_methods_guarded, backend, module)) as trace:
            try:
                result = self._compiled(forward, module, args, kwargs)  # Returns if it needs no graph.
            except _Reached as reached:
                code = reached.code
            except Exception as error:
                raise _obstacle(error, trace) from None
        if code is None and result is MISS:
            raise Untraceable("torch.compile is switched off")
        self._in_a_row += 1
        return (
            result if code is None else self._bound(code, None, module, None)(forward, module, args, kwargs)
        )

    def _bound(self, code: CodeType, guards: Any, module: nn.Module, seal: Seal | None) -> Callable[..., Any]:
        """Dynamo's code as a function, whose graph has the weights of `module`. `seal` gets to keep it."""
        scope = self._call.__globals__
        names = torch_internals.graphs_called_by(code)
        graphs = {name: vars(scope[name])[_GRAPH].bound_to(module, seal) for name in names}
        function = FunctionType(code, scope | graphs)
        if seal is not None:
            if guards not in self._unsealed:
                self._unsealed[guards] = UnsealedGuards(torch_internals.guard_tree(guards))
            others = [each for each in seal.shortcuts if each[1] is not guards]
            seal.shortcuts = [(self._unsealed[guards].under(seal), guards, function), *others]
        return function


class _Reached(Exception):
    """Dynamo's new code has come to its graph, before which it changes nothing."""

    def __init__(self, code: CodeType) -> None:
        self.code = code


def is_tracing() -> bool:
    """Whether the Dynamo that is at work is normfuse's own."""
    return getattr(_state, "trace", None) is not None


def kind_of_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Calls of one kind mostly meet the same obstacle."""
    values = [(type(v), v.requires_grad, v.is_nested) if isinstance(v, Tensor) else type(v) for v in args]
    named = [(name, value if type(value) is bool else type(value)) for name, value in kwargs.items()]
    return (torch.is_grad_enabled(), *values, *named)


class _Trace:
    def __init__(self, backend: Callable[..., Any]) -> None:
        self.backend = backend
        self.failure: Exception | None = None


@contextmanager
def _tracing(backend: Callable[..., Any]) -> Iterator[_Trace]:
    """What torch would say of a failed trace is no news to the user: the report has it."""
    outer, threshold = getattr(_state, "trace", None), logging.root.manager.disable
    _state.trace = _Trace(backend)
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            torch_internals.dynamo_settings(2 * MOST_GRAPHS),
            eager.watching(is_tracing),
        ):
            warnings.filterwarnings("ignore", module=r"torch\._")
            yield _state.trace
    finally:
        _state.trace = outer
        logging.disable(threshold)


def _with_methods_guarded(backend: Backend, module: nn.Module, *graph_and_inputs: Any) -> ModuleGraph:
    layers, others = list(module.modules()), torch_internals.traced_modules()
    methods = Methods((*layers, *others), torch_internals.traced_code())
    is_sealed = set(map(type, others)) <= set(map(type, layers))
    torch_internals.add_guard(methods.are_in_place, CLASSES if is_sealed else "normfuse: other classes")
    torch_internals.add_guard(methods.have_their_code, "normfuse: code")
    return backend(module, *graph_and_inputs)


def _compile(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    trace: _Trace = _state.trace
    try:
        made = trace.backend(graph, inputs)
    except Exception as error:
        trace.failure = error
        raise

    def stop(*_: Any) -> NoReturn:
        """The graph runs only once it is bound to a module."""
        frames = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
        raise _Reached(next(code for code in frames if code.co_name.startswith(_NAME)))

    vars(stop)[_GRAPH] = made  # Dynamo's wrapper takes over its attributes.
    return stop


def _obstacle(error: Exception, trace: _Trace) -> Exception:
    """An error of normfuse's own backend stays what it is."""
    if trace.failure is not None:
        return trace.failure
    cause = first_line(error)
    if "data-dependent" in str(error).lower()[:200] or "data dependent" in cause.lower():
        return Untraceable("its control flow depends on the values in a tensor")
    return Untraceable(f"torch.compile cannot trace it as one graph ({cause})")


def _release(function: FunctionType) -> None:
    torch_internals.forget_graphs(function.__code__)


def require_same_as_eager(module: nn.Module, graph: fx.Graph) -> None:
    """Refuses what Dynamo is known to trace into another function."""
    if torch_internals.draws_python_randoms():
        raise Untraceable("it draws random numbers outside torch")
    # Traced, `nn.TransformerEncoder` leaves its nested-tensor path, which zeroes the padded positions.
    encoders = {str(id(m)) for m in module.modules() if getattr(m, "use_nested_tensor", False)}
    for node in graph.nodes if encoders else ():
        stack = {str(id(module)), *(key.partition("@")[0] for key in node.meta.get("nn_module_stack", {}))}
        if node.op.startswith("call") and stack & encoders and not _is_unmasked_layer(node):
            raise Untraceable("nn.TransformerEncoder treats padding differently when it is traced")


def _is_unmasked_layer(node: fx.Node) -> bool:
    return aten.name_of(node) == "_transformer_encoder_layer_fwd" and node.args[-2] is None

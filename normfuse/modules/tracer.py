"""The graphs of one module's calls. TorchDynamo traces each, guards it and replays its side effects."""

import inspect
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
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
from normfuse.modules.guards import CLASSES, RemainingGuards
from normfuse.modules.methods import Methods
from normfuse.modules.snapshot import InstanceState, Snapshot
from normfuse.support import threads
from normfuse.torch_internals import dynamo, guard_tree

MISS = object()
"""Returned in place of a result if no graph covers a call. Nothing of the call has run then."""
MOST_GRAPHS = 32
MOST_GRAPHS_IN_A_ROW = 8
"""The limit on new graphs with no reuse between. A forward that counts its calls needs one for each."""

Backend = Callable[[nn.Module, fx.GraphModule, Sequence[Any]], ModuleGraph]

_NAME, _GRAPH = "normfuse_call_", "normfuse_graph"
_numbers = count()
_DEPENDS_ON_VALUES = "its control flow depends on the values in a tensor"
_ARGUMENTS = r"L\['(args|kwargs)'\].*"
# Dynamo holds locks of its own while it tests guards and while it traces. A fork takes these in reverse.
_guarding, _tracing = threads.lock_that_forks_wait_for(), threads.lock_that_forks_wait_for()


@dataclass
class _Trace:
    backend: Callable[..., Any]
    frees_sizes: bool
    watcher: eager.Watcher
    failure: Exception | None = None


_trace = ContextVar[_Trace | None]("trace", default=None)


def _call(forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    return forward(module, *args, **kwargs)


class Tracer:
    def __init__(self, *, frees_sizes: bool) -> None:
        """Set up a tracer. Sizes are dynamic from the start with `frees_sizes`, and else once they change."""
        # Dynamo keeps graphs, limits and what it learns of sizes by code object, so each tracer has its own.
        scope = {"__name__": __name__, "__builtins__": __builtins__, "torch": torch, "MISS": MISS}
        code = _call.__code__.replace(co_name=f"{_NAME}{next(_numbers)}")
        self._call = FunctionType(code, scope)
        weakref.finalize(self, _release, self._call)
        self._compiled = dynamo.compile_whole(self._call, _compile)
        self._remaining: dict[Any, RemainingGuards] = {}
        self._frees_sizes, self._in_a_row = frees_sizes, 0

    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any, state: InstanceState) -> Any:
        """The result of a graph whose guards hold, or MISS."""
        arguments = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
        snapshot = state.snapshot()
        with _guarding:
            for fits, guards, function in snapshot.shortcuts if snapshot else ():  # noqa: B007
                if fits(arguments) and guard_tree.are_in_use(guards, self._call.__code__):
                    break
            else:
                if (function := self._look_up(arguments, state, snapshot)) is None:
                    return MISS
        self._in_a_row = 0
        return function(forward, module, args, kwargs)

    def _look_up(self, arguments: dict[str, Any], state: InstanceState, snapshot: Snapshot | None) -> Any:
        """Finds a call's function by running all the guards, and gives the snapshot a shortcut to it."""
        if (found := guard_tree.guarded_code(self._call.__code__, arguments)) is None:
            return None
        (code, guards), module = found, arguments["module"]
        snapshot = snapshot or state.new_snapshot(module)
        function = self._bound(code, module, state)
        if snapshot is not None:
            tree = guard_tree.tree_of(guards)
            if guards not in self._remaining:
                self._remaining[guards] = RemainingGuards(tree)
            fits = self._remaining[guards].under(snapshot)
            if tree.check(arguments):  # Another thread may have changed the module meanwhile.
                others = [each for each in snapshot.shortcuts if each[1] is not guards]
                snapshot.shortcuts = [(fits, guards, function), *others]
        return function

    def trace(
        self, backend: Backend, forward: Any, module: nn.Module, args: Any, kwargs: Any, state: InstanceState
    ) -> Callable[[], Any]:
        """Traces a call and returns a function that makes it. If `Untraceable`, nothing of it has run."""
        graphs = len(torch_internals.cache_entries(self._call.__code__))
        if graphs >= MOST_GRAPHS or self._in_a_row >= MOST_GRAPHS_IN_A_ROW:
            raise Untraceable("it needed a new graph too often, as one that keeps Python state does")
        call, guarded = (forward, module, args, kwargs), partial(_with_methods_guarded, backend, module)
        trace = _Trace(guarded, self._frees_sizes, eager.Watcher(follows_masks=True))
        while True:
            try:
                result = self._compile(trace, call)  # It returns only if the call needs no graph.
                break
            except _Reached as reached:
                self._in_a_row += 1
                return partial(self._bound(reached.code, module, state), *call)
            except Exception as error:
                obstacle = _obstacle(error, trace)
            trace = _more_modest(trace, obstacle)
        if result is MISS:
            raise Untraceable("torch.compile is switched off")
        self._in_a_row += 1
        return lambda: result

    def _compile(self, trace: _Trace, call: tuple[Any, ...]) -> Any:
        """Runs Dynamo on a call. Its logs are silenced, as the report says why a trace failed."""
        settings = dynamo.settings(2 * MOST_GRAPHS, _ARGUMENTS if trace.frees_sizes else "")
        manners = nullcontext() if threads.is_alone() else dynamo.beside_threads()
        token = _trace.set(trace)
        try:
            with (
                _tracing,
                threads.silenced(),
                settings,
                manners,
                dynamo.watching_dynamo(trace.watcher),
            ):
                return self._compiled(*call)
        finally:
            _trace.reset(token)

    def _bound(self, code: CodeType, module: nn.Module, state: InstanceState) -> Callable[..., Any]:
        """Dynamo's code as a function, whose graph has the weights of `module`."""
        scope = self._call.__globals__
        names = guard_tree.graphs_called_by(code)
        graphs = {name: vars(scope[name])[_GRAPH].bound_to(module, state) for name in names}
        return FunctionType(code, scope | graphs)


class _Reached(Exception):
    """Stops Dynamo's newly compiled code just before its graph, when it has not changed anything yet."""

    def __init__(self, code: CodeType) -> None:
        self.code = code


def is_tracing() -> bool:
    """True during a trace that normfuse started, as opposed to one by the user's `torch.compile`."""
    return _trace.get() is not None


def kind_of_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A key of the grad mode and the arguments' types. Calls with one key mostly fail to trace alike."""
    values = [(type(v), v.requires_grad, v.is_nested) if isinstance(v, Tensor) else type(v) for v in args]
    named = [(name, value if type(value) is bool else type(value)) for name, value in kwargs.items()]
    return (torch.is_grad_enabled(), *values, *named)


def _more_modest(trace: _Trace, obstacle: Exception) -> _Trace:
    """The trace to try after this one has failed. Raises `obstacle` if no other would fare better."""
    if not isinstance(obstacle, Untraceable):
        raise obstacle
    if trace.watcher.has_failed:
        return _Trace(trace.backend, trace.frees_sizes, eager.Watcher(follows_masks=False))
    is_our_refusal = obstacle is trace.failure and obstacle.__cause__ is None
    if not trace.frees_sizes or is_our_refusal or str(obstacle) == _DEPENDS_ON_VALUES:
        raise obstacle
    return _Trace(trace.backend, False, eager.Watcher(follows_masks=trace.watcher.follows_masks))


def _with_methods_guarded(backend: Backend, module: nn.Module, *graph_and_inputs: Any) -> ModuleGraph:
    layers, others = list(module.modules()), dynamo.traced_modules()
    methods = Methods((*layers, *others), dynamo.traced_code())
    is_covered = set(map(type, others)) <= set(map(type, layers))
    guard_tree.add_guard(methods.are_in_place, CLASSES if is_covered else "normfuse: other classes")
    guard_tree.add_guard(methods.have_their_code, "normfuse: code")
    return backend(module, *graph_and_inputs)


def _compile(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    trace = _trace.get()
    assert trace is not None
    try:
        trace.watcher.add_guards()
        made = trace.backend(graph, inputs)
    except Exception as error:
        trace.failure = error
        raise

    def stop(*_: Any) -> NoReturn:
        """Stands in for the graph, which can run only after it has been bound to a module's weights."""
        frames = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
        raise _Reached(next(code for code in frames if code.co_name.startswith(_NAME)))

    vars(stop)[_GRAPH] = made  # Dynamo's wrapper takes over its attributes.
    return stop


def _obstacle(error: Exception, trace: _Trace) -> Exception:
    """The error to raise for a failed trace: our backend's own if it failed, and else an `Untraceable`."""
    if trace.failure is not None:
        return trace.failure
    cause = first_line(error)
    if "data-dependent" in str(error).lower()[:200] or "data dependent" in cause.lower():
        return Untraceable(_DEPENDS_ON_VALUES)
    return Untraceable(f"torch.compile cannot trace it as one graph ({cause})")


def _release(function: FunctionType) -> None:
    guard_tree.forget_graphs(function.__code__)


def require_same_as_eager(module: nn.Module, graph: fx.Graph) -> None:
    """Refuses what Dynamo is known to trace into another function."""
    if dynamo.draws_python_randoms():
        raise Untraceable("it draws random numbers outside torch")
    # Traced, `nn.TransformerEncoder` leaves its nested-tensor path, which zeroes the padded positions.
    encoders = {str(id(m)) for m in module.modules() if getattr(m, "use_nested_tensor", False)}
    for node in graph.nodes if encoders else ():
        stack = {str(id(module)), *(key.partition("@")[0] for key in node.meta.get("nn_module_stack", {}))}
        if node.op.startswith("call") and stack & encoders and not _is_unmasked_layer(node):
            raise Untraceable("nn.TransformerEncoder treats padding differently when it is traced")


def _is_unmasked_layer(node: fx.Node) -> bool:
    return aten.name_of(node) == "_transformer_encoder_layer_fwd" and node.args[-2] is None

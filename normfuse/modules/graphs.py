"""What the copies of one optimized model share: its graphs, and the record of its calls."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Change, Coverage, GraphOptimizer, GraphRecord
from normfuse.frontends.torch import trees
from normfuse.modules import aten, bound, eager, tracer, weights
from normfuse.modules.aten import Untraceable
from normfuse.modules.boundary import Boundary, require_whole
from normfuse.modules.later import GraphJob
from normfuse.modules.snapshot import InstanceState
from normfuse.modules.traced import CHANGED, FROZEN, Rewriting, Rewritten, TracedGraph
from normfuse.modules.tracer import MISS, Tracer
from normfuse.support import threads
from normfuse.torch_internals import dynamo, guard_tree

NO_NORMS = "it has no norms"
BUSY = "another thread was tracing or folding"
THREADS_RUN = "other threads were running, which a trace would disturb"
NO_MEMORY = "there was too little memory to rewrite its graph"
_MOST_RECORDS = 256
"""The most graph records kept under one name. A server that reloads its weights adds one each time."""
RECORDED = "the example is being recorded"
_declined = ContextVar[str | None]("declined", default=None)
"""Why the enclosing module was not traced for this call. Its children are then not traced either."""


class _NotNow(Exception):
    """This call cannot be traced now, though a later one like it may be. The message says why."""


@dataclass
class Journal:
    """Optimizes a model's graphs and records the outcomes.

    Graphs refer to this object instead of the cache, as their tracers could otherwise never be freed.
    """

    optimizer: GraphOptimizer | None
    """Rewrites and checks one graph. With None, every graph stays as it was traced."""
    target: str | None
    records: dict[str, list[GraphRecord]] = field(default_factory=lambda: defaultdict(list))
    recording: list[tuple[str, Rewriting]] | None = None
    """While the example runs, its graphs are only collected, to be optimized together."""

    def optimize(self, name: str, traced: TracedGraph, args: Sequence[Any]) -> Rewritten | str:
        if self.recording is not None:
            # A conversion to 16 bits measures ranges on every call, so it keeps repeated calls too.
            is_new = all(other.traced is not traced for _, other in self.recording)
            if is_new or (self.optimizer and self.optimizer.is_for_half):
                self.recording.append((name, Rewriting(traced, args)))
            return RECORDED
        with threads.turn(wait=False) as is_free:
            if not is_free:
                return BUSY
            stored = [args[index] for index in traced.weight_names]
            try:
                before, rewriting = weights.write_counts(stored), Rewriting(traced, args)
                changes = self.settle(name, rewriting)
                # A write during the check may have failed a sound rewrite.
                return rewriting.assemble(changes) if weights.write_counts(stored) == before else CHANGED
            except (MemoryError, torch.OutOfMemoryError):  # The call itself needs less, and may well fit.
                return NO_MEMORY

    def settle(self, name: str, rewriting: Rewriting) -> Any:
        """Optimizes one graph, records the outcome, and returns the changes that passed their check."""
        assert self.optimizer is not None
        job = GraphJob(rewriting, self.target)
        del self.records[name][: 1 - _MOST_RECORDS]
        try:
            attempt, verdict = self.optimizer(job)
        except NormfuseError as refusal:  # The user's call must not be refused with it.
            self.records[name].append(GraphRecord((), None, str(refusal)))
            return [Change(flat, flat, (), ()) for flat in rewriting.flats]
        self.records[name].append(GraphRecord(tuple(attempt.remarks), verdict))
        return attempt.model


class Calls:
    """The calls of the module with one name, in the model and in its copies."""

    def __init__(self, name: str, graphs: "GraphCache") -> None:
        self.name, self._graphs = name, graphs
        self.counts = Counter[str | None]()
        """The number of calls for each reason why they ran unoptimized. None counts the optimized ones."""
        self._obstacles: dict[Hashable, dict[int, str]] = {}
        """Why tracing failed, by kind of call and then by `_build_of`, as a quantized copy may differ."""
        self._builds = WeakKeyDictionary[nn.Module, int]()
        self._tracer: Tracer | None = None
        self.has_norms = True
        self._has_a_graph = False
        # An outer `torch.compile` that has given up on a caller would go on to trace normfuse itself.
        self.run_untraced = self.run if graphs.unsupported else torch.compiler.disable(self.run)
        self.is_intercepted = bool if graphs.unsupported else torch_internals.frame_callback

    @property
    def unoptimized(self) -> dict[str, int]:
        return {reason: n for reason, n in dict(self.counts).items() if reason and reason != RECORDED}

    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any, state: InstanceState) -> Any:
        if not self.has_norms:
            reason = NO_NORMS
        elif self._graphs.unsupported:
            reason = self._graphs.unsupported
        elif is_training(module):
            reason = "it is in training mode"
        elif torch.is_grad_enabled() and getattr(next(module.parameters(), None), "requires_grad", False):
            reason = aten.NEEDS_GRADIENTS
        elif torch_internals.has_global_hooks() or torch_internals.in_forward_ad():
            reason = "a global hook or forward-mode autograd watches its layers"
        else:
            try:
                result = self._tracer.run(forward, module, args, kwargs, state) if self._tracer else MISS
            except bound.GraphFailed as failure:
                reason = str(failure)
            else:
                return self._miss(forward, module, args, kwargs, state) if result is MISS else result
        return self._run_own_code(reason, partial(forward, module, *args, **kwargs))

    def _run_own_code(self, reason: str, call: Callable[[], Any]) -> Any:
        if reason != NO_NORMS and torch.jit.is_tracing():
            warn_of_lost_rewrites(
                "torch.jit.trace, and so torch.onnx.export with dynamo=False,", self._graphs
            )
        self.counts[reason] += 1
        if reason not in (BUSY, THREADS_RUN):
            return call()
        token = _declined.set(reason)
        try:
            return call()
        finally:
            _declined.reset(token)

    def _miss(self, forward: Any, module: nn.Module, args: Any, kwargs: Any, state: InstanceState) -> Any:
        kind, own_code = tracer.kind_of_call(args, kwargs), partial(forward, module, *args, **kwargs)
        reason = self._known_obstacle(kind, module) or self._graphs.why_not_trace(self.name, args, kwargs)
        if reason is not None:
            return self._run_own_code(reason, own_code)
        if self._graphs.boundary is not None:
            require_whole(module, self.name)
        try:
            return self._trace(forward, module, args, kwargs, state)()
        except (_NotNow, bound.GraphFailed) as obstacle:
            reason, is_lasting = str(obstacle), False
        except Untraceable as obstacle:
            # A thread that has woken meanwhile may have spoilt the trace, by a change of global state.
            reason, is_lasting = str(obstacle), threads.was_asked() or not threads.others_are_running()
        result = self._run_own_code(reason, own_code)
        # The obstacle is noted only after the call, as one that the model refuses says nothing of others.
        if is_lasting:
            build = self._builds[module] = _build_of(module)
            self._obstacles.setdefault(kind, {})[build] = reason
        return result

    def _trace(
        self, forward: Any, module: nn.Module, args: Any, kwargs: Any, state: InstanceState
    ) -> Callable[[], Any]:
        """Traces a new graph, and returns a function that makes the call through it."""
        if reason := FROZEN if state.is_frozen else _declined.get():
            raise _NotNow(reason)
        # An example function may call the model from a thread of its own, while its caller has the turn.
        is_example = self._graphs.journal.recording is not None
        with threads.turn(wait=False) as is_free:
            if not is_example and not is_free:
                raise _NotNow(BUSY)
            if not is_example and not threads.was_asked() and threads.others_are_running():
                raise _NotNow(THREADS_RUN)
            self._tracer = self._tracer or Tracer(frees_sizes=self._graphs.journal.optimizer is not None)
            return self._tracer.trace(self._backend, forward, module, args, kwargs, state)

    def _known_obstacle(self, kind: Hashable, module: nn.Module) -> str | None:
        if kind not in self._obstacles:
            return None
        if (build := self._builds.get(module)) is None:
            build = self._builds[module] = _build_of(module)
        return self._obstacles[kind].get(build)

    def _backend(self, module: nn.Module, graph: fx.GraphModule, inputs: Sequence[Any]) -> bound.ModuleGraph:
        tracer.require_same_as_eager(module, graph.graph)
        guard_tree.forget_copied_identities()
        inputs = bound.weights_first(graph.graph, inputs)
        layers = layer_names(module, self.name)
        traced = aten.to_aten(graph, inputs, layers, root=self.name, opens_fast_paths=self._graphs.converts)
        # If the guess is wrong, as for a norm over time, the next graph leaves that size free.
        aten.fix_pinned_sizes(traced.graph, guesses_widths=not self._has_a_graph)
        self._has_a_graph = True
        known, names = weight_names(module, self.name), {}
        for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            source = dynamo.source_of(node)
            # What is converted from NumPy has a source that starts with the conversion.
            is_stored = source.startswith(("L['module']", "L['forward']", "G["))
            if is_stored and isinstance(inputs[index], Tensor) and not dynamo.is_number(node):
                names[index] = known.get(id(inputs[index]), "constant")
        rewritable = TracedGraph(traced, names, partial(self._graphs.journal.optimize, self.name))
        return bound.ModuleGraph(
            graph.graph, rewritable, self.counts, can_retry=eager.can_retry(graph.graph, rewritable)
        )


class GraphCache:
    def __init__(
        self, optimizer: GraphOptimizer | None, target: str | None, boundary: Boundary | None = None
    ) -> None:
        """Start with no graphs.

        `boundary` is given only if they are to be rescaled or converted to 16 bits.
        """
        self.journal, self.boundary = Journal(optimizer, target), boundary
        self.calls: dict[str, Calls] = {}
        self._only_shapes: set[Hashable] | None = None
        self._example_shapes: set[Hashable] = set()
        self.unsupported: str | None = None
        try:
            torch_internals.require_live()
        except torch_internals.UnsupportedTorch as error:
            warnings.warn(f"The model runs unoptimized: {error}", stacklevel=1)
            self.unsupported = str(error)

    @property
    def converts(self) -> bool:
        return self.journal.optimizer is not None and self.journal.optimizer.converts

    def calls_of(self, name: str) -> Calls:
        if name not in self.calls:
            self.calls[name] = Calls(name, self)
        return self.calls[name]

    def why_not_trace(self, name: str, args: Any, kwargs: Any) -> str | None:
        watched = torch_internals.dispatch_mode_count() or torch_internals.functorch_is_active()
        if watched or torch.jit.is_tracing():
            return "a tracer, a dispatch mode or a function transform watches its operators"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured"
        if self.journal.recording is not None:
            self._example_shapes.add(_shapes(name, args, kwargs))
        elif self._only_shapes is not None and _shapes(name, args, kwargs) not in self._only_shapes:
            return "it is being checked"
        return None

    @contextmanager
    def recording(self) -> Iterator[list[tuple[str, Rewriting]]]:
        self.journal.recording = []
        try:
            yield self.journal.recording
        finally:
            self.journal.recording = None

    def start_check(self) -> None:
        """Limits tracing to the example's shapes until `end_check`. Others wait for the user's calls."""
        self._only_shapes = self._example_shapes

    def end_check(self) -> None:
        self._only_shapes = None
        for calls in self.calls.values():
            calls.counts.clear()

    def coverage(self) -> list[Coverage]:
        rows = (
            Coverage(name, calls.counts[None], calls.unoptimized, tuple(self.journal.records.get(name, ())))
            for name, calls in self.calls.items()
        )
        return [row for row in rows if row.optimized or row.unoptimized or row.graphs]


def warn_of_lost_rewrites(tool: str, graphs: GraphCache) -> None:
    rescaling = ", nor the rescaling without which it may overflow float16" if graphs.boundary else ""
    warnings.warn(
        f"{tool} sees the original code of this model, and none of normfuse's rewrites{rescaling}. Use "
        "torch.export.export without strict=True, torch.onnx.export with dynamo=True, or result.plain().",
        stacklevel=1,
    )


def layer_names(module: nn.Module, prefix: str) -> Mapping[int, str]:
    return {id(layer): name for name, layer in module.named_modules(prefix=prefix)}


def weight_names(module: nn.Module, prefix: str) -> Mapping[int, str]:
    names: dict[int, str] = {}
    for path, layer in module.named_modules(prefix=prefix):
        own = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        for name, value in (*own, *vars(layer).items()):
            if isinstance(value, Tensor):
                names.setdefault(id(value), f"{path}.{name}".lstrip("."))
    return names


def is_training(module: nn.Module) -> bool:
    """True in training mode. A GraphModule never counts: fx leaves its flag set, and its graph ignores it."""
    return module.training and not isinstance(module, fx.GraphModule)


def _build_of(module: nn.Module) -> int:
    """A hash of the classes of a module's layers and parameters.

    It uses their names, as each parametrized layer and each GraphModule has a class of its own.
    """
    kinds = map(type, (*module.modules(), *module.parameters()))
    return hash(tuple((kind.__module__, kind.__name__) for kind in kinds))


def _shapes(name: str, args: Any, kwargs: Any) -> Hashable:
    return name, *sorted(tuple(item.shape) for item in trees.items((args, kwargs)) if _has_shape(item))


def _has_shape(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.is_nested

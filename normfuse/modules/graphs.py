"""What the copies of one optimized model share: its graphs, and the record of its calls."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from normfuse.modules import aten, bound, eager, tracer
from normfuse.modules.aten import Untraceable
from normfuse.modules.boundary import Boundary, require_whole
from normfuse.modules.later import GraphJob
from normfuse.modules.seal import Sealer
from normfuse.modules.traced import Rewriting, Rewritten, TracedGraph
from normfuse.modules.tracer import MISS, Tracer

NO_NORMS = "it has no norms"


@dataclass
class Journal:
    """Graphs hold this and not the tracers, which could otherwise never be freed."""

    optimizer: GraphOptimizer | None
    """None leaves every graph as it was traced."""
    target: str | None
    records: dict[str, list[GraphRecord]] = field(default_factory=lambda: defaultdict(list))
    recording: list[tuple[str, Rewriting]] | None = None
    """While the example runs, its graphs are only collected, to be optimized together."""

    def optimize(self, name: str, traced: TracedGraph, args: Sequence[Any]) -> Rewritten | None:
        if self.recording is None:
            rewriting = Rewriting(traced, args)
            return rewriting.assemble(self.settle(name, rewriting))
        # Ranges are measured on every call.
        is_new = all(other.traced is not traced for _, other in self.recording)
        if is_new or (self.optimizer and self.optimizer.narrows):
            self.recording.append((name, Rewriting(traced, args)))
        return None

    def settle(self, name: str, rewriting: Rewriting) -> Any:
        """The changes that pass their check."""
        assert self.optimizer is not None
        job = GraphJob(rewriting, self.target)
        try:
            attempt, verdict = self.optimizer(job)
        except NormfuseError as refusal:  # The user's call must not be refused with it.
            self.records[name].append(GraphRecord((), None, str(refusal)))
            return [Change(flat, flat, (), ()) for flat in rewriting.flats]
        self.records[name].append(GraphRecord(tuple(attempt.remarks), verdict))
        return attempt.changes


class Calls:
    """Those of the module with one name."""

    def __init__(self, name: str, graphs: "GraphCache") -> None:
        self.name, self._graphs = name, graphs
        self.optimized, self.unoptimized = 0, Counter[str]()
        self._obstacles: dict[Hashable, dict[int, str]] = {}
        """By the kind of call, and then by the build of the module: a quantized copy has its own."""
        self._builds = WeakKeyDictionary[nn.Module, int]()
        self.tracer: Tracer | None = None
        self.has_norms = True
        # An outer `torch.compile` that has given up on a caller would go on to trace normfuse itself.
        self.run_untraced = self.run if graphs.unsupported else torch.compiler.disable(self.run)
        self.is_intercepted = bool if graphs.unsupported else torch_internals.frame_callback

    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any, sealer: Sealer) -> Any:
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
                result = (
                    MISS if self.tracer is None else self.tracer.run(forward, module, args, kwargs, sealer)
                )
            except bound.GraphFailed as failure:
                reason = str(failure)
            else:
                if result is MISS:
                    return self._miss(forward, module, args, kwargs)
                self.optimized += 1
                return result
        self.unoptimized[reason] += 1
        return forward(module, *args, **kwargs)

    def _miss(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        kind = tracer.kind_of_call(args, kwargs)
        if reason := self._known_obstacle(kind, module) or self._graphs.why_not_trace(
            self.name, args, kwargs
        ):
            self.unoptimized[reason] += 1
            return forward(module, *args, **kwargs)
        if self._graphs.boundary is not None:
            require_whole(module, self.name)
        try:
            self.tracer = self.tracer or Tracer()
            result = self.tracer.trace_and_run(self._backend, forward, module, args, kwargs)
        except (Untraceable, bound.GraphFailed) as obstacle:
            reason, is_lasting = str(obstacle), isinstance(obstacle, Untraceable)
        else:
            self.optimized += 1
            return result
        # Noted only afterwards: a call that the model itself refuses says nothing about others.
        result = forward(module, *args, **kwargs)
        if is_lasting:
            build = self._builds[module] = _build_of(module)
            self._obstacles.setdefault(kind, {})[build] = reason
        self.unoptimized[reason] += 1
        return result

    def _known_obstacle(self, kind: Hashable, module: nn.Module) -> str | None:
        if kind not in self._obstacles:
            return None
        if (build := self._builds.get(module)) is None:
            build = self._builds[module] = _build_of(module)
        return self._obstacles[kind].get(build)

    def _backend(self, module: nn.Module, graph: fx.GraphModule, inputs: Sequence[Any]) -> bound.ModuleGraph:
        tracer.require_same_as_eager(module, graph.graph)
        torch_internals.forget_copied_identities()
        inputs = bound.weights_first(graph.graph, inputs)
        layers = layer_names(module, self.name)
        traced = aten.to_aten(graph, inputs, layers, opens_fast_paths=self._graphs.converts)
        known, names = weight_names(module, self.name), {}
        for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            source = torch_internals.source_of(node)
            # What is converted from NumPy or a Python number has a source that starts with the conversion.
            is_stored = source.startswith(("L['module']", "L['forward']", "G["))
            if is_stored and isinstance(inputs[index], Tensor):
                names[index] = known.get(id(inputs[index]), "constant")
        rewritable = TracedGraph(traced, names, partial(self._graphs.journal.optimize, self.name))
        return bound.ModuleGraph(graph.graph, rewritable, can_retry=eager.can_retry(graph.graph, rewritable))


class GraphCache:
    def __init__(
        self, optimizer: GraphOptimizer | None, target: str | None, boundary: Boundary | None = None
    ) -> None:
        """A model that is rescaled or converted has a `boundary`."""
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
        """Other shapes get their graphs, and their checks, when the user brings them."""
        self._only_shapes = self._example_shapes

    def end_check(self) -> None:
        self._only_shapes = None
        for calls in self.calls.values():
            calls.optimized = 0
            calls.unoptimized.clear()

    def coverage(self) -> list[Coverage]:
        rows = (
            Coverage(
                name, calls.optimized, dict(calls.unoptimized), tuple(self.journal.records.get(name, ()))
            )
            for name, calls in self.calls.items()
        )
        return [row for row in rows if row.optimized or row.unoptimized or row.graphs]

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphCache":
        """Guards look at a module's structure, and weights are known by their values."""
        return self

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return GraphCache, (self.journal.optimizer, self.journal.target, self.boundary)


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
    """fx leaves the flag of a GraphModule set, and its graph does not read it."""
    return module.training and not isinstance(module, fx.GraphModule)


def _build_of(module: nn.Module) -> int:
    """By name, as each parametrized layer and each GraphModule has a class of its own."""
    kinds = map(type, (*module.modules(), *module.parameters()))
    return hash(tuple((kind.__module__, kind.__name__) for kind in kinds))


def _shapes(name: str, args: Any, kwargs: Any) -> Hashable:
    return name, *sorted(tuple(item.shape) for item in trees.items((args, kwargs)) if _has_shape(item))


def _has_shape(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.is_nested

"""One traced graph. The weights that it is called with are the truth, and its rewrites are a cache."""

import operator
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.frontends.job import Attempt, Change, Compile
from normfuse.frontends.torch import probing
from normfuse.frontends.torch.bindings import use_bindings
from normfuse.frontends.torch.exported import example_like
from normfuse.frontends.torch.rewriting import nested_norms, rewrite
from normfuse.modules import pieces, weights
from normfuse.passes.remarks import Outcome, Reason, Remark
from normfuse.passes.spec import KernelSpec

# A weight that is new in so many calls in a row is an input, and folding it would cost more than it saves.
_MOST_CHANGES_IN_A_ROW = 8
_LARGEST_COPIED = 1 << 14
UNDER_AUTOCAST = ("bake", "fold", "merge")
"""The passes that are left out there: new weights are judged for their own type, and not for a narrower."""

lock = threading.RLock()
"""Held while anything is traced or rewritten."""
_numbers = count()

_Choice = tuple[Callable[..., Any], Sequence[int] | None]
"""What to run, and the inputs on whose values that depends. None if it serves only this call."""
_NO_CALL: tuple[Callable[..., Any], Callable[..., bool], _Choice] = (len, lambda _: False, (len, None))


@dataclass(frozen=True)
class Rewritten:
    graph: fx.GraphModule
    """It takes what the traced graph takes, and holds only new weights."""
    read: tuple[int, ...]
    """The inputs whose values it depends on."""


@dataclass
class _Cached:
    read: tuple[int, ...]
    digests: list[bytes]
    unwatched: list[int]
    run: Callable[..., Any]
    users: list[list[weakref.ref[weights.Contents]]] = field(default_factory=list)
    """The storages of each copy of the model that has these values."""


class TracedGraph:
    def __init__(
        self,
        module: fx.GraphModule,
        weight_names: Mapping[int, str],
        optimize: Callable[["TracedGraph", Sequence[Any]], Rewritten | None],
        finish: Callable[[fx.GraphModule], Callable[..., Any]] | None = None,
    ) -> None:
        """`weight_names` names the inputs that may be folded. `finish` makes a rewritten graph callable."""
        self.module, self._optimize, self._finish = module, optimize, finish or executable
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.pieces = pieces.cut(module.graph, torch_internals.any_autocast_enabled())
        self.written = pieces.overwritten(module.graph)
        self.overwritten = [index for index, node in enumerate(self.inputs) if node in self.written]
        self.weight_names = {i: name for i, name in weight_names.items() if i not in self.overwritten}
        self.wants_kernel: Callable[[str, KernelSpec], bool] = lambda *_: True
        self._all_weights = list(self.weight_names)
        self._cache: list[_Cached] = []
        self.changes = Counter[int]()
        """For each weight, how many of the latest calls in a row have found it changed."""
        self.epoch = 0
        """Grows when a rewrite is kept, which may replace another."""
        self._last = _NO_CALL

    def __call__(self, *args: Any) -> Any:
        return self.rewritten_for(args)[0](*args)

    def rewritten_for(self, args: Sequence[Any]) -> _Choice:
        pick, unchanged, choice = self._last
        if not unchanged(pick(args)):
            with lock:
                return self._look_up(args)
        self.changes.clear()
        return choice

    def keep(self, rewritten: Rewritten, args: Sequence[Any]) -> None:
        """From now on, `rewritten` runs where the weights have the values that they have in `args`."""
        digests = [weights.fingerprint(args[index])[0] for index in rewritten.read]
        unwatched = self.unwatched(args)
        self._cache = [each for each in self._cache if _is_in_use(each) and not _fits(each, args, unwatched)]
        storages = [weakref.ref(weights.fingerprint(args[index])[1]) for index in rewritten.read]
        run = self._finish(rewritten.graph)
        self._cache.append(_Cached(rewritten.read, digests, unwatched, run, [storages]))
        self._last, self.epoch = _NO_CALL, self.epoch + 1

    def unwatched(self, args: Sequence[Any]) -> list[int]:
        """The weights that could change unnoticed, which are not folded."""
        return [index for index in self._all_weights if not weights.can_watch(args[index])]

    def _look_up(self, args: Sequence[Any]) -> _Choice:
        unwatched = self.unwatched(args)
        cached = next((each for each in self._cache if _fits(each, args, unwatched)), None)
        if cached is not None:
            self.changes.clear()
        else:
            self._count_changes(args, unwatched)
            if (rewritten := self._optimize(self, args)) is None:
                return self.module.forward, None
            self.keep(rewritten, args)
            cached = self._cache[-1]
        read = (*cached.read, *unwatched[:1])  # With one of those, a copy that can fold more looks again.
        pick: Any = operator.itemgetter(*read) if len(read) > 1 else lambda args: [args[i] for i in read]
        storages = [weakref.ref(weights.fingerprint(args[index])[1]) for index in cached.read]
        cached.users = [storages, *(user for user in cached.users if _is_alive(user) and user != storages)]
        self._last = (pick, weights.unchanged_since_now(pick(args)), (cached.run, read))
        return cached.run, read

    def _count_changes(self, args: Sequence[Any], unwatched: list[int]) -> None:
        for cached in self._cache[-1:]:
            for index, digest in zip(cached.read, cached.digests, strict=True):
                self.changes[index] += (
                    index not in unwatched and weights.fingerprint(args[index])[0] != digest
                )
                if self.changes[index] >= _MOST_CHANGES_IN_A_ROW:
                    self.weight_names.pop(index, None)


def _fits(cached: _Cached, args: Sequence[Any], unwatched: list[int]) -> bool:
    digests = (weights.fingerprint(args[index])[0] for index in cached.read)
    return unwatched == cached.unwatched and list(digests) == cached.digests


def _is_alive(storages: list[weakref.ref[weights.Contents]]) -> bool:
    return all(storage() is not None for storage in storages)


def _is_in_use(cached: _Cached) -> bool:
    return any(map(_is_alive, cached.users))


def executable(module: fx.GraphModule) -> Callable[..., Any]:
    """A function with its weights bound as arguments: `Module.__getattr__` takes a microsecond each."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    held = {f"_held_{node.name}": node for node in module.graph.find_nodes(op="get_attr")}
    for name, node in held.items():
        copies[node] = graph.placeholder(name)
    graph.output(graph.graph_copy(module.graph, copies))
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        # Hook-based weight norm stores its result in the layer on every call. That copy can wait for a write.
        if node.args[0].target in held and len(node.args) == 1 and not node.kwargs and _is_result(node):
            node.target = torch_internals.lazy_clone
    use_bindings(graph)
    values = (operator.attrgetter(str(node.target))(module) for node in held.values())
    return partial(fx.GraphModule(nn.Module(), graph).forward, *values)


def _is_result(node: fx.Node) -> bool:
    return all(user.op == "output" or user.target is torch.ops.aten.contiguous.default for user in node.users)


class Rewriting:
    """A traced graph with the values of one call, which can be rewritten any number of times."""

    def __init__(
        self, traced: TracedGraph, args: Sequence[Any], *, is_real: bool = True, is_checked: bool = True
    ) -> None:
        """Unless `is_real`, only the weights among `args` have data. Only a check needs inputs."""
        self.traced, self.args, self.is_real = traced, args, is_real
        self.autocast = probing.current_autocast()
        self._label = f"{next(_numbers)}."
        self._unwatched = traced.unwatched(args) if is_real else []
        self._names = {i: name for i, name in traced.weight_names.items() if i not in self._unwatched}
        examples = self._examples() if is_checked else [lambda _: None] * len(traced.pieces)
        with probing.neutral_modes():
            self._weights = self._named_weights()
            self.flats = [piece.flat(self._weights) for piece in traced.pieces]
            self.inputs = [
                tuple(_plain(example(node)) for node in piece.inputs if node not in self._weights)
                for piece, example in zip(traced.pieces, examples, strict=True)
            ]
        self._read: set[int] = set()
        self._narrowed: list[fx.GraphModule] = []

    @property
    def device(self) -> str:
        devices = [value.device.type for value in self.args if isinstance(value, Tensor)]
        return next((device for device in devices if device != "cpu"), "cpu")

    def attempt(self, target: str, compile_: Compile) -> Attempt:
        """Its model is the list of changes, for `assemble` or `splice_into`."""
        remarks, notes, changes = list(nested_norms(self.traced.module)), [], []
        for number, (piece, flat, inputs) in enumerate(
            zip(self.traced.pieces, self._narrowed or self.flats, self.inputs, strict=True)
        ):
            label, skip = f"{self._label}{number}/", UNDER_AUTOCAST if piece.under_autocast else ()
            with probing.neutral_modes(), weights.noting_reads(self._read):
                after, compiled = rewrite(flat, target, compile_, label, skip, self.traced.wants_kernel)
            remarks += map(_for_autocast, compiled.remarks) if skip else compiled.remarks
            notes += compiled.notes
            changes.append(Change(flat, after, compiled.regions, inputs))
        return Attempt(
            changes, list(map(_for_unwatched, remarks)) if self._unwatched else remarks, notes, changes
        )

    def start_from(self, narrowed: list[fx.GraphModule]) -> None:
        """Later attempts rewrite these rescaled graphs, whose ranges depend on every weight."""
        self._narrowed = narrowed
        self._read.update(id(tensor) for _, tensor in self._weights.values())

    def assemble(self, changes: Sequence[Change]) -> Rewritten:
        graph, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.output(graph.graph_copy(self.traced.module.graph, nodes))
        root = fx.GraphModule(self.traced.module, graph)
        self.splice_into(root, nodes, changes)
        for node in graph.find_nodes(op="get_attr"):
            if not node.users:
                graph.erase_node(node)
        inputs = enumerate(self.traced.inputs)
        read = (i for i, node in inputs if node in self._weights and id(self._weights[node][1]) in self._read)
        return Rewritten(fx.GraphModule(root, graph), tuple(read))

    @probing.neutral_modes()
    def splice_into(self, root: nn.Module, nodes: dict[fx.Node, fx.Node], changes: Sequence[Change]) -> None:
        """Rewrites the graph in which `nodes` has the traced graph's. `root` gets the new weights."""
        graph = next(iter(nodes.values())).graph
        sources = {name: node for node, (name, _) in self._weights.items()}

        def attribute(after: fx.GraphModule, node: fx.Node) -> fx.Node:
            name = str(node.target)
            tensor = getattr(after, name)
            if name in sources:
                # A kernel's access would count as a write, so it gets a copy of a weight that is watched.
                if not self.is_real or id(tensor) not in self._read or tensor.numel() > _LARGEST_COPIED:
                    return nodes[sources[name]]
                tensor = tensor.clone()
            name = next(free for n in count() if not hasattr(root, free := f"{name}_{n}"))
            root.register_buffer(name, weights.shared(tensor))
            return graph.create_node("get_attr", name)

        for piece, change in zip(self.traced.pieces, changes, strict=True):
            if change.regions or change.before in self._narrowed:
                lowered = piece.lowered(change.before, change.after, is_exported=not self.is_real)
                pieces.splice(piece, lowered, nodes, partial(attribute, change.after))

    def _named_weights(self) -> dict[fx.Node, tuple[str, Tensor]]:
        traced = self.traced
        found = {traced.inputs[index]: (name, self.args[index]) for index, name in self._names.items()}
        for node in traced.module.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(str(node.target))(traced.module)
            if isinstance(value, Tensor) and node not in traced.written:
                found[node] = ("constant", value)
        uses = Counter[str]()
        named = {}
        for node, (name, tensor) in found.items():
            stem = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
            named[node] = (
                f"{stem}_{uses[stem]}_",
                weights.to_read(tensor),
            )
            uses[stem] += 1
        return named

    def _examples(self) -> list[Callable[[fx.Node], Any]]:
        """For each piece, what its inputs hold when it starts."""
        traced = self.traced
        if not self.is_real:
            return [lambda node: example_like(node.meta.get("val"))] * len(traced.pieces)
        args = [arg.clone() if index in traced.overwritten else arg for index, arg in enumerate(self.args)]
        kept = {traced.inputs[index] for index in self._names}
        recorder = _PieceInputs(traced, kept)
        with probing.untouched_generators():
            recorder.run(*args)
        return [found.__getitem__ for found in recorder.found]


class _PieceInputs(fx.Interpreter):
    def __init__(self, traced: TracedGraph, weights: set[fx.Node]) -> None:
        super().__init__(traced.module)
        self._starts = {piece.nodes[0]: piece for piece in traced.pieces}
        self._weights, self.extra_traceback = weights, False
        self.found: list[dict[fx.Node, Any]] = []

    def run_node(self, n: fx.Node) -> Any:
        if n in self._starts:
            inputs = (node for node in self._starts[n].inputs if node not in self._weights)
            self.found.append({node: _plain(self._value(node)) for node in inputs})
        return super().run_node(n)

    def _value(self, node: fx.Node) -> Any:
        return self.fetch_attr(str(node.target)) if node.op == "get_attr" else self.env[node]


def _for_autocast(remark: Remark) -> Remark:
    if remark.reason is not Reason.SKIPPED or remark.blocker:
        return remark
    return replace(remark, reason=Reason.PRECISION, detail="new weights could lose accuracy under autocast")


def _for_unwatched(remark: Remark) -> Remark:
    if remark.outcome not in (Outcome.KEPT, Outcome.FUSED):
        return remark
    cause = "weights in shared or mapped memory are not folded, as a write to them would go unnoticed"
    return replace(remark, detail="; ".join(filter(None, (remark.detail, cause))))


def _plain(value: Any) -> Any:
    """A copy, which is no inference tensor outside inference mode."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value

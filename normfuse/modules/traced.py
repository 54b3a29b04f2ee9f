"""One traced graph, and a cache of its rewrites that follows the weights which it is called with."""

import operator
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.frontends.job import Attempt, Change, Compile
from normfuse.frontends.torch import probing
from normfuse.frontends.torch.bindings import executable
from normfuse.frontends.torch.exported import example_like
from normfuse.frontends.torch.rewriting import nested_norms, rewrite
from normfuse.frontends.torch.strides import Order, memory_order
from normfuse.frontends.torch.write_target import Consumer
from normfuse.modules import pieces, weights
from normfuse.passes.remarks import Outcome, Reason, Remark

_MOST_FOLDS_IN_A_ROW = 8
"""Weights that are new in so many calls in a row are treated as inputs, until a call finds them unchanged."""
_LARGEST_COPIED = 1 << 14
UNDER_AUTOCAST = ("bake", "fold", "merge")
"""The passes that are skipped under autocast, as new weights are judged only in their own dtype."""

CHANGED = "its weights changed while they were folded"
FROZEN = "the model is frozen"
_numbers = count()


@dataclass(frozen=True)
class Rewritten:
    graph: fx.GraphModule
    """The rewritten graph. It has the traced graph's inputs, and holds only the new weights."""
    digests: Mapping[int, bytes]
    """The hash of each weight that the rewrite was computed from, by input index."""
    skipped: frozenset[int]
    """The input indices of the weights that were not available for folding."""


@dataclass(frozen=True)
class Choice:
    """The function that a call runs, with a quick test of whether later calls can run it too."""

    run: Callable[..., Any]
    holds: Callable[[Sequence[Any]], bool] = lambda _: False
    """True if `run` is also valid for a call with these arguments."""
    reason: str | None = None
    """Why `run` is the unoptimized graph, or None if it is a rewrite."""


_NO_CHOICE = Choice(len)
"""A placeholder whose `holds` is never true."""


class TracedGraph:
    def __init__(
        self,
        module: fx.GraphModule,
        weight_names: Mapping[int, str],
        optimize: Callable[["TracedGraph", Sequence[Any]], Rewritten | str],
        finish: Callable[[fx.GraphModule], Callable[..., Any]] | None = None,
    ) -> None:
        """Wrap a traced graph. `weight_names` names the inputs that may be folded, by position.

        `optimize` rewrites the graph for the arguments of a call, or gives the reason why it does not now.
        `finish` makes a rewritten graph callable.
        """
        self.module, self._optimize = module, optimize
        self._finish = finish or partial(executable, share=weights.shared_result)
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.pieces = pieces.cut(module.graph, torch_internals.any_autocast_enabled())
        self.written = pieces.overwritten(module.graph)
        tensors = {i: node for i, node in enumerate(self.inputs) if isinstance(node.meta.get("val"), Tensor)}
        self.overwritten = [index for index, node in tensors.items() if node in self.written]
        self.weight_names = {i: name for i, name in weight_names.items() if i not in self.overwritten}
        self.layers_with_weights = {name.rpartition(".")[0] for name in weight_names.values()}
        self.consumer = Consumer.MODULE
        self.rewrites: dict[tuple[weakref.ref[Any], ...], tuple[Rewritten, Callable[..., Any]]] = {}
        """The rewrite for each copy of the model, keyed by its weights' storages. Equal copies share one."""
        self._latest, self._folds_in_a_row = _NO_CHOICE, 0
        self._restless = frozenset[int]()
        self._restless_watch: weights.Watch | None = None

    def __call__(self, *args: Any) -> Any:
        return self.choose(args).run(*args)

    def choose(self, args: Sequence[Any], previous: Choice | None = None, *, may_fold: bool = True) -> Choice:
        """The rewrite for the weights among `args`. `previous` is what the same caller got last time."""
        choice = previous or self._latest
        is_valid = (choice.reason is None or not may_fold) and choice.holds(args)
        if is_valid or (choice := self._look_up(args, wants_all=may_fold)).reason is None:
            self._folds_in_a_row = 0
            return choice
        if not may_fold:
            return self._unfolded(args)
        if self._folds_in_a_row >= _MOST_FOLDS_IN_A_ROW:
            self._restless, self._restless_watch = self._restless | self._changed(args), None
        rewritten = self._optimize(self, args)
        if isinstance(rewritten, str):
            return replace(choice, reason=rewritten)
        self._folds_in_a_row += 1
        self.rewrites.pop((), None)
        self._keep(*self._finished(rewritten), args)
        return self._look_up(args)

    def start_with(self, rewritten: Rewritten) -> None:
        """Replaces all rewrites with this one, which is kept for any copy to use until the next fold."""
        self.rewrites, self._latest = {(): self._finished(rewritten)}, _NO_CHOICE

    def forget_copies(self) -> None:
        """Forgets the model copies that a check made, which would keep the first rewrite alive."""
        if () in self.rewrites:
            self.rewrites, self._latest = {(): self.rewrites[()]}, _NO_CHOICE

    def skipped(self, args: Sequence[Any]) -> frozenset[int]:
        """The weights that are not folded, because they change in every call or could change unnoticed."""
        return self._restless | {index for index in self.weight_names if not weights.can_watch(args[index])}

    def _finished(self, rewritten: Rewritten) -> tuple[Rewritten, Callable[..., Any]]:
        """Makes a rewrite callable, and drops its graph, which still holds the sources of packed weights."""
        return replace(rewritten, graph=self.module), self._finish(rewritten.graph)

    def _look_up(self, args: Sequence[Any], *, wants_all: bool = True) -> Choice:
        """Finds a rewrite that was made from weights with the same values as those in `args`.

        With `wants_all`, a rewrite is passed over if it skipped a weight that can now be folded.
        """
        skipped = self.skipped(args)
        for rewritten, run in {id(run): (each, run) for each, run in list(self.rewrites.values())}.values():
            left_out = rewritten.skipped if wants_all else frozenset()
            if left_out <= skipped and skipped.isdisjoint(rewritten.digests):
                watch = weights.Watch(read := weights.picker(rewritten.digests)(args))
                if watch.digests(read) == list(rewritten.digests.values()):
                    self._keep(rewritten, run, args)
                    choice = self._latest = Choice(run, self._test_of(rewritten, watch, left_out))
                    return choice
        return Choice(self.module.forward, reason=CHANGED)

    def _unfolded(self, args: Sequence[Any]) -> Choice:
        """The traced graph, until a weight changes. A search in each call is slower than eager mode."""
        pick = weights.picker({index for each, _ in list(self.rewrites.values()) for index in each.digests})
        watch = weights.Watch(pick(args))
        choice = self._latest = Choice(self.module.forward, lambda args: watch.holds(pick(args)), FROZEN)
        return choice

    def _test_of(
        self, rewritten: Rewritten, watch: weights.Watch, skipped: frozenset[int]
    ) -> Callable[[Sequence[Any]], bool]:
        pick = weights.picker(rewritten.digests)
        if not skipped:
            return lambda args: watch.holds(pick(args))
        return lambda args: watch.holds(pick(args)) and not self._can_fold_more(skipped, args)

    def _can_fold_more(self, skipped: frozenset[int], args: Sequence[Any]) -> bool:
        if restless := [args[index] for index in self._restless]:
            watch, self._restless_watch = self._restless_watch, weights.Watch(restless)
            if watch is not None and watch.holds(restless):
                self._restless = frozenset()
        others = skipped - self._restless
        return bool(others) and weights.can_watch(args[min(others)])

    def _changed(self, args: Sequence[Any]) -> set[int]:
        rewrites = self.rewrites.copy()  # Other threads add to it.
        latest = rewrites.get(self._storages(args)) or next(reversed(rewrites.values()), None)
        digests = latest[0].digests if latest else {}
        return {index for index, digest in digests.items() if weights.digest(args[index]) != digest}

    def _keep(self, rewritten: Rewritten, run: Callable[..., Any], args: Sequence[Any]) -> None:
        self.rewrites[self._storages(args)] = rewritten, run
        for storages in list(self.rewrites):
            if any(storage() is None for storage in storages):
                self.rewrites.pop(storages, None)

    def _storages(self, args: Sequence[Any]) -> tuple[weakref.ref[Any], ...]:
        return tuple(weakref.ref(args[index].untyped_storage()) for index in self.weight_names)


class Rewriting:
    """A traced graph with the values of one call, which can be rewritten any number of times."""

    def __init__(
        self, traced: TracedGraph, args: Sequence[Any], *, is_real: bool = True, is_checked: bool = True
    ) -> None:
        """Prepare the graph's pieces to be rewritten for `args`.

        If `is_real` is false, only the weights in `args` have data. `is_checked` records example inputs.
        """
        self.traced, self.args, self.is_real = traced, args, is_real
        self.autocast = probing.current_autocast()
        self._label = f"{next(_numbers)}."
        self._skipped = traced.skipped(args) if is_real else frozenset()
        self._names = {i: name for i, name in traced.weight_names.items() if i not in self._skipped}
        self._orders: dict[str, Order] = {}
        examples = self._examples() if is_checked else [lambda _: None] * len(traced.pieces)
        with probing.neutral_modes():
            self._weights = self._named_weights()
            self.flats = [piece.flat(self._weights) for piece in traced.pieces]
            self.inputs = [
                tuple(_plain(example(node)) for node in piece.inputs if node not in self._weights)
                for piece, example in zip(traced.pieces, examples, strict=True)
            ]
        self._reads = weights.CopyOnRead(tensor for _, tensor in self._weights.values())
        self._is_converted = False

    @property
    def device(self) -> str:
        devices = [value.device.type for value in self.args if isinstance(value, Tensor)]
        return next((device for device in devices if device != "cpu"), "cpu")

    def attempt(self, target: str, compile_: Compile) -> Attempt:
        """Runs the passes on each piece. The attempt's `model` is the list of changes, for `assemble`."""
        remarks, notes, changes = list(nested_norms(self.traced.module)), [], []
        for number, (piece, flat, inputs) in enumerate(
            zip(self.traced.pieces, self.flats, self.inputs, strict=True)
        ):
            label, skip = self.label_of(number), UNDER_AUTOCAST if piece.under_autocast else ()
            with probing.neutral_modes(), self._reads:
                after, compiled = rewrite(flat, target, compile_, label, skip, self.traced.consumer)
            remarks += map(_for_autocast, compiled.remarks) if skip else compiled.remarks
            notes += compiled.notes
            changes.append(Change(flat, after, compiled.regions, inputs))
        return Attempt(
            changes, list(map(_for_skipped, remarks)) if self._skipped else remarks, notes, changes
        )

    def label_of(self, piece: int) -> str:
        return f"{self._label}{piece}/"

    def start_conversion(self) -> None:
        """Prepares for rescaled attempts. Their ranges depend on every weight, so all count as read."""
        self._is_converted = True
        self._reads.read(tensor for _, tensor in self._weights.values())

    def arguments_as_read(self) -> list[Any]:
        """The call's arguments, with each weight as the passes have seen it."""
        inputs = zip(self.traced.inputs, self.args, strict=True)
        return [self._weights[node][1] if node in self._weights else arg for node, arg in inputs]

    def assemble(self, changes: Sequence[Change]) -> Rewritten:
        graph, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.output(graph.graph_copy(self.traced.module.graph, nodes))
        root = fx.GraphModule(self.traced.module, graph)
        self.splice_into(root, nodes, changes)
        for node in graph.find_nodes(op="get_attr"):
            if not node.users:
                graph.erase_node(node)
        seen = self.arguments_as_read()
        digests = {i: weights.digest(seen[i]) for i in self._names if self._reads.was_read(seen[i])}
        return Rewritten(fx.GraphModule(root, graph), digests, self._skipped)

    @probing.neutral_modes()
    def splice_into(self, root: nn.Module, nodes: dict[fx.Node, fx.Node], changes: Sequence[Change]) -> None:
        """Applies `changes` to a copy of the traced graph, and registers the new weights on `root`.

        `nodes` maps each node of the traced graph to its counterpart in the copy.
        """
        graph = next(iter(nodes.values())).graph
        sources = {name: node for node, (name, _) in self._weights.items()}

        def attribute(after: fx.GraphModule, node: fx.Node) -> fx.Node:
            name = str(node.target)
            tensor = getattr(after, name)
            if name in sources:
                # A kernel's access would count as a write, so it gets a copy of a weight that is watched.
                if not self.is_real or not self._reads.was_read(tensor) or tensor.numel() > _LARGEST_COPIED:
                    return nodes[sources[name]]
                tensor = tensor.clone()
            name = next(free for n in count() if not hasattr(root, free := f"{name}_{n}"))
            root.register_buffer(name, weights.shared(tensor))
            return graph.create_node("get_attr", name)

        is_exported = not self.is_real and self.traced.consumer is not Consumer.INDUCTOR
        for piece, change in zip(self.traced.pieces, changes, strict=True):
            if change.regions or self._is_converted:
                lowered = piece.lowered(change.before, change.after, self._orders, is_exported=is_exported)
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
            named[node] = (f"{stem}_{uses[stem]}_", tensor.detach())
            uses[stem] += 1
        return named

    def _examples(self) -> list[Callable[[fx.Node], Any]]:
        """For each piece, a function that gives the value of an input node when the piece starts."""
        traced = self.traced
        if not self.is_real:
            return [lambda node: example_like(node.meta.get("val"))] * len(traced.pieces)
        args = [arg.clone() if index in traced.overwritten else arg for index, arg in enumerate(self.args)]
        kept = {traced.inputs[index] for index in self._names}
        recorder = _PieceInputs(traced, kept)
        with probing.untouched_generators():
            recorder.run(*args)
        self._orders = recorder.orders
        return [found.__getitem__ for found in recorder.found]


class _PieceInputs(fx.Interpreter):
    def __init__(self, traced: TracedGraph, weights: set[fx.Node]) -> None:
        super().__init__(traced.module)
        self._starts = {piece.nodes[0]: piece for piece in traced.pieces}
        self._weights, self.extra_traceback = weights, False
        self.found: list[dict[fx.Node, Any]] = []
        self.orders: dict[str, Order] = {}
        """The real memory order of each value whose fake tensor has a different one, by node name."""

    def run_node(self, n: fx.Node) -> Any:
        if n in self._starts:
            inputs = (node for node in self._starts[n].inputs if node not in self._weights)
            self.found.append({node: _plain(self._value(node)) for node in inputs})
        result = super().run_node(n)
        if (order := memory_order(result)) and order != memory_order(n.meta.get("val")):
            self.orders[n.name] = order
        return result

    def _value(self, node: fx.Node) -> Any:
        return self.fetch_attr(str(node.target)) if node.op == "get_attr" else self.env[node]


def _for_autocast(remark: Remark) -> Remark:
    if remark.reason is not Reason.SKIPPED or remark.blocker:
        return remark
    return replace(remark, reason=Reason.PRECISION, detail="new weights could lose accuracy under autocast")


def _for_skipped(remark: Remark) -> Remark:
    if remark.outcome not in (Outcome.KEPT, Outcome.FUSED):
        return remark
    cause = "weights are not folded if they change in each call, or lie in NumPy's, shared or mapped memory"
    return replace(remark, detail="; ".join(filter(None, (remark.detail, cause))))


def _plain(value: Any) -> Any:
    """Copies a tensor. Outside inference mode, the copy of an inference tensor is an ordinary one."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value

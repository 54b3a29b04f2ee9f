"""The passes, in order."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import numpy as np

from normfuse.passes.bake import bake
from normfuse.passes.committer import Committer
from normfuse.passes.fold import rules as fold
from normfuse.passes.fold.spread import Allowance
from normfuse.passes.fuse import drop_unread_sum, fuse
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.merge import merge_branches
from normfuse.passes.notes import sentences
from normfuse.passes.recognize import activations, affines, norms, resemblance, surroundings
from normfuse.passes.regions import Region, changed_regions
from normfuse.passes.remarks import Remark
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial
from normfuse.passes.unbiased import correct_outside

PASSES = ("bake", "fold", "merge", "fuse")
_MOST_ROUNDS = 8
STAGES = ("read", "bake", "recognize", "fold", "merge", "fuse")
"""Where the graph can be looked at. Fold and merge run together, so they show the same one."""

Observer = Callable[[str, str, Graph, Sequence[Node]], None]
"""Takes a graph's label, the stage that has just ended, the graph and its nodes in order."""
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show every graph that is compiled in this block to `observer`, after each stage."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


@dataclass(frozen=True)
class Compiled:
    nodes: list[Node]
    """What the frontend is to write, in order. Nodes that are not among the graph's original ones are new."""
    remarks: list[Remark]
    regions: list[Region]
    notes: list[str]


def compile_graph(
    graph: Graph,
    target: Target,
    label: str = "",
    *,
    skip: Collection[str] = (),
    dropped: Collection[str] = (),
    ready_for: str | None = None,
    trials: Mapping[str, KernelTrial] | None = None,
) -> Compiled:
    """Run all passes, without the rewrites whose keys are `dropped`. `label` tells a model's graphs apart.

    `ready_for` names a later step that no rewrite may harm.
    `trials` holds what is known of the kernels, by their sites.
    """
    committer = Committer(graph, label, skip, dropped, ready_for)

    def ended(stage: str, nodes: Sequence[Node] = ()) -> None:
        for observer in _observers.get():
            observer(label, stage, graph, nodes or graph.live())

    # Guards look at the results of arithmetic that may overflow or divide by zero.
    with np.errstate(all="ignore"):
        ended("read", graph.original)
        committer.sweep("bake", bake)
        ended("bake")
        _recognize(committer, target)
        ended("recognize")
        _fold_and_merge(committer, target)
        ended("fold")
        ended("merge")
        committer.sweep("fuse", partial(correct_outside, target=target))
        _widen_norms(committer, target)
        if (
            committer.sweep("fuse", partial(fuse, target=target, label=label, trials=trials or {}))
            and target.has_kernel
        ):
            graph.prune()
            committer.sweep("fuse", drop_unread_sum)
    nodes = graph.settle() if committer.made_by else list(graph.original)
    ended("fuse", nodes)
    regions = changed_regions(graph.original, nodes, committer.made_by)
    return Compiled(nodes, committer.remarks(), regions, list(sentences(committer.notes)))


def _recognize(committer: Committer, target: Target) -> None:
    sweep = partial(committer.sweep, "recognize")
    sweep(norms.native_norm)
    for rule in (
        activations.spelled_activation,
        norms.spelled_norm,
        resemblance.other_norm,
        affines.layer_bias,
        affines.affine_chain,
    ):
        sweep(rule)
    _widen_norms(committer, target.portable)


def _widen_norms(committer: Committer, target: Target) -> None:
    """What only a kernel could write takes in no more maps, so that waits until they have folded."""
    rules = (surroundings.gain_and_bias, surroundings.between_reshapes, surroundings.between_casts)
    for _ in range(_MOST_ROUNDS):
        if not sum(committer.sweep("recognize", partial(rule, target=target)) for rule in rules):
            break


def _fold_and_merge(committer: Committer, target: Target) -> None:
    allowance = Allowance(shared=10_000 + 2 * len(committer.graph))
    fold_affine = partial(fold.fold_affine, target=target, allowance=allowance)
    fold_own_map = partial(fold.fold_own_map, target=target, allowance=allowance)
    for _ in range(_MOST_ROUNDS):
        # Last map first: each stops at the one before it, where the other order would redo earlier work.
        changed = committer.sweep("fold", fold.hoist_over_concat)
        changed |= committer.sweep("fold", fold_affine, reverse=True)
        changed |= committer.sweep("merge", merge_branches)
        changed |= committer.sweep("fold", fold_own_map)
        changed |= committer.sweep("fold", partial(fold.drop_cancelled_bias, target=target))
        if not changed and not (committer.made_by and committer.graph.prune()):
            break
        _widen_norms(committer, target.portable)
    committer.sweep("fold", fold.drop_round_trip)

"""The pass pipeline: which rules run on a graph, and in what order."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normfuse.passes.bake import bake
from normfuse.passes.committer import Committer, skips
from normfuse.passes.fold import rules as fold
from normfuse.passes.fuse import calls, convolutions, rotary
from normfuse.passes.fuse import rules as fuse
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.layout import has_convolutions, in_channels_last
from normfuse.passes.legalize import legalize
from normfuse.passes.merge import merge_branches
from normfuse.passes.notes import sentences
from normfuse.passes.precision.convert import CONVERT, RESCALE, ConvertedGraph, Precision, rescale_and_convert
from normfuse.passes.precision.outliers import ROTATE, Int8Step, Recipe, Remedy, spread_outliers
from normfuse.passes.recognize import activations, affines, look_alikes, norms, response, surroundings
from normfuse.passes.regions import Region, changed_regions
from normfuse.passes.remarks import Remark
from normfuse.passes.target import Target
from normfuse.passes.trials import Trials, site_of
from normfuse.passes.unbiased import correct_outside
from normfuse.passes.worklist import Rule, Worklist, run_once

PASSES = ("bake", "fold", "merge", "fuse", "layout")
STAGES = (
    "read",
    "bake",
    "recognize",
    "fold",
    "merge",
    ROTATE,
    RESCALE,
    CONVERT,
    "fuse",
    "legalize",
    "layout",
)
"""The stages after which the graph can be inspected.

Fold and merge run together, as do rescale and convert.
"""

Observer = Callable[[str, str, Graph, Sequence[Node]], None]
"""A callback that takes a graph's label, the stage that has just ended, the graph and its nodes in order."""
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
    """The nodes for the frontend to write, in order. Any that is not in `graph.original` is new."""
    remarks: list[Remark]
    regions: list[Region]
    notes: list[str]
    offers_layout: bool = False
    """True if the layout pass could change the graph. It does so only after a successful timing trial."""
    converted: ConvertedGraph | None = None
    int8_steps: Sequence[Int8Step] = ()
    unchecked: Sequence[str] = ()
    """The keys of the rewrites that only the check of the whole model covers."""


def compile_graph(
    graph: Graph,
    target: Target,
    label: str = "",
    *,
    skip: Collection[str] = (),
    dropped: Collection[str] = (),
    ready_for: str | None = None,
    trials: Trials | None = None,
    precision: Precision | None = None,
    recipe: Recipe | None = None,
) -> Compiled:
    """Run all passes, without the rewrites whose keys are `dropped`. `label` tells a model's graphs apart.

    `ready_for` names a later step that no rewrite may harm.
    A `recipe` says how to spread outliers for int8.
    `trials` holds what is known of kernels and whole passes, by their sites.
    With a `precision`, the regions of a conversion or a kernel target start from the converted graph.
    """
    committer = Committer(graph, label, skip, dropped, ready_for, None if precision else trials)
    before: Sequence[Node] = graph.original
    regions, converted = list[Region](), None

    def ended(stage: str, nodes: Sequence[Node] = ()) -> None:
        for observer in _observers.get():
            observer(label, stage, graph, nodes or graph.live())

    # Guards inspect the results of arithmetic that may overflow or divide by zero, so NumPy must not warn.
    with np.errstate(all="ignore"):
        ended("read", graph.original)
        run_once(committer, Rule("bake", bake))
        ended("bake")
        _recognize(committer, target.portable)
        ended("recognize")
        _fold_and_merge(committer, target.portable if precision else target)
        ended("fold")
        ended("merge")
        int8_steps = spread_outliers(committer, target.portable, recipe) if recipe else []
        ended(ROTATE)
        if precision:
            # Ranges are measured on standard operators, which run anywhere.
            _fuse(committer, target.portable, label, {}, skip)
            if not precision.dtype and not target.has_kernel:
                regions = changed_regions(before, graph.expanded(), committer.made_by)
            converted = rescale_and_convert(committer, target.portable, precision, label)
            before = graph.expanded()
            committer.resume(trials or {})
        ended(RESCALE)
        ended(CONVERT)
        if precision and target.has_kernel:
            _recognize(committer, target.portable)
        if not precision or target.has_kernel:
            _fuse(committer, target, label, trials or {}, skip)
    nodes = graph.expanded() if committer.made_by else list(before)
    ended("fuse", nodes)
    regions += changed_regions(before, nodes, committer.made_by)
    # A rotated stream spans the model, and probing it would take as long as many checks of the whole.
    streams = {step.key for step in int8_steps if step.remedy is Remedy.ROTATE}
    unchecked = [
        key for region in regions if streams.intersection(region.rewrites) for key in region.rewrites
    ]
    regions = [region for region in regions if streams.isdisjoint(region.rewrites)]
    converted = converted and converted.among(nodes)
    nodes = legalize(nodes, graph.as_read, target)
    ended("legalize", nodes)
    notes, site = list(sentences(committer.notes())), site_of(label, "layout")
    is_wanted = site not in dropped and not any(skips(glob, "layout") for glob in skip)
    is_possible = target.has_kernel is not None and target.runtime.has_channels_last
    offers_layout = is_wanted and is_possible and bool(regions) and has_convolutions(nodes)
    if offers_layout and (trial := (trials or {}).get(site)) and not trial.veto:
        nodes = in_channels_last(nodes, graph.outputs, packs_weights=target.runtime.packs_conv_weights)
        # Any region may now fail because of the layout, so bisection must be able to drop it.
        regions = [replace(region, rewrites=(*region.rewrites, site)) for region in regions]
        if trial.speedup:
            notes.append(f"Convolutions and norms run channels-last, at {trial.speedup:.2f}x the speed.")
    ended("layout", nodes)
    return Compiled(
        nodes, committer.remarks(), regions, notes, offers_layout, converted, int8_steps, unchecked
    )


def _recognize(committer: Committer, target: Target) -> None:
    """Run each recognizer once. Larger forms go first, or their arithmetic would be taken for affines."""
    for function in (
        norms.native_norm,
        activations.decomposed_activation,
        response.response_norm,
        norms.decomposed_norm,
        look_alikes.other_norm,
        affines.layer_bias,
        affines.affine_chain,
    ):
        run_once(committer, Rule("recognize", function))
    Worklist(committer, _norm_extensions(target)).run()


def _norm_extensions(target: Target) -> list[Rule]:
    """The rules that extend a norm over its weight, bias, reshapes and casts.

    They are urgent, or a fold would take a norm's own weight for a separate affine.
    """
    functions = (surroundings.weight_and_bias, surroundings.between_reshapes, surroundings.between_casts)
    return [Rule("recognize", function, urgent=True, target=target) for function in functions]


def _fold_and_merge(committer: Committer, target: Target) -> None:
    rules = [
        # A norm that only a kernel can compute absorbs no affines, so those forms wait for `_fuse`.
        *_norm_extensions(target.portable),
        Rule("fold", fold.hoist_over_concat),
        # Each affine stops at the one before it. In the other order, later folds would redo earlier ones.
        Rule("fold", fold.fold_affine, last_first=True, target=target),
        Rule("merge", merge_branches),
        Rule("fold", fold.fold_norm_affine, target=target),
        Rule("fold", fold.drop_cancelled_bias, target=target),
        Rule("fold", fold.drop_round_trip),
    ]
    worklist = Worklist(committer, rules)
    worklist.run()
    while committer.made_by and committer.graph.prune():
        worklist.run()


def _fuse(committer: Committer, target: Target, label: str, trials: Trials, skip: Collection[str]) -> None:
    run_once(committer, Rule("fuse", correct_outside, target=target))
    Worklist(committer, _norm_extensions(target)).run()
    takes_biases = target.has_kernel and target.runtime.separate_conv_bias and committer.has_norms
    if takes_biases:
        run_once(committer, Rule("fuse", convolutions.separate_bias))
    context: dict[str, Any] = {"target": target, "label": label, "trials": trials, "skip": skip}
    rules = [Rule("fuse", f, **context) for f in (fuse.fuse_norm, fuse.fuse_response_norm, fuse.fuse_affine)]
    if takes_biases and target.runtime.fuses_conv_bias:
        rules.append(Rule("fuse", convolutions.fuse_conv_relu, label=label, trials=trials))
        rules.append(Rule("fuse", convolutions.fuse_bias, **context))
    fused = [run_once(committer, rule) for rule in rules]
    if any(fused) and target.has_kernel:
        committer.graph.prune()
        run_once(committer, Rule("fuse", calls.drop_unread_outputs))
        for extend in (rotary.take_rotary, calls.take_padding, calls.take_next_norm):
            run_once(committer, Rule("fuse", extend, target=target))
        run_once(committer, Rule("fuse", rotary.rotate_joined, target=target, label=label, trials=trials))

"""The stage that rescales and converts a graph, between folding and the kernels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from normfuse.passes.committer import Committer
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.legalize import legalize
from normfuse.passes.notes import Note, Topic
from normfuse.passes.plans import Decline
from normfuse.passes.precision import findings
from normfuse.passes.precision.findings import LossyOperator, RangeFindings
from normfuse.passes.precision.keep_float32 import (
    around_epsilon_or_root,
    epsilon_of,
    kept_in_float32,
    left_to_a_cast,
    norm_parts,
)
from normfuse.passes.precision.laws import FLOAT32, Laws, is_norm
from normfuse.passes.precision.masks import Masks
from normfuse.passes.precision.placing import Placement, place
from normfuse.passes.precision.ranges import TensorRange
from normfuse.passes.precision.regions import Regions
from normfuse.passes.precision.rewriting import Names, Rewriter
from normfuse.passes.precision.windows import WANTED_HEADROOM, Windows, lowest_exponent
from normfuse.passes.remarks import Float32Reason, Reason
from normfuse.passes.target import Target

RESCALE, CONVERT = "rescale", "convert"
"""The names of the two passes, as they appear in `skip` and in the keys of rewrites."""
_OF_MASKS = (Float32Reason.PREPARATION, Float32Reason.BOUND)


@dataclass(frozen=True)
class Precision:
    """The settings for rescaling and converting one graph."""

    dtype: str | None = None
    """The type to convert to.

    Float32 only rescales, so that another tool can cast. None only prepares the graph to be measured.
    """
    ranges: dict[str, TensorRange] | None = None
    """The measured range of each run-time value, by name. If None, nothing is rescaled."""
    headroom: int = WANTED_HEADROOM


@dataclass(frozen=True)
class ConvertedGraph:
    """The outcome of rescaling and converting one graph."""

    findings: RangeFindings
    in_float32: Mapping[Node, Float32Reason]
    """The float32 nodes of the new graph that the report lists, each with its reason."""
    rescaled: tuple[str, ...]
    """The rewrite keys of the nodes that read a rescaled operand. Dropping a key leaves its node unscaled."""
    choices: tuple[LossyOperator, ...]

    def among(self, written: Sequence[Node]) -> "ConvertedGraph":
        """A copy that no longer lists the float32 statistics nodes that kernels replaced in `written`."""
        left = set(written)
        in_float32 = {
            n: reason
            for n, reason in self.in_float32.items()
            if n in left or reason != Float32Reason.STATISTICS
        }
        return replace(
            self,
            findings=replace(self.findings, wide=findings.float32_operators(in_float32.items())),
            in_float32=in_float32,
        )


def rescale_and_convert(
    committer: Committer, target: Target, precision: Precision, label: str
) -> ConvertedGraph | None:
    """Rescale and convert the committer's graph. With no dtype, only prepare it and return None.

    Afterwards the graph has no views, and every run-time value has a name that writers keep.
    """
    graph, dtype = committer.graph, precision.dtype
    in_norms, names = norm_parts(graph.live()), Names(graph, label)
    nodes = _as_operators(committer, target, names)
    if dtype is None:
        return None
    support = {node: target.support(_as_written(node, graph), dtype) for node in nodes}
    if dtype == FLOAT32:  # The other tool may be one that rounds everything, as for an NPU.
        support |= {node: replace(support[node], rounds_statistics=True) for node in filter(is_norm, nodes)}
    pinned = {node: reason for node in nodes if (reason := committer.refusal(RESCALE, node))}
    for node, reason in pinned.items():
        if reason is Reason.FAILED_CHECK:
            committer.apply(RESCALE, node, Decline((), reason, "", notes=(Note(Topic.DROPPED, node.name),)))
    laws = Laws(graph, support, pinned)
    masks = Masks(laws)
    windows = None if precision.ranges is None else Windows(laws, masks, precision.ranges, precision.headroom)
    peak = windows.peak if windows else None
    in_float32 = (
        left_to_a_cast(laws, masks, peak)
        if dtype == FLOAT32
        else kept_in_float32(laws, masks, in_norms, peak)
    )
    for node in laws.nodes:
        if (refusal := committer.refusal(CONVERT, node)) is Reason.SKIPPED:
            in_float32[node] = Float32Reason.SKIPPED
        elif refusal:
            in_float32.setdefault(node, Float32Reason.BUDGET)
    placement, found, unfit = Placement(in_float32), RangeFindings(), {}
    if windows:
        regions = Regions(laws, windows, in_float32)
        placement = place(laws, windows, regions, in_float32)
        found = findings.of_ranges(laws, placement, windows, regions.root)
        unfit = dict(_unfit_for_a_cast(laws, windows, placement)) if dtype == FLOAT32 else {}
    work = {node: findings.matrix_work(node, windows) for node in laws.nodes}
    float32_work = sum(work[node] for node in placement.in_float32)
    found = replace(found, operators=len(laws.nodes), work=sum(work.values()), float32_work=float32_work)
    choices = tuple(
        LossyOperator(committer.key(CONVERT, node), node.name, node.operator, work[node])
        for node in laws.nodes
        if node not in placement.in_float32
    )
    rescaled = tuple(committer.key(RESCALE, node) for node in laws.nodes if placement.crosses(node))
    rewriter = Rewriter(laws, masks, placement, dtype, names)
    copies = {node: rewriter.rewrite(node) for node in nodes}
    committer.replace_graph(rewriter.nodes)
    told = {
        copies[node]: reason
        for node, reason in (unfit | placement.in_float32).items()
        if dtype != FLOAT32 or reason not in _OF_MASKS
    }
    return ConvertedGraph(found, told, rescaled, choices)


def _as_operators(committer: Committer, target: Target, names: Names) -> list[Node]:
    """Lower the graph to the operators to be written, so that values can be measured and constants scaled."""
    graph = committer.graph
    nodes = graph.flattened()
    nodes = legalize(
        nodes, {n for n in nodes if n in graph.as_read or not isinstance(n.op, ops.Affine)}, target
    )
    for node in nodes:
        for value in node.outputs:
            if value.origin is None and not value.is_constant:
                names.fix(value, "folded")
    committer.replace_graph(nodes)
    return nodes


def _as_written(node: Node, graph: Graph) -> Node:
    """The node as it will be written.

    A norm that a fold changed loses its original operator for the target's.
    """
    return replace(node, origin=None) if isinstance(node.op, ops.Norm) and node not in graph.as_read else node


def _unfit_for_a_cast(
    laws: Laws, windows: Windows, placement: Placement
) -> Iterator[tuple[Node, Float32Reason]]:
    """The nodes that a float16 cast would break: they give too large a graph output, or lose an epsilon."""
    for node in laws.nodes:
        for value in laws[node].outputs:
            if value in laws.graph.outputs and windows.of_output(value).high < 0:
                yield node, Float32Reason.OUTPUT
            if (epsilon := epsilon_of(laws, node)) and placement.exponents[value] < lowest_exponent(epsilon):
                yield from ((each, Float32Reason.STATISTICS) for each in around_epsilon_or_root(laws, node))

"""Random float32 graphs in which values far outside float16 are planted, and what must hold of them."""

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import normfuse
from normfuse.driver.float16 import rewrite_for_half
from normfuse.driver.options import Options
from normfuse.frontends.job import Attempt, Calibration
from normfuse.frontends.torch.rewriting import rewrite
from normfuse.passes.compiler import PASSES
from normfuse.verification import run_strictly
from normfuse.verification.ranges import ranges_in
from normfuse.verification.torch.dataflow import opened_graphs
from tests.fuzz import frontends, graphs
from tests.fuzz import operators as op
from tests.fuzz.judge import Reference
from tests.fuzz.parameters import along

_MARGIN = 8
"""In units of float16's noise."""


def planted_graph(seed, steps):
    grower = graphs.Grower(seed, [torch.float32])
    for step in steps:
        if step % 3:
            grower.grow(step)
        else:
            grower.grow(step, [louder, loud_channel, block, block])
    return grower.finish()


def louder(g, x):
    if not 1e-3 < max(sample.abs().max() for sample in x.samples) < 1e3:
        return graphs.native_norm(g, x)
    return op.mul(x, x.net.choose(3e2, 1e4, 1e6, 7e7, 1e-6))


def loud_channel(g, x):
    """As the massive activations of a language model."""
    shift = np.zeros(along(x, x.rank - 1))
    shift.flat[0] = x.net.choose(1e5, -1e6)
    return op.add(x, x.net.constant(shift, x.dtype))


def block(g, x):
    """Pre-norm, post-norm or sandwich."""
    net = x.net

    def norm(y):
        return net.choose(graphs.native_norm, graphs.spelled_norm)(g, y)

    form = net.choose("pre", "pre", "post", "sandwich")
    branch = graphs.activation(g, x if form == "post" else norm(x))
    branch = graphs.arithmetic(g, norm(louder(g, branch)) if form == "sandwich" else branch)
    total = op.add(x, louder(g, branch))
    return norm(total) if form == "post" or net.chance(0.5) else total


class ConvertedOnnx(frontends.Onnx):
    def convert(self, **options):
        feeds = self._feeds()
        result = normfuse.optimize(self.original, samples=feeds, skip=PASSES, verify=False, **options)
        self.check_valid(result.model)
        return result.model, result.report.narrowing.findings

    def run_strictly(self, model):
        runs = [run_strictly(model, feed) for feed in self._feeds()]
        return [y for run in runs for y in run.outputs.values()], [r for run in runs for r in run.ranges]

    def _feeds(self):
        return [tuple(x.numpy() for x in feed) for feed in self._net.feeds()]


class _FlatJob:
    target = "portable"

    def __init__(self, graph, feeds):
        self._graph, self._feeds = graph, feeds

    def attempt(self, compile_):
        return Attempt(rewrite(self._graph, self.target, compile_)[0], [], [], [])

    def start_conversion(self, attempt, dtype, samples):
        return [Calibration(attempt.labels, attempt.model, self._feeds)]


class ConvertedFlatGraph(frontends.FlatGraph):
    def convert(self, **options):
        frontends.annotate(self.original, self._net.feeds())
        for node in self.original.graph.nodes:
            node.meta["val"] = tree_map_only(torch.Tensor, _fake, node.meta.get("val"))
        job = _FlatJob(self.original, self._net.feeds())
        options = Options(skip=PASSES, verify=False, **options)
        attempt, _ = rewrite_for_half(job, options, None, peaks={}, tries_kernels=False)
        self.check_valid(attempt.model)
        return attempt.model, attempt.conversion.findings

    def run_strictly(self, model):
        with opened_graphs(model) as (flow,):
            ranges = [r for feed in self._net.feeds() for r in ranges_in(flow, flow.feeds(feed))]
        return [y for outputs in self.run(model) for y in outputs], ranges


def _fake(tensor):
    return tensor if hasattr(tensor, "fake_mode") else frontends.FAKES.from_tensor(tensor, static_shapes=True)


def judge_rescaled(net, kind):
    """Bit for bit the same. Gives the findings."""
    frontend = kind(net, "portable")
    model, findings = frontend.convert(ready_for="float16")
    for before, after in zip(frontend.run(frontend.original), frontend.run(model), strict=True):
        for a, b in zip(before, after, strict=True):
            assert np.array_equal(a, b, equal_nan=True), (
                f"{frontend.show(frontend.original)}\n{frontend.show(model)}"
            )
    return findings


def judge_converted(net, kind):
    """Nothing overflows, and the outputs are as close as 11 bits allow with no limit on the range."""
    frontend = kind(net, "portable")
    model, findings = frontend.convert(dtype="float16")
    exact, *disturbed = Reference(net, _is_function).outputs(torch.float16)
    noises = [max(np.abs(run[index] - y).max() for run in disturbed) for index, y in enumerate(exact)]
    if _normalizes_one_number(net) or not all(
        n <= np.abs(y).max() / 8 for n, y in zip(noises, exact, strict=True)
    ):
        return findings  # A norm makes all its output of rounding errors.
    outputs, ranges = frontend.run_strictly(model)
    assert not [str(each) for each in ranges if each.overflows and "/" not in each.name], frontend.show(model)
    for found, wanted, noise in zip(outputs, exact, noises, strict=True):
        error = np.abs(found - wanted).max()
        assert error <= _MARGIN * noise, f"{error} is beyond the noise of {noise}\n{frontend.show(model)}"
    return findings


def _is_function(node):
    """No factor passes through it, so its smallest results underflow."""
    return any(name in str(node.target) for name in ("gelu", "silu", "sigmoid", "tanh"))


def _normalizes_one_number(net):
    return any("layer_norm" in str(node.target) and np.prod(node.args[1]) == 1 for node in net.graph.nodes)

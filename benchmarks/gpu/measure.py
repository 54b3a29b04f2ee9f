"""A kernel against eager, torch.compile and a copy. Each figure is the peer's time over the kernel's."""

from functools import partial

import torch

from benchmarks.cpu_kernels.grid import Case, Eager
from normfuse.runtime.encoding import encode
from normfuse.runtime.torch import operator_call
from normfuse.timing import compare

CALLS = 20
"""In a row, between two waits for the GPU."""

LARGE = 64 * 2**20
_TOLERANCES = {
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 8e-2,
}  # Eager rounds between operators.


class Fused(torch.nn.Module):
    def __init__(self, eager):
        super().__init__()
        self.weights = list(eager.norm.parameters())
        self.operator, (self.spec, _) = operator_call(eager.spec, [])

    def forward(self, *inputs):
        return self.operator(self.spec, [*inputs, *self.weights])


def as_called(function):
    """With the host's work to launch it, as in a model that runs eagerly."""

    def run():
        for _ in range(CALLS):
            function()
        torch.cuda.synchronize()

    return run


def as_graph(function):
    """The GPU's work alone."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            function()

    def run():
        graph.replay()
        torch.cuda.synchronize()

    return run


@torch.no_grad()
def measure(variant, shape, *, device="cuda", modes=(as_called, as_graph), seconds=0.3):
    spec, dtype = variant.spec, getattr(torch, variant.spec.dtype)
    case = Case(spec.kind, spec, shape, channels_last=spec.axis == 1 and variant.layout == "last")
    with torch.device(device):
        eager, inputs = Eager(case).to(dtype), [x.to(dtype) for x in case.inputs()]
        # As many bytes as a kernel must move, half of them read and half written.
        source = torch.randn(inputs[0].numel() * (len(inputs) + 1 + spec.gives_sum) // 2, dtype=dtype)
    torch.compiler.reset()
    kernel = partial(Fused(eager), *inputs)
    peers = {
        "eager": partial(eager, *inputs),
        "compile": partial(torch.compile(eager, dynamic=False), *inputs),
    }
    for peer in peers.values():
        torch.testing.assert_close(kernel(), peer(), rtol=_TOLERANCES[dtype], atol=_TOLERANCES[dtype])
    peers["copy"] = partial(torch.empty_like(source).copy_, source)

    result = {"spec": encode(spec), "layout": variant.layout, "shape": shape, "input_bytes": inputs[0].nbytes}
    for mode in modes:
        ours = mode(kernel)
        comparisons = {name: compare(mode(peer), ours, seconds=seconds) for name, peer in peers.items()}
        result[mode.__name__] = {
            "kernel_microseconds": comparisons["copy"].candidate_seconds / CALLS * 1e6,
            "speedup": {name: comparison.speedup for name, comparison in comparisons.items()},
            "quartiles": {name: comparison.spread for name, comparison in comparisons.items()},
            "met": {
                name: comparisons[name].speedup >= least for name, least in targets(spec, inputs[0]).items()
            },
        }
    return result


def targets(spec, x):
    """The least speedup wanted over each peer."""
    if spec.kind == "group":
        return {"eager": 2.0, "compile": 1.2}
    return {"copy": 0.9, "compile": 1.0} if spec.axis == -1 and x.nbytes >= LARGE else {}

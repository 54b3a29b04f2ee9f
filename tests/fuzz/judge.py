"""What must hold of every optimized net.

Outputs are held against the original in float64. How far they may be off follows from how far that moves when
every weight and every step is disturbed by as much as rounding it to its dtype would.
"""

from dataclasses import dataclass

import numpy as np
import torch

from tests.fuzz.frontends import FlatGraph, Onnx, interpret

_DISTURBED_RUNS = 3
# In units of the noise. A float32 output is typically allowed a relative error of 1e-5.
_MARGIN = {torch.bfloat16: 8, torch.float16: 16, torch.float32: 64, torch.float64: 64}


@dataclass(frozen=True)
class Verdict:
    rewritten: bool
    remarks: list
    lenient: bool = False
    """The original is itself further off than the noise explains, so its error stood in for the noise."""


def judge(net, frontends=(Onnx, FlatGraph), target="portable"):
    """Optimize the net in each frontend's form, and assert all that has to hold."""
    reference = Reference(net)
    return [_judge(frontend(net, target), reference) for frontend in frontends]


def _judge(frontend, reference):
    original, before = frontend.original, frontend.contents(frontend.original)
    optimized = again = None
    try:
        optimized, remarks = frontend.optimize(original)
        assert frontend.contents(original) == before, "the input was changed"
        if (after := frontend.contents(optimized)) == before:
            return Verdict(False, remarks)
        frontend.check_valid(optimized)
        lenient = reference.check(frontend, optimized)
        again = frontend.optimize(optimized)[0]
        assert frontend.contents(again) == after, "a second run changed the model"
    except Exception as error:
        models = {"original": original, "optimized": optimized, "optimized again": again}
        for name, model in models.items():
            if model is not None:
                error.add_note(f"{type(frontend).__name__}, {name}:\n{frontend.show(model)}")
        raise
    return Verdict(True, remarks, lenient)


class Reference:
    def __init__(self, net, unscaled=lambda node: False):
        """The results of the `unscaled` nodes are no finer than float16's subnormal numbers."""
        self._unscaled = unscaled
        self._net, self._module = net, net.to_torch()
        kinds = ((node.name, samples[0]) for node, samples in net.samples.items())
        self._dtypes = {name: x.dtype for name, x in kinds if isinstance(x, torch.Tensor)}
        self._generator, self._runs = torch.Generator().manual_seed(0), {}

    def check(self, frontend, optimized):
        """Assert that the outputs are kept, and say whether the original's own error had to be allowed."""
        used = {self._dtypes.get(node.name) for node in self._module.graph.nodes}
        margin = min(_MARGIN[dtype] for dtype in used if dtype in _MARGIN)
        finest = frontend.finest if torch.float64 in used else torch.float32
        exact, *disturbed = self.outputs(finest)
        originals = None
        for index, found in enumerate(_flat(frontend.run(optimized))):
            assert found.shape == exact[index].shape, "an output's shape changed"
            others = [run[index] for run in disturbed]
            judged = np.isfinite([exact[index], *others]).all(axis=0)
            noise = max(_error(other, exact[index], judged) for other in others)
            if _error(found, exact[index], judged) <= margin * noise:
                continue
            # The frontend may round worse than one step at a time would, or overflow: then so may the result.
            originals = originals or _flat(frontend.run(frontend.original))
            judged &= np.isfinite(originals[index])
            own, error = (_error(y, exact[index], judged) for y in (originals[index], found))
            assert error <= margin * max(noise, own), (
                f"output {index} is off by {error:.3g}, noise {noise:.3g}"
            )
        return originals is not None

    def outputs(self, finest):
        """Exact, and then disturbed several times."""
        if finest not in self._runs:
            self._runs[finest] = [self._run(None), *(self._run(finest) for _ in range(_DISTURBED_RUNS))]
        return self._runs[finest]

    def _run(self, finest):
        def call(node, args):
            return node.target(
                *args, **node.kwargs | ({"dtype": torch.float64} if "dtype" in node.kwargs else {})
            )

        def keep(node, value):
            if not isinstance(value, torch.Tensor) or not value.is_floating_point():
                return value
            if finest is None:
                return value.double()
            limits = torch.finfo(self._dtypes[node.name])
            step = max(limits.eps / 2, torch.finfo(finest).eps)
            shake = torch.empty(value.shape, dtype=torch.float64).uniform_(
                -step, step, generator=self._generator
            )
            # Below the smallest normal number, rounding is no longer relative.
            is_half = limits.dtype == "float16" or self._unscaled(node)
            size = value.abs().clamp_min(torch.finfo(torch.float16).tiny) if is_half else value
            return shake.mul_(size).add_(value)

        outputs = self._module.graph.output_node().args[0]
        runs = (interpret(self._module, feed, call, keep) for feed in self._net.feeds())
        return [values[node].numpy() for values in runs for node in outputs]


def _flat(results):
    return [y for outputs in results for y in outputs]


def _error(found, exact, where):
    """NaN if one is found, which is then within no tolerance."""
    return np.abs(found[where] - exact[where]).max(initial=0)

"""Whole models against eager, and kernels against eager, torch.compile and a copy of as many bytes."""

import statistics
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from normfuse.doctor.cases import CASES, Eager, NormCase
from normfuse.doctor.findings import Timing, cause_of
from normfuse.doctor.models import MODELS, SMALL, Model
from normfuse.driver import api, pipeline
from normfuse.driver.tuning.torch import CALLS, in_a_row
from normfuse.errors import KernelError
from normfuse.formats.variant import Variant
from normfuse.kernels.cuda import bundle
from normfuse.kernels.cuda.candidates import candidates
from normfuse.passes.remarks import Reason
from normfuse.report.progress import stage
from normfuse.runtime.torch import operator_call
from normfuse.runtime.torch.launch import kernel_call
from normfuse.support import timing

LAST_START = 7 * 60
"""The time in seconds after which no case starts, which keeps the whole run under eight minutes."""

SECONDS = 0.3
REPLAYED_CALLS = 32
"""How many calls one CUDA graph holds, so that launching it and waiting for it weigh little."""
_TOLERANCES = {
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 8e-2,
}  # Eager rounds between operators.


def timings(device: str, started: float) -> Iterator[Timing]:
    """Time the whole models, and then the single norms. A case that fails does not stop the others."""
    work = [(model.name, partial(_time_model, model, device)) for model in MODELS[device]]
    work += [(str(case), partial(_time_case, case, device)) for case in CASES[device]]
    results: dict[str, Timing] = {}
    for name, measure in work:
        if time.monotonic() - started > LAST_START:
            yield Timing(name, device, note="no time was left")
            continue
        try:
            with stage(f"Timing {name}"), torch.no_grad():
                result = measure()
        except Exception as error:
            result = Timing(name, device, failure=cause_of(error))
        yield results.setdefault(name, result)
    yield from _geometric_means(device, results)


def _geometric_means(device: str, results: dict[str, Timing]) -> Iterator[Timing]:
    """Yield the mean speed-ups of each layout of group norm, against the peers that all its shapes have."""
    cases = [case for case in CASES[device] if case.spec.kind == "group"]
    for name in dict.fromkeys(case.name for case in cases):
        rows = [results[str(c)].speedups if str(c) in results else {} for c in cases if c.name == name]
        peers = [peer for peer in rows[0] if all(peer in row for row in rows)]
        if len(rows) > 1 and peers:
            means = {peer: statistics.geometric_mean(row[peer] for row in rows) for peer in peers}
            yield Timing(f"{name}, geometric mean of {len(rows)} shapes", device, speedups=means)


def gpu_variants() -> Iterator[Variant]:
    """Yield every kernel variant that the doctor launches on a GPU."""
    for case in CASES["cuda"]:
        yield from (replace(case.gpu_variant, spec=spec) for spec in candidates(case.spec))
    for model in (SMALL, *MODELS["cuda"]):
        # Kernels serve every size but the channels', and small ones trace quickly.
        least = (1, 2, model.shape[2]) if len(model.shape) == 3 else (1, model.shape[1], 2, 2)
        module, x = model.on("cpu", model.shape if model is SMALL else least)
        program = pipeline.rewrite(torch.export.export(module, (x,)), target="cuda").model
        yield from bundle.variants_for(dict.fromkeys(bundle.specs_in(program)))


def _time_model(model: Model, device: str) -> Timing:
    module, x = model.on(device)
    result = api.optimize(module, x, verify=False)
    if failed := [remark for remark in result.report.remarks if remark.reason is Reason.KERNEL_FAILED]:
        raise KernelError(failed[0].detail)
    expected = module(x)
    bound = 2 * _TOLERANCES[x.dtype] * float(expected.abs().max())
    torch.testing.assert_close(result.model(x), expected, rtol=0, atol=bound)
    measured = timing.compare(
        *(in_a_row(partial(m, x), x.device) for m in (module, result.model)), seconds=SECONDS
    )
    slower = sum(remark.reason is Reason.SLOWER for remark in result.report.remarks)
    note = f"{slower} of {len(result.report.remarks)} norms are faster without a kernel" if slower else ""
    seconds = measured.candidate_seconds / (CALLS if x.is_cuda else 1)
    return Timing(model.name, device, seconds, {"eager": measured.speedup}, note=note)


class _Fused(nn.Module):
    def __init__(self, eager: Eager, schedule: int) -> None:
        super().__init__()
        self.spec, self.weights = candidates(eager.spec)[schedule], list(eager.norm.parameters())
        self.operator, (self.text, _) = operator_call(self.spec, [])

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.operator(self.text, [*inputs, *self.weights])


def _time_case(case: NormCase, device: str) -> Timing:
    with torch.device(device):
        eager, inputs = Eager(case), case.inputs()
        # As many bytes as a kernel must move, half of them read and half written.
        source = torch.zeros(
            inputs[0].numel() * (len(inputs) + len(case.spec.outputs)) // 2, dtype=case.dtype
        )
    torch.compiler.reset()
    peer, target = partial(_in_layout, eager, case.channels_last), torch.empty_like(source)
    peers: dict[str, Callable[[], object]] = {
        "eager": partial(peer, *inputs),
        "torch.compile": partial(torch.compile(peer, dynamic=False), *inputs),
        # A GPU would give a plain copy to its copy engine, which is no kernel.
        "copy": partial(torch.neg, source, out=target) if source.is_cuda else partial(target.copy_, source),
    }
    note = ""
    try:
        peers["torch.compile"]()
    except Exception as error:  # It needs compilers of its own.
        note = f"torch.compile does not work here ({cause_of(error):.100})"
        del peers["torch.compile"]

    def compare(peer: Callable[[], object], kernel: nn.Module) -> timing.PairedTimes:
        sides = (replayed(side) if source.is_cuda else side for side in (peer, partial(kernel, *inputs)))
        return timing.compare(*sides, seconds=SECONDS, min_pairs=2)

    kernels = [_Fused(eager, index) for index in range(len(candidates(case.spec)) if device == "cuda" else 1)]
    expected = deepcopy(eager).float()(*(each.float() for each in inputs))
    for kernel in kernels:
        kernel_call(kernel.spec, [*inputs, *kernel.weights])  # Or the standard operators might be timed.
        tolerance = _TOLERANCES[case.dtype]
        torch.testing.assert_close(
            kernel(*inputs), expected, rtol=tolerance, atol=tolerance, check_dtype=False
        )
    # The winner is timed afresh, so that its figures do not keep the luck that made it win.
    best = max(kernels, key=lambda kernel: compare(peers["copy"], kernel).speedup)
    measured = {name: compare(peer, best) for name, peer in peers.items()}
    speedups = {name: each.speedup for name, each in measured.items()}
    seconds = measured["copy"].candidate_seconds / (REPLAYED_CALLS if source.is_cuda else 1)
    return Timing(str(case), device, seconds, speedups, best.spec.schedule, note)


def _in_layout(eager: Eager, channels_last: bool, *inputs: Tensor) -> Tensor:
    """Run the eager norm, and restore the channels-last layout, since torch's GPU group norm returns NCHW."""
    y = eager(*inputs)
    return y.contiguous(memory_format=torch.channels_last) if channels_last else y


def replayed(function: Callable[[], object]) -> Callable[[], None]:
    """Capture `REPLAYED_CALLS` calls in a CUDA graph, so that timing its replay leaves out the CPU's work."""
    function()  # Nothing may be compiled or loaded during the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPLAYED_CALLS):
            function()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay

"""The CPU kernels against their peers: python -m benchmarks.cpu_kernels [WORD ...]

Each figure is the peer's time over the kernel's, both called in the same runtime.
"""

import argparse
import statistics
from functools import partial

import onnxruntime as ort
import torch

import normfuse
from benchmarks.cpu_kernels.grid import GRID, SECOND_GRID
from benchmarks.cpu_kernels.runtimes import Fused, bare_kernel, onnx_calls
from benchmarks.figures import record
from normfuse.doctor.cases import Eager
from normfuse.support.timing import compare

PEERS = ("eager", "torch.compile", "ONNX Runtime")


def measure(case, peers, seconds, whole_module):
    """The kernel's seconds in torch, and its speedup over each peer and over a copy."""
    eager, inputs = Eager(case), case.inputs()
    module = normfuse.optimize(eager, inputs, verify=False).model if whole_module else Fused(case, eager)
    ours = partial(module, *inputs)
    pairs = {"eager": ([partial(eager, *inputs)], ours)}
    if "torch.compile" in peers:
        torch.compiler.reset()
        pairs["torch.compile"] = [partial(torch.compile(eager, dynamic=False), *inputs)], ours
    if "ONNX Runtime" in peers and not case.channels_last and case.spec.dtype == "float32":
        kernel, forms = onnx_calls(case, eager, inputs)
        pairs["ONNX Runtime"] = forms, kernel
    tolerance = 1e-3 if case.spec.dtype == "float32" else 5e-2
    for forms, kernel in pairs.values():
        for form in forms:
            torch.testing.assert_close(kernel(), form(), rtol=tolerance, atol=tolerance)

    # As many bytes as the kernel must move, between buffers that exist already.
    source = inputs[0].new_ones(inputs[0].numel() * (len(inputs) + len(case.spec.outputs)) // 2)
    pairs["copy"] = [partial(source.clone().copy_, source)], bare_kernel(case, eager, inputs)
    results = {
        peer: min((compare(form, kernel, seconds=seconds) for form in forms), key=lambda c: c.speedup)
        for peer, (forms, kernel) in pairs.items()
    }
    return results["eager"].candidate_seconds, {peer: result.speedup for peer, result in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose name holds one of these")
    parser.add_argument("--without", nargs="+", choices=PEERS[1:], default=[])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each comparison")
    parser.add_argument("--second-grid", action="store_true", help="shapes that no schedule was written for")
    parser.add_argument(
        "--whole-module", action="store_true", help="in torch, include the guards of an optimized module"
    )
    arguments = parser.parse_args()
    peers = [peer for peer in PEERS if peer not in arguments.without]
    ort.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    torch.manual_seed(0)

    grid = ("second" if arguments.second_grid else "first") + ", whole module" * arguments.whole_module
    worst = []
    for case in SECOND_GRID if arguments.second_grid else GRID:
        if not arguments.words or any(word in str(case) for word in arguments.words):
            with torch.no_grad():
                seconds, speedups = measure(case, peers, arguments.seconds, arguments.whole_module)
            cells = {name: f"{speedups[name]:.2f}" if name in speedups else "" for name in (*PEERS, "copy")}
            record(
                "cpu-kernels",
                {"grid": grid, "case": str(case)},
                {"µs in torch": f"{seconds * 1e6:.1f}"} | cells,
            )
            worst.append(min(speedups[peer] for peer in peers if peer in speedups))
    mean = statistics.geometric_mean(worst)
    print(f"\nOver the closest peer: geometric mean {mean:.2f}, least {min(worst):.2f}")


if __name__ == "__main__":
    main()

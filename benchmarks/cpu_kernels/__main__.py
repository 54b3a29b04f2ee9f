"""The CPU kernels against their peers: python -m benchmarks.cpu_kernels [WORD ...]

Each figure is the peer's time over the kernel's, both called in the same host.
"""

import argparse
import statistics
from functools import partial

import onnxruntime as ort
import torch

from benchmarks.cpu_kernels.grid import GRID, Eager
from benchmarks.cpu_kernels.hosts import fused_module, onnx_calls
from normfuse.timing import compare

PEERS = ("eager", "torch.compile", "ONNX Runtime")


def measure(case, peers, seconds):
    """The kernel's seconds in torch, and its speedup over each peer and over a copy."""
    eager, inputs = Eager(case), case.inputs()
    ours = partial(fused_module(eager), *inputs)
    pairs = {"eager": ([partial(eager, *inputs)], ours)}
    if "torch.compile" in peers:
        torch.compiler.reset()
        pairs["torch.compile"] = [partial(torch.compile(eager, dynamic=False), *inputs)], ours
    if "ONNX Runtime" in peers and not case.channels_last:
        kernel, forms = onnx_calls(case, eager, inputs)
        pairs["ONNX Runtime"] = forms, kernel
    for forms, kernel in pairs.values():
        for form in forms:
            torch.testing.assert_close(kernel(), form(), rtol=1e-3, atol=1e-3)

    # As many bytes as the kernel must move, between buffers that exist already.
    source = torch.randn(inputs[0].numel() * (len(inputs) + 1 + case.spec.gives_sum) // 2)
    pairs["copy"] = [partial(torch.empty_like(source).copy_, source)], ours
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
    arguments = parser.parse_args()
    peers = [peer for peer in PEERS if peer not in arguments.without]
    ort.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    torch.manual_seed(0)

    columns = [*peers, "copy"]
    print("| case | us in torch |", " | ".join(columns), "|\n|---|" + "--:|" * (len(columns) + 1))
    worst = []
    for case in GRID:
        if not arguments.words or any(word in str(case) for word in arguments.words):
            with torch.no_grad():
                seconds, speedups = measure(case, peers, arguments.seconds)
            cells = (f"{speedups[name]:.2f}" if name in speedups else "" for name in columns)
            print(f"| {case} | {seconds * 1e6:.1f} |", " | ".join(cells), "|", flush=True)
            worst.append(min(speedups[peer] for peer in peers if peer in speedups))
    print(
        f"\nOver the closest peer: geometric mean {statistics.geometric_mean(worst):.2f}, least {min(worst):.2f}"
    )


if __name__ == "__main__":
    main()

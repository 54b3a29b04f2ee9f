"""The time and memory that `optimize` spends on its check, at a usual size and at ten times that.

python -m benchmarks.verifier_cost [NAME ...]

The targets: 15 forward passes plus 20 ms a region, and 1.5 times the weights plus 3 times the memory of one
forward pass. Each model runs in a process of its own. Linux only.
"""

import math
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

import normfuse
from normfuse.report import progress

Built = tuple[nn.Module, torch.Tensor]


def linear_layers(scale: float) -> Built:
    width = round(1000 * math.sqrt(scale))
    blocks = ((nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(10))
    return nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(32, width)


def embedding(scale: float) -> Built:
    table = nn.Embedding(round(40_000 * scale), 256)
    return nn.Sequential(table, nn.Linear(256, 256), nn.BatchNorm1d(256)), torch.randint(400, (512,))


def group_norm(scale: float) -> Built:
    side = 16 * round(10 * math.sqrt(scale))
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 3, 3, padding=1)
    return nn.Sequential(*layers), torch.randn(1, 3, side, side)


def vae_decoder(scale: float) -> Built:
    """Stable Diffusion's, with random weights. At ten times the size its image is 512x512."""
    from diffusers.models.autoencoders.vae import Decoder

    side = round(20.2 * math.sqrt(scale))
    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), 2), torch.randn(1, 4, side, side)


MODELS: dict[str, Callable[[float], Built]] = {
    build.__name__: build for build in (linear_layers, embedding, group_norm, vae_decoder)
}


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def _measuring(costs: list[tuple[float, int]]) -> Iterator[None]:
    """Appends the seconds, and the peak memory beyond what was in use before."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _status("VmRSS"), time.perf_counter()
    yield
    costs.append((time.perf_counter() - start, _status("VmHWM") - before))


def measure(name: str, scale: int) -> str:
    normfuse.optimize(group_norm(0.01)[0].eval(), torch.randn(1, 3, 16, 16))  # Imports, and a kernel.
    model, x = MODELS[name](scale)
    forward: list[tuple[float, int]] = []
    with torch.no_grad():
        for _ in range(3):
            with _measuring(forward):
                model.eval()(x)
    checks: list[tuple[float, int]] = []
    with progress.listening(lambda stage: _measuring(checks if stage.startswith("Checking") else [])):
        verdict = normfuse.optimize(model, x).report.verdict
    assert verdict, verdict
    one_pass, pass_memory = min(each[0] for each in forward), max(each[1] for each in forward)
    seconds, memory = sum(each[0] for each in checks), max(each[1] for each in checks)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    cells = (
        f"{name}, {scale}x",
        f"{seconds:.2f}",
        f"{15 * one_pass + 0.02 * len(verdict.regions):.2f}",
        f"{memory / 1e6:.0f}",
        f"{(1.5 * weights + 3 * pass_memory) / 1e6:.0f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print("| model | seconds | target | peak MB | target |\n|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or MODELS:
        for scale in (1, 10):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(measure, name, scale).result(), flush=True)


if __name__ == "__main__":
    main()

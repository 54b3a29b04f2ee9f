"""The time and memory that `optimize` spends on its check, at a usual size and at ten times that.

python -m benchmarks.verifier_cost [NAME ...] [--onnx] [--scale N ...]

Each model runs in a process of its own. Linux only.
"""

import argparse
import math
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import onnxruntime as ort
import torch
from torch import nn

import normfuse
from benchmarks.figures import record
from normfuse.report import progress

Built = tuple[nn.Module, torch.Tensor]
Subject = tuple[nn.Module | Path, Callable[[], object]]
"""What to optimize, and one forward pass of it."""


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
    """Appends the CPU seconds, and the peak memory beyond what was in use before."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _status("VmRSS"), time.process_time()
    yield
    costs.append((time.process_time() - start, _status("VmHWM") - before))


def _as_module(model: nn.Module, x: torch.Tensor, folder: str) -> Subject:
    return model, torch.no_grad()(lambda: model(x))


def _as_onnx(model: nn.Module, x: torch.Tensor, folder: str) -> Subject:
    """With the exporter's own folding off. The forward pass has as many threads as torch's."""
    path = Path(folder, "model.onnx")
    torch.onnx.export(model, (x,), path, dynamo=False, do_constant_folding=False, input_names=["x"])
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = torch.get_num_threads(), False
    session = ort.InferenceSession(path, options)
    return path, lambda: session.run(None, {"x": x.numpy()})


def measure(name: str, scale: int, form: str, folder: str) -> dict[str, str]:
    in_form = {"module": _as_module, "ONNX": _as_onnx}[form]
    warnings.simplefilter("ignore")
    small, x = group_norm(0.01)
    normfuse.optimize(in_form(small.eval(), x, folder)[0], x, target="cpu")  # Imports, and a kernel.
    model, x = MODELS[name](scale)
    subject, run = in_form(model.eval(), x, folder)
    forward: list[tuple[float, int]] = []
    while len(forward) < 3 and sum(seconds for seconds, _ in forward) < 10:
        with _measuring(forward):
            run()
    checks: list[tuple[float, int]] = []
    with progress.listening(lambda stage: _measuring(checks if stage.startswith("Checking") else [])):
        verdict = normfuse.optimize(subject, x, target="cpu").report.verdict
    assert verdict, verdict
    one_pass, pass_memory = min(each[0] for each in forward), max(each[1] for each in forward)
    seconds, memory = sum(each[0] for each in checks), max(each[1] for each in checks)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return {
        "weights MB": f"{weights / 1e6:.0f}",
        "forward seconds": f"{one_pass:.3f}",
        "forward MB": f"{pass_memory / 1e6:.0f}",
        "check seconds": f"{seconds:.2f}",
        "check MB": f"{memory / 1e6:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--onnx", action="store_const", const="ONNX", default="module", dest="form")
    parser.add_argument("--scale", type=int, nargs="+", default=[1, 10])
    options = parser.parse_args()
    for name in options.names or MODELS:
        for scale in options.scale:
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context) as pool, tempfile.TemporaryDirectory() as folder:
                figures = pool.submit(measure, name, scale, options.form, folder).result()
            record("verifier-cost", {"model": name, "as": options.form, "size": f"{scale}x"}, figures)


if __name__ == "__main__":
    main()

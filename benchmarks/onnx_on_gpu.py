"""How long `optimize --target cuda` takes on ONNX models: python -m benchmarks.onnx_on_gpu [NAME...]

Under `python -m tests.emulator` it gives the host's share, with the time spent on playing the GPU taken out.
There every kernel is taken to win its trial, and the seconds that the trials would run are listed apart.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import normfuse
from benchmarks import zoo
from normfuse.kernels import c_compiler
from normfuse.kernels.cuda import build, nvrtc
from normfuse.support import timing


def _vae_decoder(size):
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return model, (torch.randn(1, 4, size // 8, size // 8),)


def _bert(size):
    from transformers import BertConfig, BertModel

    tokens = torch.randint(8000, (1, size))
    model = zoo.FirstOutput(BertModel(BertConfig()), "input_ids", "attention_mask")
    return model, (tokens, torch.ones_like(tokens))


def _convnext(size):
    import timm

    return timm.create_model("convnextv2_tiny"), (torch.randn(1, 3, size, size),)


MODELS = {"vae_decoder": _vae_decoder, "bert_base": _bert, "convnextv2_tiny": _convnext}


def exported(name, size):
    """In float16, as models are deployed on a GPU."""
    path = zoo.CACHE / "exports" / f"{name}_{size}_float16" / "model.onnx"
    if not path.with_name("inputs.npz").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        model, inputs = MODELS[name](size)
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector.data += 0.1 * torch.randn_like(vector)  # Exporters delete a norm's default parameters.
        inputs = tuple(x.half() if x.is_floating_point() else x for x in inputs)
        graph = torch.onnx.export(model.half().eval(), inputs, path, verbose=False).model.graph
        np.savez(
            path.with_name("inputs.npz"), **{v.name: x for v, x in zip(graph.inputs, inputs, strict=True)}
        )
    return path


@contextmanager
def counting(*, emulated):
    counts = Counter()

    def counted(name, function, *arguments):
        counts[name] += 1
        return function(*arguments)

    def compare(baseline, candidate, seconds=1.0, **_):
        counts["trial seconds"] += seconds
        return timing.PairedTimes((2.0, 2.0), (1.0, 1.0))

    tools = {"TVM": (build, "_generate"), "NVRTC": (nvrtc, "compile_source"), "cc": (c_compiler, "_link")}
    with ExitStack() as stack:
        for name, place in tools.items():
            stack.enter_context(patch.object(*place, partial(counted, name, getattr(*place))))
        if emulated:
            stack.enter_context(patch.object(timing, "compare", compare))
        yield counts


def measure(path):
    emulated = "EMULATOR_FOLDER" in os.environ
    if emulated:
        from tests.emulator.cuda_provider import usage

        usage.reset()
    build.program_for.cache_clear()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, XDG_CACHE_HOME=folder),
        counting(emulated=emulated) as counts,
    ):
        started = time.perf_counter()
        result = normfuse.optimize(path, path.with_name("inputs.npz"), target="cuda")
        result.save(Path(folder, "model.onnx"))
        seconds = time.perf_counter() - started
    figures = {"fused": result.report.counts["fused"], "seconds": seconds, **counts}
    if emulated:
        figures["seconds"] -= usage.seconds
        figures |= {"sessions": usage.sessions, "at once": usage.most_sessions, "MB": usage.most_bytes / 1e6}
    return result.report.verdict.status, figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--size", type=int, default=64, help="an image's side, or the number of tokens")
    arguments = parser.parse_args()
    for name in arguments.names:
        status, figures = measure(exported(name, arguments.size))
        print(f"{name}: {status},", ", ".join(f"{key} {round(value, 1):g}" for key, value in figures.items()))


if __name__ == "__main__":
    main()

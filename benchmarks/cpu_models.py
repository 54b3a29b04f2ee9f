"""Whole models in ONNX Runtime, with kernels and without: python -m benchmarks.cpu_models [NAME ...]"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import normfuse
from benchmarks import zoo
from benchmarks.cpu_kernels.hosts import session
from normfuse.frontends.onnx.files import library_path
from normfuse.timing import compare

MODELS = ("resnetv2_50x1_bit", "minilm", "deit_tiny", "convnext_atto", "unet2d", "densenet121", "llama")


def measure(name, seconds):
    source, inputs = zoo.onnx_export(name)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        normfuse.optimize(source, target="cpu", verify=False).save(path)
        library = library_path(path)
        ours = partial(session(path, library=library if library.exists() else None).run, None, inputs)
    for disabled in ([], ["SkipLayerNormFusion"]):
        original = partial(session(source, disabled=disabled).run, None, inputs)
        np.testing.assert_allclose(ours()[0], original()[0], rtol=1e-3, atol=1e-3)
        yield compare(original, ours, seconds=seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, help=f"any of {', '.join(zoo.ZOO)}")
    parser.add_argument("--seconds", type=float, default=4, help="for each comparison")
    arguments = parser.parse_args()
    ort.set_global_thread_pool_sizes(os.cpu_count(), 1)
    print("| model | ms before | speedup (quartiles) | over the runtime without SkipLayerNormalization |")
    print("|---|--:|--:|--:|")
    for name in arguments.names:
        default, unfused = measure(name, arguments.seconds)
        quartiles = "{:.2f} to {:.2f}".format(*default.spread)
        print(
            f"| {name} | {default.baseline_seconds * 1e3:.1f} | {default.speedup:.2f} ({quartiles}) "
            f"| {unfused.speedup:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""The error and the time of transformers in int8, with normfuse and its peers: python -m benchmarks.int8

The error is the KL divergence for a language model, and otherwise 1 - cosine for each token. It is measured
on inputs that no tool saw. The time is a ratio to the original under `quantize_dynamic` with its defaults.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.quantization import quantize_dynamic
from scipy.special import log_softmax

import normfuse
from benchmarks.figures import record
from benchmarks.int8_models import HELD_OUT, MODELS, Case, case
from normfuse.support import timing


def defaults(model: Case, path: Path) -> None:
    quantize_dynamic(model.path, path)


def per_channel(model: Case, path: Path) -> None:
    quantize_dynamic(model.path, path, per_channel=True)


def without_down(model: Case, path: Path) -> None:
    """Per channel too, with each layer in float that has more inputs than outputs."""
    graph = onnx.load(model.path).graph
    shapes, names = {tensor.name: tensor.dims for tensor in graph.initializer}, []
    for node in graph.node:
        if node.op_type in ("MatMul", "Gemm") and (shape := shapes.get(node.input[1])):
            is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
            if shape[is_transposed] > shape[not is_transposed]:
                names.append(node.name + "_MatMul" * (node.op_type == "Gemm"))
    quantize_dynamic(model.path, path, per_channel=True, nodes_to_exclude=names)


def smooth_quant(model: Case, path: Path) -> None:
    """NNCF's static quantization, which applies SmoothQuant to a transformer."""
    import nncf

    original = onnx.load(model.path)
    if original.opset_import[0].version < 13:  # Steps for each channel need that.
        original = onnx.version_converter.convert_version(original, 13)
    settings = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(model.given)}
    onnx.save(nncf.quantize(original, nncf.Dataset(model.given), **settings), path)


def ready_for(model: Case, path: Path) -> None:
    _optimize(model, path, ready_for="int8")
    quantize_dynamic(path, path)


def dtype(model: Case, path: Path) -> None:
    _optimize(model, path, dtype="int8", verify=False)


def _optimize(model: Case, path: Path, **options) -> None:
    start, used = time.perf_counter(), time.process_time()
    result = normfuse.optimize(model.path, samples=model.given, **options)
    result.save(path, reports=[path.with_suffix(".json")])
    seconds = f"{time.perf_counter() - start:.0f} s, and {time.process_time() - used:.0f} s of a core"
    print(f"{path.stem}: {seconds}; {result.report.verdict and result.report.verdict.status}", flush=True)


TOOLS: dict[str, Callable[[Case, Path], None]] = {
    tool.__name__: tool for tool in (defaults, ready_for, per_channel, without_down, smooth_quant, dtype)
}


def error(expected: np.ndarray, found: np.ndarray, *, is_language_model: bool) -> float:
    if is_language_model:
        p, q = log_softmax(expected, axis=-1), log_softmax(found, axis=-1)
        return float((np.exp(p) * (p - q)).sum(axis=-1).mean())
    lengths = np.linalg.norm(expected, axis=-1) * np.linalg.norm(found, axis=-1)
    return float(1 - ((expected * found).sum(axis=-1) / lengths).mean())


def runner(path: Path) -> Callable[[dict], np.ndarray]:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def measure(model: Case, paths: dict[str, Path]) -> dict[str, tuple[float, float]]:
    """The error and the relative time of each tool's model."""
    expected, baseline = list(map(runner(model.path), model.unseen)), runner(paths["defaults"])
    figures = {}
    for tool, path in paths.items():
        run = baseline if tool == "defaults" else runner(path)
        pairs = zip(expected, map(run, model.unseen), strict=True)
        mean = statistics.mean(error(*pair, is_language_model=model.is_language_model) for pair in pairs)
        if run is baseline:
            figures[tool] = mean, 1.0
            continue
        times = timing.compare(*(partial(each, model.unseen[0]) for each in (baseline, run)), seconds=0.5)
        figures[tool] = mean, 1 / times.speedup
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--keep", type=Path, help="a folder for the int8 models; those in it are used again")
    parser.add_argument("--only-make", action="store_true", help="make the models, and measure nothing")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tools = list(dict.fromkeys(["defaults", *arguments.tools]))
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            model, folder = case(name), arguments.keep or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            paths = {tool: folder / f"{name}.{tool}.onnx" for tool in tools}
            for tool, path in paths.items():
                if not path.exists():
                    TOOLS[tool](model, path)
            for tool, (mean, ratio) in ({} if arguments.only_make else measure(model, paths)).items():
                figures = {"error": f"{mean:.3g}", "time": f"{ratio:.2f}", "held out": name in HELD_OUT}
                record("int8", {"model": name, "tool": tool}, figures)


if __name__ == "__main__":
    main()

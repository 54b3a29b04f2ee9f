"""What folds do to a later int8 quantization: python -m benchmarks.int8_folds [NAME ...]

The models have trained weights, from the Hugging Face hub. The data comes with scikit-learn.
"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static

import normfuse
from benchmarks.figures import record


@dataclass(frozen=True)
class Task:
    path: Path
    feeds: list[dict[str, np.ndarray]]
    metric: str
    score: Callable[[np.ndarray, np.ndarray], float]
    """Of the first outputs, given those of the float32 original."""
    quantizers: tuple[str, ...] = ("dynamic",)


class Calibration(CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds[:8])

    def get_next(self):
        return next(self._feeds, None)


def quantize(source, path, quantizer, feeds):
    if quantizer == "dynamic":
        quantize_dynamic(source, path, per_channel=True)
    else:
        quantize_static(source, path, Calibration(feeds), per_channel=quantizer == "static")


def scaler_mlp(folder):
    from skl2onnx import to_onnx
    from sklearn.datasets import load_breast_cancer
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    features, labels = load_breast_cancer(return_X_y=True)
    features = features.astype(np.float32)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier((64,), max_iter=100, random_state=0))
    model = to_onnx(pipeline.fit(features, labels), features[:1], options={"zipmap": False}, target_opset=17)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return Task(path, [{"X": features}], "accuracy", lambda found, _: np.mean(found == labels))


def export(model, feed, folder):
    """With nothing folded by the exporter."""
    example, path = tuple(map(torch.from_numpy, feed.values())), folder / "model.onnx"
    options = {"opset_version": 17, "dynamo": False, "do_constant_folding": False}
    torch.onnx.export(model.eval(), example, path, input_names=list(feed), **options)
    return path


def resnet18(folder):
    import timm
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import v2

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    settings = model.pretrained_cfg
    steps = v2.ToImage(), v2.RandomResizedCrop(224), v2.ToDtype(torch.float32, scale=True)
    crop = v2.Compose([*steps, v2.Normalize(settings["mean"], settings["std"])])
    feeds = [{"x": crop(photo)[None].numpy()} for photo in load_sample_images().images * 12]

    def error(found, expected):
        return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(1, keepdims=True))

    return Task(
        export(model, feeds[0], folder),
        feeds,
        "relative error of logits",
        error,
        quantizers=("static", "static, per tensor"),
    )


TASKS = {task.__name__: task for task in (scaler_mlp, resnet18)}


def outputs(path, feeds):
    session = ort.InferenceSession(path)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def measure(task, quantizer, folder):
    """The score in float32, and in int8 of the original, with all folds, and made ready."""
    expected = outputs(task.path, task.feeds)
    yield f"{task.score(expected, expected):.4g}"
    optimized, quantized = folder / "optimized.onnx", folder / "int8.onnx"
    for options in (None, {"ready_for": "float32"}, {"ready_for": "int8"}):
        if options is not None:
            result = normfuse.optimize(task.path, verify=False, **options)
            result.save(optimized)
        source = task.path if options is None else optimized
        quantize(source, quantized, quantizer, task.feeds)
        yield f"{task.score(outputs(quantized, task.feeds), expected):.4g}"
    reasons = [remark.reason for remark in result.report.remarks]
    yield f"{sum(reason in ('ready-for', 'raw-features') for reason in reasons)} of {len(reasons)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    columns = "float32", "int8", "int8 with all folds", "with --ready-for int8", "folds declined"
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            task = TASKS[name](Path(scratch))
            for quantizer in task.quantizers:
                figures = dict(zip(columns, measure(task, quantizer, Path(scratch)), strict=True))
                record(
                    "int8-folds", {"model": name, "quantizer": quantizer}, {"metric": task.metric} | figures
                )


if __name__ == "__main__":
    main()

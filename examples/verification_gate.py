"""A verification gate: another tool's result ships only if it still computes the same function.

Usage: python examples/verification_gate.py FOLDER
A float16 conversion is held to an error budget of 1%.
In a shell, `normfuse verify A B` is the same gate: only equivalent models exit with status 0.
"""

import sys
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.transformers.float16 import convert_float_to_float16

import normfuse
from normfuse.demo import demo_model


def gate(original: Path, candidate: Path) -> None:
    verdict = normfuse.verify(original, candidate)
    print(f"{candidate.name} {'ships' if verdict else 'is held back'}: {verdict}")


def optimize_with_onnxruntime(source: Path, out: Path) -> Path:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(out)
    onnxruntime.InferenceSession(source, options)
    return out


def convert_to_float16(source: Path, out: Path) -> Path:
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), out)
    return out


def lose_epsilon(source: Path, out: Path) -> Path:
    """A fault that ordinary inputs hardly show at the outputs."""
    model = onnx.load(source)
    norm = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    norm.attribute.append(onnx.helper.make_attribute("epsilon", 0.0))
    onnx.save(model, out)
    return out


original = Path(sys.argv[1], "original.onnx")
onnx.save(demo_model(), original)
gate(original, optimize_with_onnxruntime(original, original.with_name("runtime.onnx")))
gate(original, convert_to_float16(original, original.with_name("float16.onnx")))
gate(original, lose_epsilon(original, original.with_name("faulty.onnx")))

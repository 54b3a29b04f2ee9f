"""The share of an ONNX model's time that goes to normalization, by ONNX Runtime's profiler."""

import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from normfuse.bench.shares import RUNS, norm_nodes, share
from normfuse.formats.onnx_node import DOMAIN
from normfuse.frontends.onnx import files, prepare
from normfuse.frontends.onnx.read import read
from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.verification.inputs.signature import Inputs
from normfuse.verification.onnx.session import Kernels

# The runtime rewrites the graph before it runs it. A norm then shows by the name that we gave it, by the
# operator that it was fused into, or as the convolution that stands in for it in the blocked layout.
_NORM_NAME = re.compile(r"norm \d+_kernel_time|.*_(bn|mul)_nchwc.*")
# Their time is that of the nodes inside them, which have entries of their own.
_CONTROL_FLOW = ("If", "Loop", "Scan")
_ERRORS_ONLY = 3


def norm_share(source: Any, inputs: Inputs, *, on_gpu: bool) -> float:
    model = prepare.with_port_names(prepare.for_reading(files.load(source)))
    name_by_role(model)
    durations, norms = defaultdict(list), set()
    for event in profile(model, inputs, on_gpu=on_gpu):
        durations[event["name"]].append(event["dur"])
        if is_norm_event(event):
            norms.add(event["name"])
    return share(durations, norms)


def is_norm_event(event: dict[str, Any]) -> bool:
    return bool(_NORM_NAME.fullmatch(event["name"])) or event["args"]["op_name"].endswith("Normalization")


def name_by_role(model: ir.Model) -> None:
    target = OnnxTarget(None, model.opset_imports.get("", 1))
    norms = {origin for graph in read(model).values() for origin in norm_nodes(graph, target)}
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"{'norm' if node in norms or node.domain == DOMAIN else 'other'} {number}"


def profile(model: ir.Model, inputs: Inputs, *, on_gpu: bool) -> list[dict[str, Any]]:
    """Run the model under ONNX Runtime's profiler, and return an event for each run of each node."""
    with tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
        path = Path(folder, "model.onnx")
        files.save(model, path)
        options = ort.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        providers = Kernels(model, on_gpu=on_gpu).register(options)
        session = ort.InferenceSession(path, options, providers)
        for _ in range(RUNS):
            session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    return [
        event for event in events if event["cat"] == "Node" and event["args"]["op_name"] not in _CONTROL_FLOW
    ]

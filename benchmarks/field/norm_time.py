"""What is left: the time of each model with kernels that goes to norms and their elementwise neighbours."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import onnx_ir as ir
import torch

import normfuse
from benchmarks import zoo
from benchmarks.figures import record
from normfuse.bench.onnx_profile import is_norm_event, name_by_role, profile
from normfuse.frontends.onnx import files
from normfuse.support import timing

_ELEMENTWISE = (
    "Add Sub Mul Div Pow Sqrt Neg Relu LeakyRelu PRelu Elu Clip Sigmoid Tanh Erf Gelu HardSwish Pad"
)


def _name_neighbours(model: ir.Model) -> None:
    pending = [node for node in model.graph if node.name.startswith("norm")]
    while pending:
        node = pending.pop()
        for other in (*node.predecessors(), *node.successors()):
            if other.op_type in _ELEMENTWISE.split() and other.name.startswith("other"):
                other.name = other.name.replace("other", "neighbour")
                pending.append(other)


@cache
def _copy_microseconds(moved_bytes: int) -> float:
    """Half of them are read and half written."""
    source = torch.ones(max(moved_bytes // 8, 1))
    copy = partial(torch.empty_like(source).copy_, source)
    return 1e6 * timing.compare(copy, copy, seconds=0.02).baseline_seconds


def measure(name: str) -> dict[str, str]:
    path, inputs = zoo.onnx_export(name)
    with tempfile.TemporaryDirectory() as folder:
        normfuse.optimize(path, target="cpu", verify=False).save(optimized := Path(folder, "model.onnx"))
        name_by_role(model := files.load(optimized))
        _name_neighbours(model)
        events = defaultdict(list)
        for event in profile(model, inputs, on_gpu=False):
            events[event["name"]].append(event)
    times, copy = defaultdict(float), 0.0
    for runs in events.values():
        event, operator = runs[0], runs[0]["args"]["op_name"]
        is_neighbour = event["name"].startswith("neighbour") and operator in _ELEMENTWISE.split()
        role = "norms" if is_norm_event(event) else "neighbours" if is_neighbour else "other"
        times["reorders" if operator.startswith("Reorder") else role] += statistics.median(
            e["dur"] for e in runs
        )
        if role == "norms":
            copy += _copy_microseconds(
                int(event["args"]["activation_size"]) + int(event["args"]["output_size"])
            )
    total, spent = sum(times.values()), times["norms"] + times["neighbours"]
    shares = {role: f"{times[role] / total:.1%}" for role in ("norms", "neighbours", "reorders")}
    return shares | {"both over a copy": f"{spent / copy:.1f}x" if copy else ""}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.field.norm_time", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(zoo.ZOO))
    for name in parser.parse_args().models:
        record("norm-time", {"model": name}, measure(name))


if __name__ == "__main__":
    main()

"""The share of an exported program's time that goes to normalization, node by node."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import fx

from normfuse import torch_internals
from normfuse.bench.shares import RUNS, norm_nodes, share
from normfuse.frontends.torch import files
from normfuse.frontends.torch.read import read
from normfuse.frontends.torch.write_target import TorchTarget
from normfuse.modules.capture import capture
from normfuse.verification.inputs.signature import Inputs
from normfuse.verification.running.runner import Runner


class _Stopwatch(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.durations: dict[fx.Node, list[float]] = defaultdict(list)

    def run_node(self, n: fx.Node) -> Any:
        if not isinstance(n.target, torch_internals.OpOverload | torch_internals.HigherOrderOperator):
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        start = time.perf_counter()
        result = n.target(*args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.durations[n].append(time.perf_counter() - start)
        return result


@torch.no_grad()
def norm_share(path: Path, runner: Runner, inputs: Inputs) -> float:
    (part,) = capture(files.load(path), None).parts
    flow, feeds = runner.dataflows(inputs)[part.name]
    stopwatch = _Stopwatch(part.graph)
    for _ in range(RUNS):
        stopwatch.run(*(flow.from_array(name, array) for name, array in feeds.items()))
    spelled = norm_nodes(read(part.graph), TorchTarget(None))
    norms = (
        n for n in stopwatch.durations if n in spelled or getattr(n.target, "namespace", "") == "normfuse"
    )
    return share(stopwatch.durations, norms)

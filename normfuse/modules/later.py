"""The pipeline's job for one graph that is traced or refolded after `optimize` has returned."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from normfuse.frontends.job import Attempt, Calibration, Compile
from normfuse.frontends.torch.exported import example_like
from normfuse.frontends.torch.probing import neutral_modes
from normfuse.frontends.torch.rewriting import KERNEL_DEVICES
from normfuse.modules.calibrating import calibrations
from normfuse.modules.traced import Rewriting, executable


class GraphJob:
    def __init__(self, rewriting: Rewriting, target: str | None) -> None:
        self._rewriting = rewriting
        # Kernels follow a model that has moved to another device.
        has_kernels = target != "portable" and rewriting.device in KERNEL_DEVICES
        self.target = rewriting.device if has_kernels else "portable"

    def attempt(self, compile_: Compile) -> Attempt:
        return self._rewriting.attempt(self.target, compile_)

    def start_conversion(self, attempt: Attempt, dtype: str, samples: Sequence[Any]) -> list[Calibration]:
        return list(calibrations([[self._rewriting]], attempt.changes))

    def pair(self, model: Any) -> tuple[Any, Any, Any] | None:
        rewriting = self._rewriting
        args = rewriting.arguments_as_read() if rewriting.is_real else _made_up_arguments(rewriting)
        if args is None:
            return None
        graphs = (rewriting.traced.module, rewriting.assemble(model).graph)
        before, after = (_Replay(_as_called(graph, rewriting), args) for graph in graphs)
        return before, after, ()


def _made_up_arguments(rewriting: Rewriting) -> list[Any] | None:
    """Generates arguments for an export, which has only real weights. None if the graph rejects them."""
    given = zip(rewriting.args, rewriting.traced.inputs, strict=True)
    args = [example_like(node.meta.get("val")) if arg is None else arg for arg, node in given]
    try:
        with neutral_modes(), torch.no_grad():
            _as_called(rewriting.traced.module, rewriting)(*args)
    except (RuntimeError, IndexError):
        return None
    return args


def _as_called(graph: fx.GraphModule, rewriting: Rewriting) -> Callable[..., Any]:
    run, overwritten, autocast = executable(graph), rewriting.traced.overwritten, rewriting.autocast

    def call(*args: Any) -> Any:
        given = [arg.clone() if index in overwritten else arg for index, arg in enumerate(args)]
        with autocast():
            return run(*given), [given[index] for index in overwritten]

    return call


class _Replay(nn.Module):
    """A module that replays one call of a graph.

    The call's tensors are its parameters, so that the verifier can measure rounding on them.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__()
        self.function = function
        self.args = nn.ParameterList(
            nn.Parameter(arg.detach(), requires_grad=False) if isinstance(arg, torch.Tensor) else arg
            for arg in args
        )
        self.eval()

    def forward(self) -> Any:
        return self.function(*self.args)

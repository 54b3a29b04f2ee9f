"""`normfuse bench`: two models timed in turns, and where the time goes."""

from pathlib import Path
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.report.latency import Latency
from normfuse.report.progress import stage
from normfuse.support import timing
from normfuse.verification.inputs.signature import Inputs, Shapes
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.running.runner import Runner, first_run, open_pair, with_texts_encoded


def measure(
    a: Any,
    b: Any,
    example_inputs: Any = None,
    *,
    shapes: Shapes | None = None,
    seconds: float = 3.0,
    tokenizer: str | None = None,
) -> Latency:
    """Time and profile two models, each an ONNX model or the path of an .onnx or .pt2 file.

    If the inputs are a text file, its first line is timed.
    """
    example_inputs, lines = with_texts_encoded(example_inputs, None, (a, b), tokenizer)
    if lines is not None:
        example_inputs = next(lines).inputs
    with open_pair(a, b) as (first, second):
        try:
            with first.loaded() as run:
                case, _ = first_run(first, run, *first.candidates(example_inputs, shapes, seed=0))
            inputs = second.translate(first, case.inputs)
            with stage("Timing"):
                timed = timing.compare(
                    first.timed_call(case.inputs), second.timed_call(inputs), seconds=seconds
                )
            with stage("Profiling"):
                shares = _norm_share(a, first, case.inputs), _norm_share(b, second, inputs)
        except CannotRun as failure:
            raise NormfuseError(f"A model cannot be run ({failure}), so give two that can.") from failure
    return Latency(timed, case.label, shares)


def _norm_share(model: Any, runner: Runner, inputs: Inputs) -> float:
    if isinstance(model, Path) and model.suffix == ".pt2":
        from normfuse.bench import torch_profile

        return torch_profile.norm_share(model, runner, inputs)
    from normfuse.bench import onnx_profile

    return onnx_profile.norm_share(model, inputs, on_gpu=runner.on_gpu)

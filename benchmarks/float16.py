"""Error in float16, beside what users do otherwise: python -m benchmarks.float16 [NAME ...]

Each model is converted on some inputs, or on none, and evaluated on one that no converter has seen. That is
done strictly: every value is rounded to its type. The error is the one of `normfuse verify`: the root mean
square difference from the float32 original over that output's spread, in the worst output.
"""

import argparse
import logging
import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

import normfuse
from benchmarks.figures import percent, record
from benchmarks.float16_models import CASES, Arrays, Case
from normfuse.verification import hold_to_budget
from normfuse.verification.running.runner import open_runner

Outcome = tuple[list[np.ndarray], dict[str, str]]
"""The outputs on the unseen input, and further figures."""


def plain_cast(model: Path | onnx.ModelProto) -> onnx.ModelProto:
    cast = convert_float_to_float16(
        onnx.load(model) if isinstance(model, Path) else model, keep_io_types=True
    )
    OnnxModel(cast).topological_sort()
    return cast


def autocast(path: Path, inputs: dict[str, np.ndarray]) -> onnx.ModelProto:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "inputs.npz"), **inputs)
        options = {"keep_io_types": True, "calibration_data": str(data), "providers": ["cpu"]}
        return convert_to_mixed_precision(str(path), "fp16", **options)


def strictly(model: Path | onnx.ModelProto, inputs: Arrays) -> list[np.ndarray]:
    with open_runner(model) as runner, runner.loaded_strictly() as run:
        return list(run(inputs).values())


def ours(case: Case, samples: list[Arrays] | None) -> Outcome:
    result = normfuse.optimize(case.path, samples=samples, dtype="float16")
    found, status = result.report.narrowing.findings, result.report.verdict.status
    figures = {"verdict": status, "matrix work in float32": f"{found.float32_work / found.work:.1%}"}
    return strictly(result.model, case.unseen), figures


def ready_and_cast(case: Case) -> Outcome:
    ready = normfuse.optimize(case.path, samples=case.given, ready_for="float16", verify=False).model
    return strictly(plain_cast(ready), case.unseen), {}


def in_torch(case: Case, make: Callable[[], torch.nn.Module], dtype: torch.dtype) -> Outcome:
    tensors = map(torch.from_numpy, case.unseen.values())
    found = make().eval()(*(x.to(dtype) if x.is_floating_point() else x for x in tensors))
    return [y.float().numpy() for y in (found if isinstance(found, tuple) else [found])], {}


def converters(case: Case) -> dict[str, Callable[[], Outcome]]:
    found = {
        "--dtype float16 --inputs": partial(ours, case, case.given),
        "--dtype float16, no inputs": partial(ours, case, None),
        "ONNX Runtime's converter": lambda: (strictly(plain_cast(case.path), case.unseen), {}),
        "--ready-for float16, then that converter": partial(ready_and_cast, case),
    }
    if find_spec("modelopt"):
        found["ModelOpt's AutoCast"] = lambda: (strictly(autocast(case.path, case.given[0]), case.unseen), {})
    if load := case.load:

        def module() -> torch.nn.Module:
            samples = [tuple(map(torch.from_numpy, each.values())) for each in case.given]
            return normfuse.optimize(load(torch.float32).eval(), samples=samples, dtype="float16").model

        for dtype in (torch.float16, torch.bfloat16):
            found[f"from_pretrained(dtype={dtype})"] = partial(in_torch, case, partial(load, dtype), dtype)
        found['a module with dtype="float16"'] = partial(in_torch, case, module, torch.float16)
    return found


def judge(case: Case, expected: list[np.ndarray], convert: Callable[[], Outcome]) -> dict[str, str]:
    try:
        found, figures = convert()
    except Exception as error:  # A converter that fails on a model is a result.
        print(f"{error!r:.300}")
        return {"error": "refused" if isinstance(error, normfuse.NormfuseError) else "fails"}
    if [y.shape for y in found] != [y.shape for y in expected]:
        return {"error": "another shape", **figures}
    named = ({str(index): y for index, y in enumerate(each)} for each in (expected, found))
    error = max(each.relative_error for each in hold_to_budget(*([each] for each in named)).outputs)
    same = found[0].argmax(-1) == expected[0].argmax(-1) if case.has_tokens else None
    tokens = "" if same is None else f"{same.sum()} of {same.size}"
    return {"error": percent(error), "same top token": tokens, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--only", default="", help="a regular expression for the converters' names")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for name in arguments.names:
        torch.manual_seed(0)
        case = CASES[name]()
        expected = strictly(case.path, case.unseen)
        for converter, convert in converters(case).items():
            if re.search(arguments.only, converter):
                record("float16", {"model": name, "converter": converter}, judge(case, expected, convert))


if __name__ == "__main__":
    main()

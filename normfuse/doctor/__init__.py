"""`normfuse doctor`: optimize a small model on each device and runtime of this machine."""

import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distributions

import normfuse
from normfuse.doctor import needs
from normfuse.doctor.findings import Check, Timing, cause_of
from normfuse.passes.remarks import Reason
from normfuse.report import Report, wording
from normfuse.report.progress import stage

_PACKAGES = ("torch", "onnxruntime", "onnxruntime-gpu", "apache-tvm", "cuda-bindings", "llvmlite")


def versions() -> dict[str, str | None]:
    found = {name: next((each.version for each in distributions(name=name)), None) for name in _PACKAGES}
    return {"normfuse": normfuse.__version__, "python": platform.python_version(), **found}


def examine(*, benchmark: bool) -> Iterator[Check | Timing]:
    """Yield the result of each check, and then of the benchmark, which runs on a GPU if torch has one."""
    started, working = time.monotonic(), None
    for target in ("portable", "cpu", "cuda"):
        yield _check(f"ONNX Runtime, target {target}", partial(_onnx_job, target))
    for name, device in _torch_devices().items():
        yield (check := _check(f"PyTorch on {name}", partial(_torch_job, device)))
        working = device.partition(":")[0] if check.status == "ok" else working
    if benchmark and working:
        from normfuse.doctor.benchmark import timings

        yield from timings(working, started)
    elif benchmark:
        yield Check("The benchmark", "failed", "it needs a device on which PyTorch's job works")


def _check(name: str, job: Callable[[], Report]) -> Check:
    try:
        with stage(name):
            report = job()
    except needs.Missing as missing:
        return Check(name, "missing", missing.what, missing.remedy)
    except Exception as error:  # Whatever it is, the other jobs still have something to tell.
        return Check(name, "failed", cause_of(error))
    for remark in report.remarks:
        if remark.reason in (Reason.KERNEL_FAILED, Reason.FAILED_CHECK):
            return Check(name, "failed", f"{remark.kind}: {remark.detail}")
    return Check(name, "ok" if report.verdict else "failed", f"{wording.headline(report)}; {report.verdict}")


def _onnx_job(target: str) -> Report:
    needs.package("onnxruntime")
    needs.package("onnx_ir", "onnx-ir")
    if target == "cpu":
        needs.tvm()
        needs.compiler()
    if target == "cuda":
        needs.onnx_gpu()
    from normfuse.demo import demo_model
    from normfuse.doctor.widths import real_widths

    return normfuse.optimize(real_widths() if target == "cuda" else demo_model(), target=target).report


def _torch_devices() -> dict[str, str]:
    try:
        needs.torch_gpu()
    except needs.Missing:
        return {"the CPU": "cpu", "a GPU": "cuda"}
    import torch

    gpus = range(torch.cuda.device_count())
    return {"the CPU": "cpu"} | {f"cuda:{i}, {torch.cuda.get_device_name(i)}": f"cuda:{i}" for i in gpus}


def _torch_job(device: str) -> Report:
    if device == "cpu":
        needs.package("torch")
        needs.tvm()
        needs.package("llvmlite")
    else:
        needs.torch_gpu()
    from normfuse.doctor.models import SMALL

    return normfuse.optimize(*SMALL.on(device)).report

"""What a job needs of the machine. Each function raises `Missing` with the command that mends it."""

import ctypes
from importlib.util import find_spec

from normfuse.errors import NormfuseError
from normfuse.kernels import c_compiler
from normfuse.kernels.compiler import check_system
from normfuse.kernels.cuda import bundle, nvrtc


class Missing(Exception):
    def __init__(self, what: str, remedy: str | None = None) -> None:
        super().__init__(what)
        self.what, self.remedy = what, remedy


def package(name: str, requirement: str | None = None) -> None:
    if find_spec(name) is None:
        raise Missing(f"{name} is not installed", f"pip install {requirement or name}")


def linux() -> None:
    try:
        check_system()
    except NormfuseError:
        raise Missing("kernels need Linux") from None


def tvm() -> None:
    linux()
    package("tvm", "'apache-tvm>=0.27,<0.28'")


def compiler() -> None:
    if not c_compiler.is_installed():
        raise Missing(f"there is no C compiler {c_compiler.command()[0]}", "apt-get install gcc")


def driver() -> None:
    linux()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        raise Missing("there is no NVIDIA driver") from None
    if status:
        raise Missing(f"the NVIDIA driver finds no GPU that it can use (CUDA error {status})", "nvidia-smi")


def gpu_compilers(cuda_major: str = "13") -> None:
    tvm()
    try:
        nvrtc.version()
    except NormfuseError:
        name = "nvidia-cuda-nvrtc" + "-cu12" * (cuda_major == "12")
        remedy = f"pip install 'cuda-bindings=={cuda_major}.*' '{name}=={cuda_major}.*'"
        raise Missing("NVRTC is not installed", remedy) from None


def torch_gpu() -> None:
    driver()
    package("torch")
    import torch

    if torch.version.cuda is None:
        raise Missing("this build of torch has no CUDA", "pip install --force-reinstall torch")
    if not torch.cuda.is_available():
        raise Missing(
            f"torch cannot use the driver, which may be older than its CUDA {torch.version.cuda}",
            "nvidia-smi",
        )
    if not bundle.is_loaded():
        gpu_compilers(torch.version.cuda.partition(".")[0])


def onnx_gpu() -> None:
    from normfuse.verification.onnx import gpu

    obstacle = gpu.obstacle()
    if obstacle == gpu.OVERWRITTEN:
        raise Missing("onnxruntime has overwritten onnxruntime-gpu", gpu.REINSTALL)
    driver()
    if obstacle:
        is_cpu_build = obstacle == gpu.CPU_BUILD
        raise Missing(
            obstacle, gpu.REINSTALL if is_cpu_build else "pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    gpu_compilers()
    try:
        nvrtc.assembler()
    except NormfuseError:
        raise Missing("nvJitLink is not installed", "pip install 'nvidia-nvjitlink==13.*'") from None
    compiler()

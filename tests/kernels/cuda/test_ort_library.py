"""The library for the CUDA provider, on a machine with no GPU. tests/gpu runs it."""

import ctypes.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from normfuse.errors import NormfuseError
from normfuse.kernels.cuda import LAUNCH_HEADER
from normfuse.kernels.ort_library import cuda, library_for
from tests.emulator import packaged_file
from tests.kernels.cases import LAYER, Case, spec
from tests.kernels.test_ort_library import model_of, session_of


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has an NVIDIA driver")
def test_a_machine_without_a_driver_gets_an_error():
    with pytest.raises(Exception, match="needs an NVIDIA driver"):
        session_of(model_of(Case(LAYER, (2, 768)), device="cuda"))


def test_names_nvrtc_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(NormfuseError, match=r"NVRTC.*\[cuda\] extra"):
        library_for(model_of(Case(spec("layer", 14), (2, 14)), device="cuda"))


def test_declares_the_driver_as_its_header_does():
    """Each parameter has the header's size, which is all that the calling convention sees of it."""
    declarations = re.findall(
        r"static int \(\*(cu\w+)\)(\(.*?\));", Path(cuda.__file__).with_suffix(".c").read_text(), re.DOTALL
    )
    assert len(declarations) == 12
    source = """
        #include <cuda.h>
        #include <utility>
        #include "launch.h"
        template <class R, class... P> std::index_sequence<sizeof(R), sizeof(P)...> sizes(R (*)(P...));
        static_assert(sizeof(CUmemPoolProps) == 22 * sizeof(int) && CU_MEMPOOL_ATTR_RELEASE_THRESHOLD == 4);
        static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
        static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
    """ + "".join(
        f"static_assert(std::is_same_v<decltype(sizes({name})), decltype(sizes((int (*){parameters})0))>);"
        for name, parameters in declarations
    )
    headers = packaged_file("nvidia-cuda-runtime", "cuda.h").parent
    command = [
        "g++",
        "-std=c++17",
        f"-I{headers}",
        f"-I{LAUNCH_HEADER.parent}",
        "-fsyntax-only",
        "-xc++",
        "-",
    ]
    subprocess.run(command, input=source, text=True, check=True)

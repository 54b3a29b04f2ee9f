"""The library for the CUDA provider, built against the emulator and run on the CPU provider."""

import ctypes.util
import re
import subprocess
import sys
from pathlib import Path

import onnx_ir as ir
import pytest

from normfuse.errors import NormfuseError
from normfuse.kernels.cuda.build import program_for
from normfuse.kernels.ort_library import cuda, library_for
from normfuse.kernels.variant import Variant
from normfuse.runtime.ort import node_for
from tests.emulator import packaged_file
from tests.kernels.cases import BLOCK, GROUP, LAYER, Case, assert_right
from tests.kernels.test_ort_library import model_of, run, session_of

STREAM = 0x51


def cuda_model_of(case):
    model = model_of(case)
    (node,) = model.graph
    node.op_type, attributes = node_for(case.spec, "cuda")
    node.attributes["device"] = ir.AttrString("device", attributes["device"])
    return model


@pytest.fixture
def emulated_session(emulator, monkeypatch):
    real_files = cuda.files
    changes = {
        "CUDAExecutionProvider": "CPUExecutionProvider",
        "libcuda.so.1": str(emulator.path),
        "return stream;": f"return (char*)stream + {STREAM};",  # The CPU provider's is null.
    }

    def files(variants):
        for program in (program_for(variant, "compute_80") for variant in variants):
            emulator.install(program.image, program.source)
        result = real_files(variants)
        for old, new in changes.items():
            assert result["cuda.c"].count(old.encode()) == 1
            result["cuda.c"] = result["cuda.c"].replace(old.encode(), new.encode())
        return result

    monkeypatch.setattr(cuda, "files", files)
    emulator.allow_only([(0, 2**63)])  # Only ONNX Runtime knows where its tensors are.
    return lambda case: session_of(cuda_model_of(case))


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (Case(LAYER, (3, 5, 768)), 1),
        (Case(LAYER, (3, 0, 768)), 0),
        (Case(BLOCK, (3, 5, 77), {"residual": (1, 5, 77), "scale": (3, 1, 77), "shift": (77,)}), 1),
        (Case(BLOCK, (5, 5, 77), {"x": (5, 77), "scale": (5, 5, 1), "shift": ()}), 1),
        (Case(GROUP, (2, 30, 4, 6)), 1),
        (Case(GROUP, (2, 30, 3, 5), {"residual": (3, 1)}), 1),
        (Case(GROUP, (1, 30, 100, 90)), 3),
    ],
    ids=str,
)
def test_gives_the_formula_on_the_providers_stream(emulated_session, emulator, case, launches):
    outputs = run(emulated_session(case), case)
    assert [launch.stream for launch in emulator.launches] == [STREAM] * launches
    if launches:
        assert_right(case.spec, case.operands(), outputs)


@pytest.mark.parametrize("shape", [(2, 30, 40, 60), (2, 30, 41, 61), (1, 30, 100, 90), (1, 30, 101, 91)])
def test_chooses_the_launches_that_torch_does(emulated_session, emulator, shape):
    case = Case(GROUP, shape)
    run(emulated_session(case), case)
    batch, positions = shape[0], shape[2] * shape[3]
    sizes = (batch, positions, 30 * positions, positions)
    plan = program_for(Variant(GROUP, "first"), "compute_80").plan_for(sizes, aligned=True)
    assert [(launch.blocks, launch.threads) for launch in emulator.launches] == [
        (launch.blocks.at(batch, positions), launch.threads(positions)) for launch in plan.launches
    ]


def test_a_failed_launch_is_an_error(emulated_session, emulator):
    case = Case(GROUP, (1, 30, 100, 90))
    session = emulated_session(case)
    emulator.allow_only([])
    with pytest.raises(Exception, match=r"CUDA error 719 in a normfuse kernel: read out of bounds"):
        run(session, case)


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has an NVIDIA driver")
def test_a_machine_without_a_driver_gets_an_error():
    with pytest.raises(Exception, match="needs an NVIDIA driver"):
        session_of(cuda_model_of(Case(LAYER, (2, 768))))


def test_names_nvrtc_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(NormfuseError, match=r"NVRTC.*normfuse\[cuda\]"):
        library_for(cuda_model_of(Case(LAYER, (2, 768))))


def test_declares_the_driver_as_its_header_does():
    """Each parameter has the header's size, which is all that the calling convention sees of it."""
    declarations = re.findall(
        r"static int \(\*(cu\w+)\)(\(.*?\));", Path(cuda.__file__).with_suffix(".c").read_text(), re.DOTALL
    )
    assert len(declarations) == 8
    source = """
        #include <cuda.h>
        #include <utility>
        template <class R, class... P> std::index_sequence<sizeof(R), sizeof(P)...> sizes(R (*)(P...));
    """ + "".join(
        f"static_assert(std::is_same_v<decltype(sizes({name})), decltype(sizes((int (*){parameters})0))>);"
        for name, parameters in declarations
    )
    headers = packaged_file("nvidia-cuda-runtime", "cuda.h").parent
    command = ["g++", "-std=c++17", f"-I{headers}", "-fsyntax-only", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
FRAMEWORKS = {"torch", "onnx", "onnx_ir", "onnxruntime", "tvm", "tvm_ffi"}


def source_files():
    """Each file with the package that it belongs to."""
    for package, folder in SETUPTOOLS["package-dir"].items():
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts and file != ROOT / "normfuse" / "passes":
                yield ".".join([package, *file.parent.relative_to(ROOT / folder).parts]), file


def modules_loaded_by(code, folder):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, check=True, capture_output=True, text=True
    )
    return set(output.stdout.split())


def test_the_package_list_is_complete():
    assert set(SETUPTOOLS["packages"]) == {
        package for package, file in source_files() if file.suffix == ".py"
    }


def test_the_package_data_is_complete():
    patterns = SETUPTOOLS["package-data"]
    for package, file in source_files():
        assert any(map(file.match, ["*.py", *patterns.get("*", []), *patterns.get(package, [])])), file


def test_importing_loads_no_framework(tmp_path):
    assert not modules_loaded_by("import normfuse, normfuse.cli", tmp_path) & FRAMEWORKS


def test_a_portable_onnx_job_loads_neither_torch_nor_tvm(tmp_path):
    job = (
        "import normfuse; from normfuse.demo import demo_model\n"
        "normfuse.optimize(demo_model()).save('m.onnx')\n"
        "assert normfuse.verify(demo_model(), 'm.onnx')"
    )
    assert modules_loaded_by(job, tmp_path) & FRAMEWORKS == {"onnx", "onnx_ir", "onnxruntime"}


def test_a_module_in_float16_names_the_extra_that_brings_scipy(tmp_path):
    job = (
        "import sys, normfuse, pytest, torch; sys.modules['scipy'] = None\n"
        "with pytest.raises(normfuse.NormfuseError, match=r'needs scipy.*\\[torch\\] extra'):\n"
        "    normfuse.optimize(torch.nn.Linear(2, 2).eval(), torch.ones(1, 2), dtype='float16')"
    )
    assert "torch" in modules_loaded_by(job, tmp_path)

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
EXPECTED = {
    "export_pipeline.py": ["2 norms: 2 folded", "Against the module: equivalent"],
    "deploy_with_kernels.py": ["1 norm: 1 fused", "Equivalent", "shape (2, 50, 384)"],
    "half_precision.py": ["A plain cast would overflow", ".half() is wrong", "normfuse is close"],
    "int8_transformer.py": ["Ready for int8: the error goes from", "rotated 1 residual stream", "Equivalent"],
    "verification_gate.py": [
        "runtime.onnx ships",
        "float16.onnx ships",
        "faulty.onnx is held back: different",
    ],
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.stem)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    for phrase in EXPECTED[script.name]:
        assert phrase in printed

"""Saving one model leaves every other model's files alone."""

import numpy as np
import onnx

import normfuse
from normfuse.demo import demo_model


def test_names_that_differ_after_a_dot_get_libraries_of_their_own(tmp_path):
    result = normfuse.optimize(demo_model(), target="cpu", verify=False)
    written = [
        file.name for name in ("net.small", "net.large", "net.onnx") for file in result.save(tmp_path / name)
    ]
    assert {"net.small.ops.so", "net.large.ops.so", "net.ops.so"} <= set(written)


def test_data_that_a_model_in_another_folder_reads_stays(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, location in (("other.onnx", "sub/m.onnx.data"), ("input.onnx", "input.data")):
        onnx.save(demo_model(), tmp_path / name, save_as_external_data=True, location=location)
    before = np.fromfile(tmp_path / "sub/m.onnx.data", np.uint8)
    written = normfuse.optimize(tmp_path / "input.onnx", verify=False).save(tmp_path / "sub/m.onnx")
    assert tmp_path / "sub/m.onnx.1.data" in written
    np.testing.assert_array_equal(np.fromfile(tmp_path / "sub/m.onnx.data", np.uint8), before)

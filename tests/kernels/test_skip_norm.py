import numpy as np
import onnx
import onnxruntime as ort
import pytest

import normfuse

MODEL = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
g (float16[1, 8, 64] x, float16[1, 8, 64] skip, float16[64] weight) => (float16[1, 8, 64] y)
{{ y = com.microsoft.{}<epsilon = 1e-5>(x, skip, weight) }}"""


@pytest.mark.parametrize("operator", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_half_sum_is_rounded_no_more_than_the_runtimes_operator_rounds_it(tmp_path, operator):
    x, skip = np.full((1, 8, 64), 20, "f2"), np.random.default_rng(0).standard_normal((1, 8, 64)).astype("f2")
    exact = x.astype("f8") + skip
    exact -= exact.mean(-1, keepdims=True) * ("Simplified" not in operator)
    exact /= np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-5)
    model = onnx.parser.parse_model(MODEL.format(operator))
    path, library = normfuse.optimize(model, target="cpu", verify=False).save(tmp_path / "m.onnx")
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(library))
    (y,) = ort.InferenceSession(path, options).run(None, {"x": x, "skip": skip, "weight": np.ones(64, "f2")})
    np.testing.assert_allclose(y, exact, rtol=2**-11, atol=1e-5)

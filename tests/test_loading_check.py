"""A result is loaded in the runtime even where no input can be made for it."""

import onnx
import pytest

from normfuse.verification import compare_outputs

MODEL = """<ir_version: 8, opset_import: ["": 17]>
g (string[1] text, float[2] x) => (string[1] same, float[2] y)
{{ same = Identity(text) y = {} }}"""


def model(node):
    return onnx.parser.parse_model(MODEL.format(node))


@pytest.mark.parametrize(("node", "status"), [("Abs(x)", "inconclusive"), ("Add(x, text)", "different")])
def test_only_the_original_loads(node, status):
    verdict = compare_outputs(model("Relu(x)"), model(node))
    assert verdict.status == status

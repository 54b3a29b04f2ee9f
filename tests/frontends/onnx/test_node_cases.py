"""The onnx package's own cases for the normalization operators give their outputs after optimization."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator

import normfuse

MODULES = ["batch_", "group", "instance_", "layer", "lp", "rms", "meanvariance"]


def cases():
    """Importing a module of cases registers them, the expanded function forms too."""
    for module in MODULES:
        importlib.import_module(f"{node_cases.__name__}.{module}normalization")
    return [case for case in node_cases._NodeTestCases if "norm" in case.name or "mvn" in case.name]


def with_constant_parameters(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, array in zip(model.graph.input[1:], case.data_sets[0][0][1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    # With its statistics among the outputs, a norm has to stay.
    del model.graph.input[1:], model.graph.output[1:]
    return model


@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_case(case):
    inputs, expected = case.data_sets[0]
    for model in (case.model, with_constant_parameters(case)):
        result = normfuse.optimize(model, verify=False)
        assert len(result.report.remarks) == 1
        feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=False)}
        for actual, wanted in zip(ReferenceEvaluator(result.model).run(None, feeds), expected, strict=False):
            np.testing.assert_allclose(actual, wanted, rtol=case.rtol, atol=case.atol)

"""Random elementwise graphs around norms. The kernels' function bodies run, so nothing has to be built."""

import random

import numpy as np
import onnx
import pytest

import normfuse
from tests.passes.frontends import assert_close, parse, run_onnx

SIZE = 4
"""Of every axis, so that a mix-up of axes cannot hide behind an error."""
UNARY = [
    "Relu",
    "Tanh",
    "Sigmoid",
    "Abs",
    "Neg",
    "Identity",
    "Cos",
    "Softsign",
    "Elu",
    "LeakyRelu<alpha=0.3>",
]
NORMS = [
    "LayerNormalization({}, weight, bias)",
    "InstanceNormalization({}, weight, bias)",
    "LpNormalization({})",
]


def graph(seed):
    """Its steps read mostly what came just before. Shapes are declared as exporters declare them."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    first, last = choose.choice([("4", "4"), ("n", "4"), ("n", "s")])
    full = [first, "4", last, "4"]
    inputs = {"x": full, "z": choose.choice([full, ["m", "4", "t", "4"]])}
    inputs |= {f"small{i}": [choose.choice([d, "1"]) for d in full][choose.randrange(2) :] for i in range(2)}
    shapes = {"weight": [4], "bias": [4], "c0": [], "c1": [4], "c2": [4, 1, 1], "c3": [4, 1], "c4": [4, 4, 4]}
    weights = {name: numbers.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    weights["pads"] = np.array([0, 0, 1, 0, 0, 0, 0, 2])
    values, lines, outputs = ["z", "x"], [], []

    def recent():
        return values[-1 - min(int(choose.expovariate(0.7)), len(values) - 1)]

    def operand():
        return choose.choice([recent(), recent(), f"small{choose.randrange(2)}", f"c{choose.randrange(5)}"])

    for index in range(choose.randrange(4, 16)):
        pair = choose.sample([recent(), operand()], 2)
        step = choose.choice(
            [
                *[choose.choice(NORMS).format(recent())] * 3,
                *[f"{choose.choice(UNARY)}({recent()})"] * 3,
                *[f"{choose.choice(['Add', 'Add', 'Sub', 'Mul'])}({', '.join(pair)})"] * 5,
                f"PRelu({recent()}, c{choose.randrange(3)})",
                f"Expand(small0, shape{index})",
            ]
        )
        lines += [f"shape{index} = Shape({recent()})"] * step.startswith("Expand")
        lines.append(f"v{index} = {step}")
        values.append(f"v{index}")
        if choose.random() < 0.1:
            lines.append(f'p{index} = Pad<mode="edge">(v{index}, pads)')
            outputs.append(f"p{index}")
    outputs += dict.fromkeys([values[-1], *choose.sample(values[2:], choose.randrange(3))])
    declared = ", ".join(f"float[{','.join(shape)}] {name}" for name, shape in inputs.items())
    results = ", ".join(f"float[?,?,?,?] {name}" for name in outputs)
    feeds = {
        name: numbers.normal(size=[1 if d == "1" else SIZE for d in shape]).astype(np.float32)
        for name, shape in inputs.items()
    }
    return parse(f"g ({declared}) => ({results}) {{ {' '.join(lines)} }}", **weights), feeds


def check(seed):
    model, feeds = graph(seed)
    result = normfuse.optimize(model, target="cpu", verify=False).model
    onnx.checker.check_model(result, full_check=True)
    # A free size may be 1 in one input alone, and then it broadcasts.
    narrow = (
        feeds | {"z": feeds["z"][:1, :, :1]}
        if model.graph.input[1].type.tensor_type.shape.dim[0].dim_param == "m"
        else feeds
    )
    for each in (feeds, narrow):
        assert_close(run_onnx(result, each), run_onnx(model, each))
    return result


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_fused_graphs_compute_the_same(first):
    results = [check(seed) for seed in range(first, first + 50)]
    assert sum(len(result.functions) for result in results) > 50

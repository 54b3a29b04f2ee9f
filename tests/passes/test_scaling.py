"""The passes' work grows linearly with the graph. It is counted in function calls, which no load disturbs."""

import cProfile

import numpy as np
import onnx
import pytest
from onnx import helper

import normfuse


def chain(block, blocks):
    """`block` is a list of (operator, inputs, output). It reads "x" and gives its last output."""
    random = np.random.default_rng(0)
    arrays = {"w": random.normal(0, 0.1, (4, 4, 1, 1)), "p": random.uniform(0.9, 1.1, 4), "e": np.array(0.1)}
    # More layers on one weight would pass the limit on its copies, and then nothing would fold.
    arrays |= {f"w{index}": arrays["w"] for index in range(1, 1 + (blocks - 1) // 1000)}
    nodes, x = [], "input"
    for index in range(blocks):
        names = {"x": x, "w": f"w{index // 1000 or ''}", "p": "p", "e": "e"} | {
            y: f"{y}{index}" for _, _, y in block
        }
        nodes += [helper.make_node(op, [names[i] for i in inputs], [names[y]]) for op, inputs, y in block]
        x = nodes[-1].output[0]
    ends = [[helper.make_tensor_value_info(name, 1, ["n", 4, 3, 3])] for name in ("input", x)]
    weights = [onnx.numpy_helper.from_array(a.astype(np.float32), name) for name, a in arrays.items()]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


BN = "BatchNormalization"
BLOCKS = {
    "residual": [("Conv", "xw", "a"), (BN, "apppp", "b"), ("Relu", "b", "c"), ("Add", "xc", "y")],
    "pre-activation": [(BN, "xpppp", "a"), ("Relu", "a", "b"), ("Conv", "bw", "c"), ("Add", "xc", "y")],
    "norm after the sum": [("Conv", "xw", "a"), ("Add", "xa", "b"), (BN, "bpppp", "y")],
    "linear residual": [("Conv", "xw", "a"), (BN, "apppp", "b"), ("Add", "xb", "y")],
    "norms only": [(BN, "xpppp", "y")],
    "decomposed": [
        *(("Mul", "xx", "a"), ("GlobalAveragePool", "a", "b"), ("Add", "be", "c")),
        *(("Sqrt", "c", "d"), ("Div", "xd", "f"), ("Add", "xf", "y")),
    ],
}


@pytest.fixture
def checked_after_every_pass():
    """Off, or its calls would hide those of the passes."""


def calls(model):
    profile = cProfile.Profile()
    profile.runcall(lambda: normfuse.optimize(model, verify=False).model)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", BLOCKS)
def test_ten_times_the_nodes(name):
    calls(chain(BLOCKS[name], 2))
    assert calls(chain(BLOCKS[name], 400)) < 13 * calls(chain(BLOCKS[name], 40))


def test_a_thousand_blocks_hit_no_recursion_limit():
    report = normfuse.inspect(chain(BLOCKS["residual"], 1000))
    assert [remark.outcome for remark in report.remarks] == ["folded"] * 1000

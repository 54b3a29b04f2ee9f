"""The text form, the checker, and what `inspect --ir` prints."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from normfuse.driver.ir_text import ir_text
from normfuse.errors import NormfuseError
from normfuse.passes.compiler import STAGES, observing
from normfuse.passes.ir import ops
from normfuse.passes.ir.checker import MalformedGraph, check
from normfuse.passes.ir.text import parse, to_text
from tests.fuzz.frontends import FlatGraph, Onnx
from tests.fuzz.graphs import random_graph
from tests.passes import frontends

TEXT = """\
x: float32[2 * n, 4, 'h + 1'] = input()
w: float16[2] = constant([0.5, -inf])
large: float32[64] = constant(...)
a: float32[2 * n, 1, 'h + 1'] = result()
b: float32[2 * n, 3, 'h + 1'] = result()
a, b = Split(x, axis=1, positions=(range(0, 1), (1, 2, 3)), layer='block.split', native='Split')
rows: int64[()] = size(2 * n)
y: None = Opaque(a, None, w, large, rows, reason=Reason('quantized'))
return b, y
"""


def test_text_parses_and_prints_as_it_was():
    graph = parse(TEXT)
    check(graph)
    assert sorted(to_text(graph).splitlines()) == sorted(TEXT.splitlines())


@pytest.mark.parametrize("frontend", [Onnx, FlatGraph])
def test_every_stage_of_random_graphs_survives_the_round_trip(frontend):
    texts = set()
    with observing(lambda label, stage, graph, nodes: texts.add(to_text(graph, nodes))):
        for seed in range(12):
            model = frontend(
                random_graph(seed, range(5 * seed, 5 * seed + 5)), "cpu" if seed % 2 else "portable"
            )
            model.optimize(model.original)
    assert len(texts) > 24
    for text in texts:
        graph = parse(text)
        assert to_text(graph, graph.original) == re.sub(r"  #.*", "", text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y: float32 = Reshape(z)", "`z` is not defined"),
        ("y: float32 = print(x)", "`print` is no op"),
        ("y: float32 = Concat(x, axis=len(x))", "is no literal"),
        ("import os", "is no value, node or return"),
    ],
)
def test_bad_text_is_refused_by_line(line, message):
    with pytest.raises(ValueError, match=f"Line 2: .*{message}"):
        parse(f"x: float32 = input()\n{line}")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Sum(x, x, coefficients=(1,))", "one coefficient"),
        ("Dense(x, x, x, x)", "the inputs x, weight, bias"),
        ("Norm(x, statistic='variance', axes=(2,), eps=0)", "an axis that its input lacks"),
        ("Transpose(x, order=(0, 0))", "does not permute"),
        ("Affine(x, map=ChannelMap(array([2], (1,)), array([0], (1,))))", "another rank"),
        ("Function(x, name='relu')", "cannot give the shape"),
    ],
)
def test_checker_refuses_a_malformed_node(call, message):
    with pytest.raises(MalformedGraph, match=message):
        check(parse(f"x: float32[2, 3] = input()\ny: float32[3, 2] = {call}\nreturn y"))


def test_checker_refuses_a_malformed_rewrite():
    def rewritten(make):
        graph = parse("x: float32 = input()\na: float32 = Cast(x)\ny: float32 = Cast(a)\nreturn y")
        first, last = graph
        graph.replace(*make(first, last))
        return graph

    with pytest.raises(MalformedGraph, match="before anything computes it"):
        check(rewritten(lambda first, last: ([last], [replace(last, inputs=(last.x.fresh(),))])))
    with pytest.raises(MalformedGraph, match="before anything computes it"):
        check(rewritten(lambda first, last: ([first], [replace(first, inputs=last.outputs)])))
    with pytest.raises(MalformedGraph, match="not the only producer"):
        check(rewritten(lambda first, last: ([], [replace(last, op=ops.Reshape())])))


@pytest.mark.parametrize("export", [torch.export.export, frontends.export], ids=["torch", "onnx"])
def test_ir_of_a_model_after_each_pass(export):
    model = export(
        frontends.randomized(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))), (torch.randn(2, 4, 3, 3),)
    )
    texts = {stage: ir_text(model, after=stage) for stage in STAGES}
    assert [stage for stage, text in texts.items() if "Affine(" in text] == ["recognize"]
    assert "# batch norm" in texts["recognize"]
    assert [type(node.op) for node in parse(ir_text(model))] == [ops.Conv]
    assert "BatchNorm(" in texts["read"] and "BatchNorm(" in ir_text(model, skip="fold")
    with pytest.raises(NormfuseError, match="no pass 'flod', so choose one of read, bake"):
        ir_text(model, after="flod")


def test_ir_gives_each_branch_a_heading():
    model = frontends.parse(
        """g (bool c, float[2] x) => (float[2] y) {
            y = If(c) <then_branch = t () => (float[2] a) { a = Relu(x) },
                       else_branch = e () => (float[2] b) { b = Tanh(x) }>
        }"""
    )
    text = ir_text(model)
    assert (text.count("# graph"), text.count("x: float32[2] = outer()")) == (3, 2)

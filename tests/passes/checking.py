"""The IR's checker after every pass, and rules run on graphs that are written as text."""

import re
import textwrap

import pytest

from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.passes.compiler import compile_graph, observing
from normfuse.passes.ir.checker import check
from normfuse.passes.ir.text import parse, to_text


@pytest.fixture(autouse=True)
def checked_after_every_pass():
    with observing(lambda label, stage, graph, nodes: check(graph, nodes)):
        yield


def graph_of(text):
    return parse(textwrap.dedent(text))


def compiled(before, after="fuse", target=None, **options):
    """The text after a stage, without its comments, and what the compiler returns."""
    texts = {}
    with observing(lambda label, stage, graph, nodes: texts.update({stage: to_text(graph, nodes)})):
        result = compile_graph(graph_of(before), target or OnnxTarget(None, 17), **options)
    return [line.partition("  #")[0] for line in texts[after].splitlines()], result


def assert_rewrites(before, expected, after="fuse", target=None):
    """`expected` may be laid out freely, as it is parsed and printed again."""
    found = compiled(before, after, target)[0]
    assert found == to_text(graph_of(expected)).splitlines(), "\n".join(found)


def affine(scale, shift, shape=(1, 2)):
    return f"map=ChannelMap(array({scale}, {shape}), array({shift}, {shape}))"


def lines(*statements):
    return "\n".join(statements)


def op_names(text, target=None, after="fuse", **options):
    """The ops of the graph after a stage, in order, with spaces between them."""
    return " ".join(re.findall(r"= ([A-Z]\w+)\(", lines(*compiled(text, after, target, **options)[0])))


def assert_stays(text, why, target=None, **options):
    """Assert that nothing is rewritten, and that a remark gives the reason `why`."""
    result = compiled(text, target=target, **options)[1]
    assert any(why in remark.detail for remark in result.remarks), result.remarks
    assert not result.regions

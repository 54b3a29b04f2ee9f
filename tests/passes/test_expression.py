"""Expressions as text, and the stored specs that hold them."""

import json

import pytest

from normfuse.errors import NormfuseError
from normfuse.formats.kernel_spec import decode, encode
from normfuse.passes.expression import parse, show
from tests.kernels.cases import ADJACENT, CASES


@pytest.mark.parametrize(
    "text",
    ["a - (b - c)", "a - b - c", "a / (b * c)", "(a + b) * -1", "a + (b + c)", "clip(a * 1e-07, -1, 2.5)"],
)
def test_text_keeps_the_order_of_operations(text):
    assert show(parse(text), lambda part: part if isinstance(part, str) else None) == text


def test_every_spec_is_read_as_it_was_written():
    for case in (*CASES, *ADJACENT):
        assert decode(encode(case.spec)) == case.spec


def test_a_spec_of_version_1_keeps_the_order_of_its_operands():
    names = ("pre_bias", "residual", "weight", "bias", "scale", "shift")
    flags = dict.fromkeys((*names, "gives_sum"), True)
    spec = decode(json.dumps({"version": 1, "kind": "rms", "channels": 8, "activation": "silu", **flags}))
    assert spec.operands == ("x", *names)
    assert (spec.before, spec.after) == ("x + pre_bias + residual", ("silu(norm * scale + shift)", "before"))


@pytest.mark.parametrize(
    "fields",
    [
        {"before": "__import__('os')"},
        {"before": "x.real"},
        {"before": "x +"},
        {"before": "x + norm"},
        {"before": "1"},
        {"before": "x + batch"},
        {"before": "x + weight"},
        {"before": "x + next_gate"},
        {"after": ["relu(norm, 1)"]},
        {"after": ["2"]},
        {"after": []},
        {"after": ["norm"] * 5},
        {"after": ["swapped"], "channels": 7},
        {"pads": [[1, 1]]},
        {"pads": [[-1, 1]], "axis": 1},
        {"pads": [[1, 1]], "axis": 1, "pad_mode": "wrap"},
        {"then": {"kind": "rms", "channels": 16}},
    ],
    ids=str,
)
def test_a_damaged_spec_is_refused(fields):
    with pytest.raises(NormfuseError, match="damaged"):
        decode(json.dumps({"version": 4, "kind": "rms", "channels": 8, **fields}))


def test_an_earlier_spec_gets_todays_names():
    rows = {"kind": "rms", "channels": 8, "dtype": "float16"}
    old = {"gain": True, "rounds_before_gain": True, "wide_parameters": True, "wide_sum": True}
    new = {"weight": True, "rounds_before_weight": True, "float32_parameters": True, "float32_sum": True}

    def spec(version, flags, vector):
        first = {"before": f"x * {vector}", "then": {**rows, **flags, "after": [f"norm * {vector}2"]}}
        return decode(json.dumps({"version": version, **rows, **flags, **first}))

    assert spec(2, old, "weight") == spec(3, old, "weight") == spec(4, new, "factor")
    assert spec(2, old, "weight").operands == ("x", "factor", "weight", "next_weight", "next_factor2")

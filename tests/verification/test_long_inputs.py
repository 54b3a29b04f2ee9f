"""Differences that only a long input shows: windows, and tables that were cut."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from normfuse.verification import verify
from tests.verification.onnx_text import model, normal, respelled
from tests.verification.test_blind_spots import Plain, X
from tests.verification.test_lossy import half

NUMBERS = {"zero": 0, "one": 1, "start": [0], "second": [1]}
LENGTH = "shape = Shape(x) n = Gather(shape, one) at = Range(zero, n, one) end = Unsqueeze(n, start)"


def sequence(body, inputs="", **weights):
    text = f"g (float[1,L,16] x{inputs}) => (float[1,L,16] y) {{ {LENGTH} {body} }}"
    proto = model(text, 23, **NUMBERS, **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


def rotary(rows):
    angles = np.arange(rows)[:, None] * 0.1 ** np.arange(4)
    return {"cos": np.cos(angles).astype("f"), "sin": np.sin(angles).astype("f")}


def fused_attention(window=-1, rows=2048):
    body = f"""total = Cast<to=6>(n) last = Sub(end, second) lengths = Cast<to=6>(last)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, do_rotary=1,
            local_window_size={window}>(x, x, x, "", "", lengths, total, cos, sin)"""
    return sequence(body, **{name: np.tile(table, 2) for name, table in rotary(rows).items()})


def masked_mean(window):
    body = """query = Unsqueeze(at, second) gap = Sub(query, at) near = Less(gap, width)
        weights = Cast<to=1>(near) y = MatMul(weights, x)"""
    return sequence(body, width=window)


def band(window):
    body = """both = Concat<axis=0>(end, end) ones = Expand(unit, both) weights = Trilu(ones, width)
        y = MatMul(weights, x)"""
    return sequence(body, width=-window, unit=np.float32(1))


def table(rows):
    return normal(2048, 16)[:rows]


ROTARY = "positions = Unsqueeze(at, start) y = RotaryEmbedding<num_heads=2>(x, cos, sin, positions)"
MODELS = {
    "window attribute": lambda cut: fused_attention(window=200 if cut else -1),
    "window as a mask": lambda cut: masked_mean(200 if cut else 10**12),
    "window as a band": lambda cut: band(200 if cut else 10**12),
    "rotary table of attention": lambda cut: fused_attention(rows=200 if cut else 2048),
    "rotary table": lambda cut: sequence(ROTARY, **rotary(200 if cut else 2048)),
    "gathered positions": lambda cut: sequence(
        "p = Gather(t, at) y = Add(x, p)", t=table(200 if cut else 512)
    ),
    "sliced positions": lambda cut: sequence(
        "p = Slice(t, start, end) y = Add(x, p)", t=table(200 if cut else 512)
    ),
    "given positions": lambda cut: sequence(
        "p = Gather(t, position_ids) y = Add(x, p)", ", int64[1,L] position_ids", t=table(200 if cut else 512)
    ),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("convert", [respelled, half], ids=["float32", "float16"])
def test_a_window_or_a_cut_table(build, convert):
    assert verify(build(False), convert(build(True))).status == "different"
    assert verify(build(True), convert(build(True)))


def test_a_window_that_was_dropped_counts_and_a_longer_table_does_not():
    assert verify(fused_attention(window=200), fused_attention()).status == "different"
    assert verify(fused_attention(rows=200), fused_attention(rows=2048))
    assert verify(fused_attention(rows=8000), fused_attention(rows=9000))


def test_a_window_out_of_reach_is_inconclusive_unless_only_the_inputs_count():
    a, b = fused_attention(rows=32768), fused_attention(window=8192, rows=32768)
    verdict = verify(a, b)
    assert verdict.status == "inconclusive" and "above 8192" in verdict.cause
    assert verify(a, b, normal(1, 9, 16), only_inputs=True)
    assert verify(fused_attention(rows=2048), fused_attention(window=8192, rows=2048))


def test_a_vocabulary_that_was_cut():
    text = "g (int64[N,L] ids) => (float[N,L,16] y) { y = Gather(t, ids) }"
    a, b = (model(text, t=table(rows)) for rows in (2048, 2000))
    assert verify(a, half(b), np.arange(8).reshape(2, 4)).status == "different"
    assert verify(b, half(a), np.arange(8).reshape(2, 4))


class Positions(nn.Module):
    def __init__(self, kind, limit):
        super().__init__()
        self.kind, self.limit = kind, limit
        self.table = nn.Parameter(torch.from_numpy(table(512 if kind == "window" else limit)))
        self.eval()

    def forward(self, x):
        at = torch.arange(x.shape[1])
        if self.kind == "window":
            return (at > at[:, None] - self.limit).to(x.dtype) @ x + self.table[0]
        if self.kind == "slice":
            return x + self.table[: x.shape[1]]
        return x + (self.table[at] if self.kind == "index" else functional.embedding(at, self.table))


@pytest.mark.parametrize("kind", ["window", "slice", "index", "embedding"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_window_or_a_cut_table_in_a_module(kind, dtype):
    x = torch.from_numpy(normal(2, 6, 16))
    assert verify(Positions(kind, 512), Positions(kind, 200).to(dtype), x).status == "different"
    assert verify(Positions(kind, 200), Positions(kind, 200).to(dtype), x)


def test_a_number_that_python_code_does_not_branch_on_casts_no_doubt():
    named = Plain(lambda x: x + torch.zeros(len(x), 1) * 10000)
    assert verify(named, Plain(lambda x: x), X)

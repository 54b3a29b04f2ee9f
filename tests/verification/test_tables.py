"""Tables of equal length whose contents differ beyond the rows that a short input reads."""

import numpy as np
import pytest

from normfuse.verification import verify
from tests.verification.onnx_text import model, normal, respelled
from tests.verification.test_lossy import half

ROWS = 256
CAUSAL, POSITIONS, TABLE = np.tri(ROWS, dtype=bool), np.arange(ROWS), normal(ROWS, 16)
FAULTS = {
    "a window in a stored mask": {"causal": np.triu(CAUSAL, -63)},
    "stored positions that stop counting": {"positions": np.minimum(POSITIONS, 128)},
    "a sliced table that ends in zeros": {"rotary": TABLE * (POSITIONS < 128)[:, None]},
}


def attention(**changes):
    text = """g (float[N,L,16] x) => (float[N,L,16] hidden) {
        length = Shape<start = 1, end = 2>(x)
        ids = Slice(positions, zero, length)
        learned = Gather(table, ids)
        fixed = Slice(rotary, zero, length)
        placed = Sum(x, learned, fixed)
        rows = Slice(causal, zero, length)
        mask = Slice(rows, zero, length, one)
        keys = Transpose<perm = [0, 2, 1]>(placed)
        products = MatMul(placed, keys)
        scores = Mul(products, scale)
        masked = Where(mask, scores, lowest)
        shares = Softmax(masked)
        hidden = MatMul(shares, placed) }"""
    weights = {"causal": CAUSAL, "positions": POSITIONS, "table": normal(ROWS, 16, seed=1), "rotary": TABLE}
    numbers = {"zero": [0], "one": [1], "scale": np.float32(0.02), "lowest": np.float32(-1e4)}
    return model(text, **(weights | numbers | changes))


@pytest.mark.parametrize("convert", [respelled, half])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_table_that_differs_only_in_later_rows(fault, convert):
    x = normal(1, 12, 16)
    assert verify(attention(), convert(attention(**fault)), x).status == "different"
    assert verify(attention(), convert(attention(**fault)), x, only_inputs=True)


@pytest.mark.parametrize("convert", [respelled, half])
def test_equal_tables_cost_no_long_input(convert):
    verdict = verify(attention(), convert(attention()), normal(1, 12, 16))
    assert verdict and not any("longer" in case for case in verdict.cases)

import json

import pytest

from normfuse.errors import NormfuseError
from normfuse.formats.kernel_spec import decode, encode
from normfuse.passes.spec import KernelSpec

SPEC = KernelSpec("group", 8, axis=1, groups=2, eps=1e-5, gain=True)
DAMAGE = {
    "kind": ["grouq", None],
    "channels": [0, -8, 8.5, "8"],
    "groups": [0, 3],
    "axis": [0, 2, "1"],
    "dtype": ["float33", 7],
    "eps": ["x", None, float("nan"), 10**400],
    "eps_place": ["insid"],
    "gain": ["no"],
    "schedule": [[0]],
    "before": [3, "x +", "(" * 5000],
    "after": ["norm", [], ["silo(norm)"], ["silu(norm, norm)"]],
    "pads": [[[float("inf"), 1]]],
    "then": [1, {"kind": "layer"}],
}


@pytest.mark.parametrize("field", DAMAGE)
def test_a_damaged_field_is_refused(field):
    assert decode(encode(SPEC)) == SPEC
    for value in DAMAGE[field]:
        with pytest.raises(NormfuseError, match="damaged"):
            decode(json.dumps(json.loads(encode(SPEC)) | {field: value}))

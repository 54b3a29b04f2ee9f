import json

import pytest
import torch

import normfuse
from normfuse.demo import demo_model
from normfuse.driver.pipeline import rewrite
from normfuse.errors import NormfuseError
from normfuse.formats.kernel_spec import decode, encode
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.torch import operator_call

SPEC = KernelSpec("group", 8, axis=1, groups=2, eps=1e-5, weight=True)
DAMAGE = {
    "kind": ["grouq", None],
    "channels": [0, -8, 8.5, "8"],
    "groups": [0, 3],
    "axis": [0, 2, "1"],
    "dtype": ["float33", 7],
    "eps": ["x", None, float("nan"), 10**400],
    "eps_place": ["insid"],
    "weight": ["no"],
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


def test_a_program_with_a_damaged_kernel_does_not_blame_its_inputs():
    class Normalized(torch.nn.Module):
        def forward(self, x):
            operator, arguments = operator_call(KernelSpec("rms", 8), [x])
            return operator(*arguments)

    program = torch.export.export(Normalized(), (torch.ones(2, 8),))
    (node,) = (each for each in program.graph.nodes if each.op == "call_function")
    node.update_arg(0, node.args[0].replace("rms", "rmz"))
    with pytest.raises(NormfuseError, match=r"^This model holds a kernel that is damaged"):
        normfuse.optimize(program)


def test_a_node_whose_device_is_no_text_gets_a_sentence():
    damaged = rewrite(demo_model(), target="cpu").model
    node = next(each for each in damaged.graph.node if each.domain == "normfuse")
    next(each for each in node.attribute if each.name == "device").s = b"c\xaau"
    assert "were edited" in normfuse.verify(demo_model(), damaged).cause

"""The host's time to call a GPU kernel, beside eager's: python -m benchmarks.host_time

With no GPU, `EMULATOR_DRY=1 python -m tests.emulator python -m benchmarks.host_time` times both against a
driver whose launches do nothing. On a GPU the inputs are so small that the host sets the pace.
"""

import os
from functools import partial

import torch

from benchmarks.figures import record
from normfuse.doctor.cases import ADD, Eager, maps, rows
from normfuse.runtime.torch import operator_call
from normfuse.support.timing import compare

CASES = [
    *rows("LayerNorm", "layer", [(1, 768)], dtype="float16"),
    *rows("RMSNorm", "rms", [(1, 4096)], dtype="float16"),
    *rows("Add+LayerNorm", "layer", [(1, 768)], dtype="float16", **ADD),
    *maps("GroupNorm, one launch", "group", [(1, 64, 8, 8)], dtype="float16", groups=32),
    *maps("GroupNorm, two launches", "group", [(1, 128, 512, 512)], dtype="float16", groups=32),
]


def eager_call(namespace, case, norm, x, residual=None):
    """With no module around it. `namespace` is `torch.nn.functional`, which modules call, or `torch`."""
    weights = norm.parameters()
    if case.spec.kind == "group":
        return partial(namespace.group_norm, x, case.spec.groups, *weights)
    function, rest = getattr(namespace, f"{case.spec.kind}_norm"), ((x.shape[-1],), *weights)
    return partial(function, x, *rest) if residual is None else lambda: function(x + residual, *rest)


@torch.no_grad()
def main():
    device = "emulator" if "EMULATOR_FOLDER" in os.environ else torch.cuda.get_device_name()
    for case in CASES:
        with torch.device("cuda"):
            norm, inputs = Eager(case).norm, case.inputs()
        operator, arguments = operator_call(case.spec, [*inputs, *norm.parameters()])
        peers = (eager_call(namespace, case, norm, *inputs) for namespace in (torch.nn.functional, torch))
        eager, bare = (compare(peer, partial(operator, *arguments)) for peer in peers)
        figures = {"µs a call": f"{eager.candidate_seconds * 1e6:.1f}"}
        figures |= {"over F.*_norm": f"{eager.speedup:.2f}", "over torch.*_norm": f"{bare.speedup:.2f}"}
        record("host-time", {"device": device, "case": str(case)}, figures)


if __name__ == "__main__":
    main()

"""Checks that two models compute the same.

Their frameworks run them, and no algebra of the passes is used.
"""

from normfuse.verification.api import check_regions, compare_outputs, conclude, verify
from normfuse.verification.inputs.samples import load_inputs
from normfuse.verification.judging.budget import hold_to_budget
from normfuse.verification.judging.gates import Gates
from normfuse.verification.overrun import Overrun
from normfuse.verification.ranges import StrictRun, ValueRange, measure_magnitudes, run_strictly
from normfuse.verification.verdict import Status, Verdict

__all__ = [
    "Gates",
    "Overrun",
    "Status",
    "StrictRun",
    "ValueRange",
    "Verdict",
    "check_regions",
    "compare_outputs",
    "conclude",
    "hold_to_budget",
    "load_inputs",
    "measure_magnitudes",
    "run_strictly",
    "verify",
]

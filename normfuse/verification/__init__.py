"""Checks that two models compute the same. The host runs both; no algebra is shared with the passes."""

from normfuse.verification.api import check_regions, compare_outputs, conclude, verify
from normfuse.verification.inputs import load_inputs
from normfuse.verification.verdict import Status, Verdict

__all__ = [
    "Status",
    "Verdict",
    "check_regions",
    "compare_outputs",
    "conclude",
    "load_inputs",
    "verify",
]

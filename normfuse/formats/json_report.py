"""Reports and verdicts as JSON. The fields are spelled out here, because other programs rely on them."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any

from normfuse import __version__
from normfuse.errors import for_the_caller
from normfuse.passes.precision.findings import Conversion
from normfuse.passes.precision.quantization import Quantization
from normfuse.passes.remarks import Remark

if TYPE_CHECKING:
    from normfuse.report.report import Report
    from normfuse.verification.verdict import Comparison, RegionCheck, Verdict

SCHEMA_VERSION = 1
"""The schema version. Raise it if a field is removed or changes its meaning, but not if one is added."""

Document = dict[str, Any]


def to_json(document: Document) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def of_report(report: Report) -> Document:
    return {
        "schema_version": SCHEMA_VERSION,
        "normfuse_version": __version__,
        "model": report.model,
        "options": dict(report.options),
        "target": report.target,
        "counts": {outcome.value: count for outcome, count in report.counts.items()},
        "remarks": [_remark(remark) for remark in report.remarks],
        "notes": list(report.notes),
        "narrowing": report.narrowing and _conversion(report.narrowing),
        "quantization": report.quantization and _quantization(report.quantization),
        "verdict": None if report.verdict is None else of_verdict(report.verdict),
    }


def of_verdict(verdict: Verdict) -> Document:
    return {
        "schema_version": SCHEMA_VERSION,
        "status": verdict.status.value,
        "cause": verdict.cause,
        "first_divergence": verdict.first_divergence,
        "cases": list(verdict.cases),
        "outputs": [_comparison(output) for output in verdict.outputs],
        "regions": [_region(check) for check in verdict.regions],
        "unpaired": list(verdict.unpaired),
        "notes": list(verdict.notes),
        "precision": verdict.precision,
        "out_of_range": verdict.out_of_range,
        "layers": [
            {"name": layer.name, "error": _figure(layer.error), "added": _figure(layer.added)}
            for layer in verdict.layers
        ],
    }


def of_pair(found: Document, a: str, b: str, options: Document) -> Document:
    """Add the two models, the options and our version to the document of a verdict or a latency."""
    return {**found, "normfuse_version": __version__, "models": [a, b], "options": options}


def _remark(remark: Remark) -> Document:
    return {
        "name": remark.name,
        "kind": remark.kind,
        "outcome": remark.outcome.value,
        "detail": remark.detail,
        "reason": None if remark.reason is None else remark.reason.value,
        "blocker": remark.blocker,
        "advice": None if remark.reason is None else for_the_caller(remark.reason.advice),
    }


def _conversion(conversion: Conversion) -> Document:
    found = conversion.findings
    return {
        "dtype": conversion.dtype,
        "converted": conversion.converts,
        "measured_inputs": conversion.examples,
        "overflows": list(dict.fromkeys(layer.name for layer in found.overflows)),
        "headroom": found.headroom,
        "multiplications": found.steps,
        "float32_share_of_matrix_work": found.float32_work / found.work if found.work else 0.0,
        "regions": [
            {
                "first": region.first,
                "last": region.last,
                "peak": region.peak,
                "factor": region.factor,
                "peak_after": region.peak_after,
                "headroom": region.headroom,
            }
            for region in found.regions
        ],
        "float32": [
            {
                "name": each.name,
                "operator": each.operator,
                "reason": each.reason.value,
                "matmul": each.is_matmul,
            }
            for each in found.wide
        ],
        "peaks": [{"name": each.name, "before": each.before, "after": each.after} for each in found.peaks],
    }


def _quantization(quantization: Quantization) -> Document:
    errors = quantization.errors
    return {
        "quantized": quantization.is_quantized,
        "rewrites": [{"kind": step.remedy.value, "layer": step.name} for step in quantization.steps],
        "measured": errors
        and {
            "error_before": _figure(errors.before),
            "error_after": _figure(errors.after),
            "error_with_excluded": _figure(errors.with_excluded),
            "chosen_on_inputs": errors.chosen_on,
            "unseen_inputs": errors.unseen,
            "layers": errors.layers,
            "nodes_to_exclude": list(errors.excluded),
            "noisiest": [{"name": layer.name, "noise": layer.noise} for layer in errors.noisiest],
        },
    }


def _region(check: RegionCheck) -> Document:
    return {
        "name": check.name,
        "status": check.status.value,
        "detail": check.detail,
        "comparison": None if check.comparison is None else _comparison(check.comparison),
    }


def _comparison(comparison: Comparison) -> Document:
    return {
        "name": comparison.name,
        "status": comparison.status.value,
        "error": _figure(comparison.error),
        "noise": _figure(comparison.noise),
        "tolerance": _figure(comparison.tolerance),
        "passing_atol": _figure(comparison.passing_atol),
        "case": comparison.case,
        "detail": comparison.detail,
        "cosine": _figure(comparison.cosine),
        "snr_db": _figure(comparison.snr_db),
        "top1": _figure(comparison.top1),
        "relative_error": _figure(comparison.relative_error),
        "budget": _figure(comparison.budget),
    }


def _figure(value: float) -> float | None:
    """`value`, or None for infinity and NaN, which JSON lacks."""
    return float(value) if math.isfinite(value) else None

"""What rescaling and conversion did, in the sentences and rows that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterator

from normfuse.option_names import for_the_caller
from normfuse.passes.precision.findings import Narrowing, ScaledRegion, WideOperator
from normfuse.passes.remarks import WideReason
from normfuse.passes.rounding import LARGEST
from normfuse.report.wording import counted
from normfuse.verification.verdict import percent

COLUMNS = ("Region", "Peak", "Factor", "Peak after", "Headroom")
_UNSEEN = (WideReason.BODY, WideReason.UNMEASURED)


def headline(narrowing: Narrowing) -> str:
    found = narrowing.findings
    if not found.operators:
        return f"Nothing was changed for {narrowing.dtype}: no float32 operator was found in a graph"
    if not narrowing.converts:
        exceptions = f" but for {counted(len(found.wide), 'operator')}" if found.wide else ""
        return f"Ready for float16{exceptions}" + ", on generated inputs" * narrowing.is_guessed
    matmuls = sum(operator.is_matmul for operator in found.wide)
    if not found.wide:
        return f"Converted to {narrowing.dtype}: all {counted(found.operators, 'operator')}"
    among = counted(matmuls, "matrix product") if matmuls else "no matrix product"
    among = f"{among} among them" + (
        f" ({percent(found.wide_work / found.work)} of the matrix work)" if found.wide_work else ""
    )
    share = f"{len(found.wide):,} of {found.operators:,}"
    return f"Converted to {narrowing.dtype}: {share} operators stay float32, {among}"


def sentences(narrowing: Narrowing) -> Iterator[str]:
    found = narrowing.findings
    if narrowing.dtype != "float16":
        return
    if overflows := found.overflows:
        highest = max(overflows, key=lambda layer: layer.before)
        layers = counted(len({layer.name for layer in overflows}), "layer")
        yield (
            f"A plain cast would overflow in {layers}, first in {overflows[0].name}. "
            f"The peak is {size(highest.before)}, in {highest.name}."
        )
    elif peak := max((layer.before for layer in found.peaks), default=0):
        claim = (
            "No generated input made a plain cast overflow"
            if narrowing.is_guessed
            else "A plain cast would not overflow"
        )
        yield f"{claim}: the peak is {size(peak)}, of {size(LARGEST['float16'])}."
    if unseen := [each for each in found.wide if each.is_matmul and each.reason in _UNSEEN]:
        count = counted(len(unseen), "operator")
        yield f"That leaves out {count} with unmeasured layers, first {unseen[0].name}."
    if found.regions:
        steps = counted(found.steps, "multiplication") if found.steps else "no operator"
        yield f"Rescaled {counted(len(found.regions), 'region')}, which adds {steps}."
    left = f"The least headroom is {times(found.headroom)}" if found.headroom else "Ranges were measured"
    if narrowing.examples:
        yield f"{left}, on {counted(narrowing.examples, 'input')}."
    else:
        yield for_the_caller(
            f"{left}, on generated inputs. Real ones may reach further, so give some with --inputs."
        )


def by_peak(narrowing: Narrowing) -> list[ScaledRegion]:
    return sorted(narrowing.findings.regions, key=lambda region: -region.peak)


def row(region: ScaledRegion) -> tuple[str, ...]:
    name = " to ".join(dict.fromkeys((region.first, region.last)))
    return name, size(region.peak), f"2^{region.exponent}", size(region.peak_after), times(region.headroom)


def wide_by_reason(narrowing: Narrowing) -> list[tuple[WideReason, list[WideOperator]]]:
    """The gravest reason first."""
    found = defaultdict(list)
    for operator in narrowing.findings.wide:
        found[operator.reason].append(operator)
    return [(reason, found[reason]) for reason in WideReason if reason in found]


def size(number: float) -> str:
    return f"{number:,.0f}" if 100 <= number < 1e7 else f"{number:.3g}"


def times(ratio: float) -> str:
    return f"{size(ratio)}x"

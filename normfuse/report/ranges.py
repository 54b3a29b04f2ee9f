"""What rescaling and conversion did, in the sentences and rows that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterator

from normfuse.errors import for_the_caller
from normfuse.passes.precision.findings import Conversion, Float32Operator, ScaledRegion
from normfuse.passes.remarks import Float32Reason
from normfuse.passes.rounding import LARGEST
from normfuse.report.wording import counted
from normfuse.verification.verdict import percent

COLUMNS = ("Region", "Peak", "Factor", "Peak after", "Headroom")
_UNSEEN = (Float32Reason.BODY, Float32Reason.UNMEASURED)


def headline(conversion: Conversion) -> str:
    found = conversion.findings
    if not found.operators:
        return f"Nothing was changed for {conversion.dtype}: no float32 operator was found in a graph"
    if not conversion.converts:
        exceptions = f" but for {counted(len(found.wide), 'operator')}" if found.wide else ""
        return f"Ready for float16{exceptions}" + ", on generated inputs" * conversion.is_guessed
    matmuls = sum(operator.is_matmul for operator in found.wide)
    if not found.wide:
        return f"Converted to {conversion.dtype}: all {counted(found.operators, 'operator')}"
    among = counted(matmuls, "matrix product") if matmuls else "no matrix product"
    among = f"{among} among them" + (
        f" ({percent(found.float32_work / found.work)} of the matrix work)" if found.float32_work else ""
    )
    share = f"{len(found.wide):,} of {found.operators:,}"
    return f"Converted to {conversion.dtype}: {share} operators stay float32, {among}"


def sentences(conversion: Conversion) -> Iterator[str]:
    found = conversion.findings
    if conversion.dtype != "float16":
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
            if conversion.is_guessed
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
    if conversion.examples:
        yield f"{left}, on {counted(conversion.examples, 'input')}."
    else:
        yield for_the_caller(
            f"{left}, on generated inputs. Real ones may reach further, so give some with --inputs."
        )


def by_peak(conversion: Conversion) -> list[ScaledRegion]:
    return sorted(conversion.findings.regions, key=lambda region: -region.peak)


def row(region: ScaledRegion) -> tuple[str, ...]:
    name = " to ".join(dict.fromkeys((region.first, region.last)))
    return name, size(region.peak), f"2^{region.exponent}", size(region.peak_after), times(region.headroom)


def float32_by_reason(conversion: Conversion) -> list[tuple[Float32Reason, list[Float32Operator]]]:
    """The gravest reason first."""
    found = defaultdict(list)
    for operator in conversion.findings.wide:
        found[operator.reason].append(operator)
    return [(reason, found[reason]) for reason in Float32Reason if reason in found]


def size(number: float) -> str:
    return f"{number:,.0f}" if 100 <= number < 1e7 else f"{number:.3g}"


def times(ratio: float) -> str:
    return f"{size(ratio)}x"

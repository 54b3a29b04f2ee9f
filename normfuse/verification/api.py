"""`verify` for any two models, and the checks that `optimize` makes of its own work."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.passes.regions import Region
from normfuse.verification import regions as changed_regions
from normfuse.verification.dataflow import CannotRun
from normfuse.verification.inputs import CannotGuess, Inputs, Shapes, with_two_rows
from normfuse.verification.layers import LayerCheck, compare_layers
from normfuse.verification.obstacles import unfinished
from normfuse.verification.outputs import OutputCheck
from normfuse.verification.pairing import Recording
from normfuse.verification.runner import Runner, first_run, is_torch, open_pair
from normfuse.verification.tolerance import Tolerance
from normfuse.verification.verdict import RegionCheck, Status, Verdict


def verify(
    a: Any,
    b: Any,
    example_inputs: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
) -> Verdict:
    """Check that `b` computes what `a` does, at the outputs and in every region where the two differ in form.

    The tolerance follows from the rounding noise of `a`. With `rtol` or `atol` it is `atol + rtol * |a|`
    instead, and only the outputs are judged. `shapes` fixes the shapes of generated inputs.
    """
    tolerance = _tolerance(rtol, atol)
    if seed < 0:
        raise NormfuseError(f"The seed is {seed}, so give one that is not negative.")
    try:
        return _verify(a, b, example_inputs, tolerance, shapes, seed)
    except Exception as error:
        return unfinished(error)


def _verify(
    a: Any, b: Any, example_inputs: Any, tolerance: Tolerance | None, shapes: Shapes | None, seed: int
) -> Verdict:
    with open_pair(a, b) as (first, second):
        if example_inputs is None and second.declares_inputs and not first.declares_inputs:
            example_inputs = _borrowed_example(first, second, shapes, seed)
        outputs = OutputCheck(first, second, tolerance)
        whole = outputs.run(example_inputs, shapes, seed)
        if tolerance is not None:
            whole = replace(
                whole, notes=(*whole.notes, "With a given tolerance, only the outputs are judged.")
            )
        if outputs.inputs is None or (tolerance is not None and whole.status is not Status.DIFFERENT):
            return whole
        inside = _compare_layers(first, second, outputs.inputs, seed, probes=tolerance is None)
    verdict = conclude(whole, inside.regions)
    return replace(
        verdict,
        unpaired=tuple(inside.unpaired),
        first_divergence=inside.first_divergence if verdict.status is Status.DIFFERENT else None,
        notes=(*verdict.notes, *inside.notes),
    )


def compare_outputs(a: Any, b: Any, example_inputs: Any = None, *, shapes: Shapes | None = None) -> Verdict:
    """The whole model only. `b` is made from `a`, so it has to load wherever `a` does."""
    with open_pair(a, b) as (first, second):
        return OutputCheck(first, second, second_must_load=True).run(example_inputs, shapes, seed=0)


def check_regions(
    before: Any,
    after: Any,
    regions: Sequence[Region],
    example_inputs: Any = None,
    *,
    shapes: Shapes | None = None,
) -> list[RegionCheck]:
    """Probe each region of two `onnx_ir` models, or of two flat fx graphs with their example arguments."""
    if not regions:
        return []
    if is_torch(before):
        from normfuse.verification.torch.dataflow import opened_graphs

        with opened_graphs(before, after) as (flow, rewritten):
            attempts = with_two_rows(flow.signature(), [flow.feeds(example_inputs)])
            return changed_regions.check(flow, rewritten, regions, attempts, seed=0)
    from normfuse.verification.onnx.dataflow import OnnxDataflow
    from normfuse.verification.onnx.runner import OnnxRunner

    runner = OnnxRunner(before)
    try:
        cases, _ = runner.candidates(example_inputs, shapes, seed=0)
        attempts = with_two_rows(runner.signature, [case.inputs for case in cases])
    except CannotGuess:
        attempts = iter([{}])
    return changed_regions.check(runner.flow, OnnxDataflow(after), regions, attempts, seed=0)


def conclude(whole: Verdict, regions: Sequence[RegionCheck]) -> Verdict:
    """A region can fail a model, but cannot turn an inconclusive one into a pass."""
    verdict = replace(whole, regions=tuple(regions))
    failed = [check for check in regions if check.status is Status.DIFFERENT]
    if failed and whole.status is not Status.DIFFERENT:
        others = f" and {len(failed) - 1} more differ" if len(failed) > 1 else " differs"
        verdict = replace(
            verdict,
            status=Status.DIFFERENT,
            cause=f"The region {failed[0].name!r}{others}: {failed[0].detail}.",
        )
    if failed:
        return replace(verdict, first_divergence=failed[0].name)
    passed = sum(check.status is Status.EQUIVALENT for check in regions)
    if whole.status is Status.INCONCLUSIVE and regions:
        note = f"The whole model could not be judged; {passed} of {len(regions)} changed regions agree."
    elif passed < len(regions):
        note = f"{len(regions) - passed} of {len(regions)} changed regions could not be judged on their own."
    else:
        return verdict
    return replace(verdict, notes=(*verdict.notes, note))


def _borrowed_example(module: Runner, declaring: Runner, shapes: Shapes | None, seed: int) -> Inputs:
    """For a module, inputs made from what the other model declares."""
    candidates, generated = declaring.candidates(None, shapes, seed)
    try:
        with declaring.loaded() as run:
            return module.translate(declaring, first_run(declaring, run, candidates, generated)[0].inputs)
    except CannotRun as failure:
        raise NormfuseError(f"No inputs for the module can be made ({failure}), so give some.") from failure


def _tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if rtol is None and atol is None:
        return None
    if not all(0 <= value < math.inf for value in (rtol or 0.0, atol or 0.0)):
        raise NormfuseError("A tolerance is negative or not finite, so give rtol and atol of 0 or more.")
    return Tolerance(rtol or 0.0, atol or 0.0)


def _compare_layers(first: Runner, second: Runner, inputs: Inputs, seed: int, *, probes: bool) -> LayerCheck:
    try:
        ours, theirs = first.dataflows(inputs), second.dataflows(second.translate(first, inputs))
    except (CannotRun, NormfuseError) as failure:
        return LayerCheck(
            notes=[f"Only the outputs were compared, not what is inside: {str(failure).rstrip('.')}."]
        )
    inside = LayerCheck(unpaired=[name or "the whole model" for name in sorted(ours.keys() ^ theirs.keys())])
    for name in filter(theirs.__contains__, ours):
        part = compare_layers(Recording(*ours[name]), Recording(*theirs[name]), seed, probes=probes)
        inside.regions += part.regions
        inside.unpaired += part.unpaired
        inside.notes += part.notes
        inside.first_divergence = inside.first_divergence or part.first_divergence
    return inside

"""`verify` for any two models, and the checks that `optimize` makes of its own work."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.passes.regions import Region
from normfuse.verification.arrays import FLOAT_FORMATS
from normfuse.verification.inputs.cases import CannotGuess
from normfuse.verification.inputs.signature import Inputs, Shapes
from normfuse.verification.inputs.texts import TokenizerName
from normfuse.verification.inputs.variations import with_two_rows
from normfuse.verification.judging.gates import Gates, MaxError
from normfuse.verification.obstacles import unfinished
from normfuse.verification.outputs.check import OutputCheck
from normfuse.verification.outputs.crossing import cross_thresholds
from normfuse.verification.outputs.layer_errors import layer_errors
from normfuse.verification.outputs.pair import ModelPair
from normfuse.verification.outputs.weights import changed_epsilon, check_weights
from normfuse.verification.ranges import first_out_of_range, ranges_in
from normfuse.verification.regions import rewritten as changed_regions
from normfuse.verification.regions.pairing import Pairing
from normfuse.verification.regions.recording import Recording
from normfuse.verification.regions.search import compare_layers
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.running.effects import unmatched_state
from normfuse.verification.running.operators import CASTS
from normfuse.verification.running.rounding import rounding_error
from normfuse.verification.running.runner import (
    Graphs,
    Runner,
    first_run,
    is_torch,
    open_pair,
    with_texts_encoded,
)
from normfuse.verification.verdict import RegionCheck, Status, Verdict

_WITHOUT_LIBRARY = "The kernels agree, but the function bodies that run without the library did not pass."


def verify(
    a: Any,
    b: Any,
    example_inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: MaxError = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
    only_inputs: bool = False,
    tokenizer: TokenizerName = None,
    shapes: Shapes | None = None,
    seed: int = 0,
) -> Verdict:
    """Check that `b` computes what `a` does, at the outputs and in every region where the two differ in form.

    Args:
        samples: further inputs, or paths of files and folders. They are read one by one.
        rtol, atol: the tolerance is `atol + rtol * |a|` instead of following from the rounding noise of `a`,
            and only the outputs are judged.
        max_error: the error that a lossy model may have, as a fraction of each output's spread, or a dict of
            those by output. The default is 0.01, and 0.05 for bfloat16.
        min_cosine, min_top1: the least cosine similarity and top-1 agreement that pass, instead of the
            default budget.
        only_inputs: judge the outputs on the given inputs, and nothing else.
        tokenizer: for text files among the inputs, unless a tokenizer lies beside one of the models.
        shapes: the shapes of generated inputs, by name.
    """
    gates = Gates(max_error, min_cosine, min_top1, rtol, atol, only_inputs)
    if seed < 0:
        raise NormfuseError(f"The seed is {seed}, so give one that is not negative.")
    example_inputs, samples = with_texts_encoded(example_inputs, samples, (a, b), tokenizer)
    try:
        with open_pair(a, b, as_shipped=True) as (first, second):
            is_given = example_inputs is not None or samples is not None
            if not (is_given or only_inputs) and second.declares_inputs and not first.declares_inputs:
                example_inputs = _borrowed_example(first, second, shapes, seed)
            check = OutputCheck(ModelPair(first, second, gates))
            verdict = _completed(check.run(example_inputs, shapes, seed, samples), check, seed)
            if not verdict or (fallback := second.without_kernels()) is None:
                return verdict
            example = check.examples[0] if is_given and check.examples else example_inputs
            check = OutputCheck(ModelPair(first.without_kernels() or first, fallback, gates))
            other = _completed(check.run(example, shapes, seed), check, seed)
            return verdict if other else replace(other, cause=f"{_WITHOUT_LIBRARY} {other.cause}")
    except Exception as error:
        return unfinished(error)


def compare_outputs(
    a: Any,
    b: Any,
    example_inputs: Any = None,
    *,
    shapes: Shapes | None = None,
    samples: Iterable[Any] | None = None,
    gates: Gates | None = None,
    dtype: str | None = None,
) -> Verdict:
    """Compare only the outputs of `a` and of `b`, which `optimize` made of it.

    `b` is an exact rewrite, unless `dtype` names the type that it was converted to.
    """
    with open_pair(a, b) as (first, second):
        second.follow(first)
        pair = ModelPair(first, second, gates or Gates(), is_rewrite=dtype is None, precision=dtype)
        return OutputCheck(pair).run(example_inputs, shapes, 0, samples)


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
    from normfuse.verification.onnx.session import Kernels
    from normfuse.verification.onnx.sizes import with_ports

    runner = OnnxRunner(before)
    try:
        cases, _ = runner.candidates(example_inputs, shapes, seed=0)
        attempts = with_two_rows(runner.signature, [case.inputs for case in cases])
    except CannotGuess:
        attempts = iter([{}])
    if Kernels(after).on_gpu:
        attempts = iter(with_ports(before, regions, attempts))
    return changed_regions.check(runner.flow, OnnxDataflow(after), regions, attempts, seed=0)


def conclude(whole: Verdict, regions: Sequence[RegionCheck], *, is_complete: bool = True) -> Verdict:
    """Combine the verdict on the outputs with the checks of the regions.

    A region that differs fails the model. If the list `is_complete`, so that the models differ nowhere else,
    regions that all agree pass a model whose outputs could not be judged.
    """
    verdict = replace(whole, regions=tuple(regions))
    failed = [check for check in regions if check.status is Status.DIFFERENT]
    if failed and whole.status is not Status.DIFFERENT:
        others = f" and {len(failed) - 1} more differ" if len(failed) > 1 else " differs"
        cause = f"The region {failed[0].name!r}{others}: {failed[0].detail}."
        verdict = replace(verdict, status=Status.DIFFERENT, cause=cause)
    if failed:
        return replace(verdict, first_divergence=failed[0].name)
    passed = sum(check.status is Status.EQUIVALENT for check in regions)
    if whole.regions_can_decide and is_complete and passed == len(regions):
        count = "one region, which agrees" if passed == 1 else f"{passed:,} regions, which all agree"
        cause = f"The models differ only in {count}." if passed else "The models compute the same steps."
        note = f"The verdict does not rest on the outputs. {whole.cause}"
        return replace(verdict, status=Status.EQUIVALENT, cause=cause, notes=(*verdict.notes, note))
    if whole.status is Status.INCONCLUSIVE and regions:
        note = f"The whole model could not be judged; {passed} of {len(regions)} changed regions agree."
    elif passed < len(regions):
        note = f"{len(regions) - passed} of {len(regions)} changed regions could not be judged on their own."
    else:
        return verdict
    return replace(verdict, notes=(*verdict.notes, note))


def _completed(whole: Verdict, check: OutputCheck, seed: int) -> Verdict:
    """Extend the verdict on the outputs by the thresholds, the regions or weights, and the models' state."""
    pair, doubt = check.pair, None
    if check.inputs is None:
        return whole
    if whole.cases and whole.status is not Status.DIFFERENT and not pair.gates.judges_only_outputs:
        whole, doubt = cross_thresholds(whole, check)
    verdict = _with_weights_and_layers(whole, check) if pair.is_lossy else _with_regions(whole, check, seed)
    verdict = _doubting(verdict, doubt)
    if pair.shares_a_framework:
        verdict = _doubting(verdict, unmatched_state(pair.first.updated_state, pair.second.updated_state))
    return verdict


def _with_regions(whole: Verdict, check: OutputCheck, seed: int) -> Verdict:
    gates = check.pair.gates
    if gates.tolerance is not None:
        whole = _noting(whole, "With a given tolerance, only the outputs are judged.")
    if gates.judges_only_outputs and whole.status is not Status.DIFFERENT:
        return whole
    try:
        ours, theirs = _dataflows(check)
        # Without regions that decide, the outputs themselves have shown that none is in another's place.
        outputs = _output_pairs(check, ours, theirs) if whole.regions_can_decide else []
    except (CannotRun, NormfuseError) as failure:
        return _noting(whole, f"Only the outputs were compared, not the layers: {str(failure).rstrip('.')}.")
    noisy = any(each.status is Status.INCONCLUSIVE and each.noise > 0 for each in whole.outputs)
    pairings = (
        Pairing(Recording(*ours[k]), Recording(*theirs[k]), outputs, noisy=noisy) for k in ours if k in theirs
    )
    parts = [compare_layers(pairing, seed, probes=not gates.judges_only_outputs) for pairing in pairings]
    # The Python code between the parts of a module is in no graph.
    is_complete = list(ours) == list(theirs) == [""] and parts[0].is_complete
    verdict = conclude(whole, [region for part in parts for region in part.regions], is_complete=is_complete)
    unpaired = [name or "the whole model" for name in sorted(ours.keys() ^ theirs.keys())]
    divergence = next(filter(None, (part.first_divergence for part in parts)), None)
    return replace(
        _noting(verdict, *(note for part in parts for note in part.notes)),
        unpaired=(*unpaired, *(name for part in parts for name in part.unpaired)),
        first_divergence=divergence if verdict.status is Status.DIFFERENT else None,
    )


def _output_pairs(check: OutputCheck, ours: Graphs, theirs: Graphs) -> list[tuple[str, str]]:
    """Pair the values that the two graphs return under the same output path."""
    if not list(ours) == list(theirs) == [""]:
        return []
    assert check.inputs is not None
    first = check.pair.first.returned_values(check.inputs, *ours[""])
    second = check.pair.second.returned_values(check.pair.second_inputs(check.inputs), *theirs[""])
    paths = check.findings.paths or {path: path for path in first if path in second}
    pairs = ((first.get(path, ""), second.get(other, "")) for path, other in paths.items())
    return list(filter(any, pairs))


def _with_weights_and_layers(whole: Verdict, check: OutputCheck) -> Verdict:
    """Add a lossy pair's weight check, layer errors and first overflow to the verdict.

    Its regions are not probed, since they differ by design.
    """
    if not whole.cases:
        return whole
    try:
        ours, theirs = _dataflows(check)
        layers = tuple(each for k in ours if k in theirs for each in layer_errors(ours[k], theirs[k]))
        sides = (ours, check.pair.first), (theirs, check.pair.second)
        graphs = [g for flows, each in sides if each.formats & FLOAT_FORMATS.keys() for g in flows.values()]
        found = first_out_of_range(each for graph in graphs for each in ranges_in(*graph, only_suspects=True))
    except (CannotRun, NormfuseError) as failure:
        note = f"The layers' errors could not be measured: {str(failure).rstrip('.')}."
        return _noting(_with_weights(whole, check.pair, same_steps=False), note)
    whole = _with_weights(
        replace(whole, layers=layers), check.pair, same_steps=_steps(ours) == _steps(theirs)
    )
    if found is None:
        return whole
    whole = replace(whole, out_of_range=str(found))
    if whole:
        return _noting(whole, f"The value {found}.")
    return replace(whole, cause=f"{whole.cause} The value {found}.", first_divergence=found.layer)


def _with_weights(whole: Verdict, pair: ModelPair, *, same_steps: bool) -> Verdict:
    if pair.gates.judges_only_outputs or whole.status is Status.DIFFERENT:
        return whole
    rounding = rounding_error(FLOAT_FORMATS.get(pair.precision or "", FLOAT_FORMATS["bfloat16"]))
    allowed = pair.gates.largest_max_error or 0.0
    # A lossy pair in one number format has changed its weights on purpose, as simulated quantization does.
    same_steps &= pair.precision is not None
    found = check_weights(
        pair.first.weights(), pair.second.weights(), rounding, allowed, same_steps=same_steps
    )
    fault = found.fault
    if fault is None and same_steps and not found.unpaired and not pair.gates.allows_loss:
        fault = changed_epsilon(pair.first.epsilons(), pair.second.epsilons())
    if fault is None:
        return replace(whole, unpaired=tuple(found.unpaired))
    cause = f"{fault} The outputs alone would pass." if whole else fault
    return replace(whole, status=Status.DIFFERENT, cause=cause)


def _steps(graphs: Graphs) -> Counter[str]:
    """Count the operators by name, leaving out constants, identities and casts."""
    ops = (step.op for flow, _ in graphs.values() for step in flow.upstream(flow.outputs))
    return Counter(op for op in ops if op not in {"constant", "identity", *CASTS})


def _dataflows(check: OutputCheck) -> tuple[Graphs, Graphs]:
    assert check.inputs is not None
    return check.pair.first.dataflows(check.inputs), check.pair.second.dataflows(
        check.pair.second_inputs(check.inputs)
    )


def _doubting(verdict: Verdict, cause: str | None) -> Verdict:
    return replace(verdict, status=Status.INCONCLUSIVE, cause=cause) if verdict and cause else verdict


def _noting(verdict: Verdict, *notes: str) -> Verdict:
    return replace(verdict, notes=(*verdict.notes, *notes))


def _borrowed_example(module: Runner, declaring: Runner, shapes: Shapes | None, seed: int) -> Inputs:
    """Generate inputs for a module from the signature that the other model declares."""
    candidates, generated = declaring.candidates(None, shapes, seed)
    try:
        with declaring.loaded() as run:
            return module.translate(declaring, first_run(declaring, run, candidates, generated)[0].inputs)
    except CannotRun as failure:
        raise NormfuseError(f"No inputs for the module can be made ({failure}), so give some.") from failure

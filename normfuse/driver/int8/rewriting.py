"""Prepare a model for int8, or quantize it: choose the rewrites, make them, check, and measure."""

from dataclasses import replace
from typing import Any

from normfuse.driver import paths
from normfuse.driver.attempts import Attempts, Pair, compare_with_original
from normfuse.driver.int8.quantizer import Quantizer, QuantizerFailed, layers_of
from normfuse.driver.int8.search import Int8Search
from normfuse.driver.options import Options
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt, Rewritable
from normfuse.passes.precision.outliers import Recipe
from normfuse.passes.precision.quantization import Quantization
from normfuse.report.progress import stage
from normfuse.verification import Gates, Status, Verdict
from normfuse.verification.onnx.runner import OnnxRunner
from normfuse.verification.running.dataflow import CannotRun

DEFAULT_MAX_ERROR = 0.1
"""The default error budget for int8. Hardly a layer could be int8 within the 1% that suits float16."""
_NO_INPUTS = "that takes real --inputs"
_NOT_RUN = "its int8 form could not be made or run ({})"


def rewrite_for_int8(
    job: Rewritable, options: Options, pair: Pair, samples: Any = None, *, tries_kernels: bool
) -> tuple[Attempt, Verdict | None]:
    attempts = Attempts(job, options, recipe=Recipe())
    quantizes, gates = options.dtype is not None, _with_default_budget(options.gates)
    search, why_unmeasured = None, "only an ONNX model's can be"
    if paths.is_onnx(getattr(job, "original", None)):
        original, _, example = pair(None)
        why_unmeasured = _NO_INPUTS
        try:
            if example is not None:
                with stage("Choosing the rewrites for int8"):
                    search = Int8Search(original, example, samples, per_channel=quantizes)
                    portable = replace(attempts, is_portable=True)
                    recipe = search.best_recipe(lambda each: replace(portable, recipe=each).make())
                attempts = replace(attempts, recipe=recipe)
        except (QuantizerFailed, CannotRun) as failure:
            if quantizes:
                raise _cannot_quantize(failure) from failure
            search, why_unmeasured = None, _NOT_RUN.format(failure)

    def compare(model: Any) -> Verdict:
        """Compare with the original. Regions alone cannot pass the model, as none covers a rotated stream."""
        return replace(compare_with_original(pair, options, samples, model), regions_can_decide=False)

    attempt, exact, _ = attempts.first_sound(compare, tries_kernels=tries_kernels)
    outcome = Quantization(quantizes, tuple(attempt.int8_steps), None, why_unmeasured)
    if search is None and not quantizes:
        return replace(attempt, quantization=outcome), exact
    if quantizes and not layers_of(attempt.model):
        raise NormfuseError(
            "The model has no layer with float32 weights outside branches and loops, so there is nothing "
            "to quantize. If it is in float16 or already quantized, start from its float32 form."
        )
    try:
        with stage("Quantizing"):
            if search is None:
                model, verdict = _quantized_unmeasured(attempt.model, options.gates)
            else:
                model, verdict, errors = search.finish(attempt.model, gates)
                outcome = replace(outcome, errors=errors, why_unmeasured="")
    except (QuantizerFailed, CannotRun) as failure:
        if quantizes:
            raise _cannot_quantize(failure) from failure
        outcome = replace(outcome, why_unmeasured=_NOT_RUN.format(failure))
    if not quantizes:
        return replace(attempt, quantization=outcome), exact
    if outcome.errors and (verdict.status is Status.DIFFERENT or outcome.errors.excluded_share == 1):
        raise NormfuseError(
            "No layer can be int8 within the budget, so allow more with --max-error. "
            f"With all of them in int8, the error is {outcome.errors.after:.1%}."
        )
    return replace(attempt, model=model, quantization=outcome), None if exact is None else _after(
        exact, verdict
    )


def _with_default_budget(gates: Gates) -> Gates:
    if isinstance(gates.max_error, dict):
        return replace(gates, max_error={"*": DEFAULT_MAX_ERROR, **gates.max_error})
    return gates if gates.allows_loss else replace(gates, max_error=DEFAULT_MAX_ERROR)


def _quantized_unmeasured(model: Any, gates: Gates) -> tuple[Any, Verdict]:
    if gates.allows_loss:
        raise NormfuseError("An int8 model's error can be measured only on real data, so give --inputs.")
    with Quantizer(model, per_channel=True) as quantizer:
        quantized = quantizer.quantized()
    # The quantizer can write a model that does not load, as it does for float16 layers.
    with OnnxRunner(quantized).loaded():
        cause = "Its error in int8 is unknown, so give real data with --inputs."
        return quantized, Verdict(Status.INCONCLUSIVE, cause, precision="int8")


def _after(exact: Verdict, quantized: Verdict) -> Verdict:
    """The verdict on the quantized model, with what the check of the exact rewrites found."""
    note = f"The check of the rewrites in float32 said: {exact.status}. {exact.cause}".strip()
    return replace(quantized, regions=exact.regions, notes=(*quantized.notes, note))


def _cannot_quantize(failure: Exception) -> NormfuseError:
    return NormfuseError(
        f"ONNX Runtime cannot quantize the model or run it in int8 ({failure}), "
        "so use --ready-for int8 and another quantizer."
    )

"""What was done for int8, in the sentences that the terminal and the page share."""

from collections import Counter
from collections.abc import Iterator

from normfuse.errors import for_the_caller
from normfuse.passes.precision.outliers import Remedy
from normfuse.passes.precision.quantization import Int8Errors, Quantization
from normfuse.report.wording import counted
from normfuse.verification.verdict import percent

_MOST_SHARE_TO_EXCLUDE = 0.75
"""The largest share of weights for which excluding layers is advised. Beyond it, int8 gains too little."""


def listed_layers(quantization: Quantization) -> tuple[str, ...]:
    """The layers to show as those that stay float. The JSON report has them in any case."""
    errors = quantization.errors
    if errors is None or (not quantization.is_quantized and errors.excluded_share > _MOST_SHARE_TO_EXCLUDE):
        return ()
    return errors.excluded


def headline(quantization: Quantization) -> str:
    errors = quantization.errors
    if errors is None:
        return "Quantized to int8, unmeasured" if quantization.is_quantized else "Ready for int8, unmeasured"
    if quantization.is_quantized:
        layers = f"{errors.layers - len(errors.excluded):,} of {counted(errors.layers, 'layer')}"
        return f"Quantized to int8: {layers}, with an error of {percent(errors.with_excluded)}"
    return f"Ready for int8: the error goes from {percent(errors.before)} to {percent(errors.after)}"


def sentences(quantization: Quantization) -> Iterator[str]:
    kinds = Counter(step.remedy for step in quantization.steps)
    streams, pairs = kinds.pop(Remedy.ROTATE, 0), kinds.pop(Remedy.SMOOTH, 0)
    done = [
        f"{verb} {counted(count, noun)}"
        for verb, count, noun in (
            ("rotated", streams, "residual stream"),
            ("rescaled the channels after", pairs, "layer"),
            ("put a block Hadamard on", kinds.total(), "layer input"),
        )
        if count
    ]
    if done:
        yield f"Exact rewrites {', and '.join(done)}. They serve int8, and can harm FP8 and int4."
    else:
        yield (
            "No rewrite for int8 was found to help."
            if quantization.errors
            else "No rewrite for int8 applies."
        )
    if quantization.errors:
        yield from _measured(quantization, quantization.errors)
    else:
        why = quantization.why_unmeasured
        yield for_the_caller(f"Only what needs no data was tried. The gain was not measured, as {why}.")


def _measured(quantization: Quantization, errors: Int8Errors) -> Iterator[str]:
    is_quantized = quantization.is_quantized
    how = "per channel" if is_quantized else "with its defaults"
    seen = counted(errors.chosen_on, "input")
    where = f"{counted(errors.unseen, 'input')} that the choice on {seen} did not see"
    where = where if errors.unseen else f"given inputs, which the choice saw too ({seen})"
    yield (
        f"Under quantize_dynamic {how}, the original's error is {percent(errors.before)} "
        f"and the rewritten model's {percent(errors.after)}, on {where}."
    )
    if errors.layers_before < errors.layers:
        yield f"In the original, it takes only {errors.layers_before} of the {errors.layers} layers."
    if errors.noisiest:
        layers = ", ".join(f"{layer.name} ({percent(layer.noise)})" for layer in errors.noisiest[:3])
        yield f"The layers that add most noise are {layers}."
    if errors.excluded:
        layers = (
            f"{counted(len(errors.excluded), 'layer')} with {percent(errors.excluded_share)} of the weights"
        )
        if not listed_layers(quantization):
            yield for_the_caller(
                f"The budget is out of reach with these defaults: {layers} would have to stay float. "
                "Try --dtype int8, which quantizes per channel, or allow more with --max-error."
            )
            return
        action = f"It leaves {layers} in float" if is_quantized else f"Exclude {layers}"
        chosen = " They were chosen on all the inputs." * errors.excluded_saw_all
        yield f"{action} to meet the budget, for an error of {percent(errors.with_excluded)}.{chosen}"

"""Choose the rewrites, and the layers that stay float, by the whole model's error under the real quantizer.

No rewrite helps every model, and a layer's own noise says too little about what reaches the outputs.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import onnx_ir as ir

from normfuse.driver.int8 import inputs
from normfuse.driver.int8.inputs import ExpectedOutputs, worst_error
from normfuse.driver.int8.quantizer import QuantizedLayer, Quantizer, layers_of
from normfuse.driver.mixed_precision import fewest_kept
from normfuse.frontends.job import Attempt
from normfuse.passes.precision.findings import LossyOperator
from normfuse.passes.precision.outliers import Int8Step, Recipe, Remedy
from normfuse.passes.precision.quantization import Int8Errors, NoisyLayer
from normfuse.verification import Gates, Status, Verdict, hold_to_budget
from normfuse.verification.inputs.signature import Inputs

_TRIED_IN_TURN = (
    *(Remedy.SMOOTH, Remedy.HADAMARD_NORM, Remedy.HADAMARD_INNER),
    *(Remedy.HADAMARD_DOWN, Remedy.ROTATE),
)
_LEAST_GAIN = 0.02
"""The least relative drop in error for which a rewrite is added. A smaller one is noise."""
_SHARE_OF_BUDGET = 0.9
"""The share of the error budget that the search aims at, so that unseen inputs stay within the budget too."""
_STEPS_OF_WORK = 15
_WEIGHTS_FOR_TRIALS, _MOST_TRIALS = 400_000_000, 12
"""Limits on the trials that return single layers to int8. Each quantizes all weights, so size counts."""
_LAYERS_IN_A_BLOCK = 6
_NOISIEST = 5


class Int8Search:
    def __init__(self, original: ir.Model, example: Any, samples: Any, *, per_channel: bool) -> None:
        self._original, self._given, self._per_channel = original, (example, samples), per_channel
        seen, unseen = inputs.split_for_search(original, example, samples)
        self._seen = ExpectedOutputs(original, seen)
        self._unseen = ExpectedOutputs(original, unseen) if unseen else self._seen
        with Quantizer(original.clone(), per_channel=per_channel) as quantizer:
            quantized, self._layers_before = quantizer.quantized(), len(quantizer.layers)
        self._typical_before = self._seen.typical_error(quantized)
        self._before = worst_error(self._unseen.verdict(quantized, Gates()))

    def best_recipe(self, rewrite: Callable[[Recipe], Attempt]) -> Recipe:
        """Find the recipe with the least error, by adding or dropping one kind of rewrite at a time."""
        nothing = Recipe(frozenset())
        plain = rewrite(nothing).model
        layers = layers_of(plain)
        work = max(sum(layer.weights for layer in layers if layer.is_matrix_product), 1)
        costs: dict[tuple[Int8Step, ...], float] = {}

        def cost(recipe: Recipe) -> float:
            """A recipe's int8 error, raised by 1% for each 1% of work that its float products add."""
            attempt = rewrite(recipe)
            if (steps := tuple(attempt.int8_steps)) not in costs:
                with Quantizer(attempt.model, per_channel=self._per_channel) as quantizer:
                    error = self._seen.typical_error(quantizer.quantized())
                costs[steps] = error * (1 + sum(step.work for step in steps) / work)
            return costs[steps]

        best = Recipe(peaks=inputs.input_peaks(plain, layers, self._seen.inputs))
        least = cost(best)
        for remedy in _TRIED_IN_TURN:
            other = replace(best, remedies=best.remedies ^ {remedy})
            is_smaller = remedy in best.remedies
            if (found := cost(other)) < least * (1 if is_smaller else 1 - _LEAST_GAIN):
                best, least = other, found
        is_in_doubt = least > self._typical_before * (1 - _LEAST_GAIN)
        return nothing if is_in_doubt and cost(nothing) * (1 - _LEAST_GAIN) <= least else best

    def finish(self, model: ir.Model, gates: Gates) -> tuple[ir.Model, Verdict, Int8Errors]:
        """Quantize, keeping as few layers in float as the gates allow.

        Returns the model, verdict and errors.
        """
        with Quantizer(model, per_channel=self._per_channel) as quantizer:
            layers, whole = quantizer.layers, quantizer.quantized()
            noise = inputs.layer_noise(model, whole, layers, self._seen.inputs[0]) if layers else {}
            # For a model that is only made ready, the list to exclude is advice, and not worth as much time.
            affordable = _WEIGHTS_FOR_TRIALS // max(sum(layer.weights for layer in layers), 1)
            trials = min(affordable, _MOST_TRIALS) if self._per_channel else 0

            def variant(excluded: Collection[str]) -> ir.Model:
                return quantizer.quantized(excluded) if excluded else whole

            excluded = _fewest_excluded(
                noise, trials, lambda names: _has_room(self._seen.verdict(variant(names), gates))
            )
            verdict = self._verdict_on_all(quantized := variant(excluded), gates)
            if needs_all := verdict.status is Status.DIFFERENT:
                # An input that the search did not see needs more, so all of them have to take part.
                excluded = _fewest_excluded(
                    noise, trials, lambda names: bool(self._verdict_on_all(variant(names), gates))
                )
                verdict = self._verdict_on_all(quantized := variant(excluded), gates)
        after = worst_error(self._unseen.verdict(whole, gates))
        weights = {layer.name: layer.weights for layer in layers}
        noisiest = sorted(noise, key=noise.__getitem__, reverse=True)[:_NOISIEST]
        errors = Int8Errors(
            self._before,
            after,
            worst_error(self._unseen.verdict(quantized, gates)) if excluded else after,
            len(self._seen.inputs),
            0 if self._unseen is self._seen else len(self._unseen.inputs),
            needs_all,
            len(layers),
            self._layers_before,
            tuple(name for name in weights if name in excluded),
            sum(map(weights.__getitem__, excluded)) / max(sum(weights.values()), 1),
            tuple(NoisyLayer(layer.name, noise[layer]) for layer in noisiest),
        )
        return quantized, verdict, errors

    def _all_inputs(self) -> Iterator[Inputs]:
        return inputs.given_inputs(self._original, *self._given)

    def _verdict_on_all(self, model: ir.Model, gates: Gates) -> Verdict:
        expected, found = (inputs.run(each, self._all_inputs()) for each in (self._original, model))
        return hold_to_budget(expected, found, gates, "int8")


def _has_room(verdict: Verdict) -> bool:
    is_close = any(each.relative_error > _SHARE_OF_BUDGET * each.budget for each in verdict.outputs)
    return verdict.status is not Status.DIFFERENT and not is_close


def _fewest_excluded(
    noise: dict[QuantizedLayer, float], trials: int, is_good: Callable[[frozenset[str]], bool]
) -> set[str]:
    """The names of the layers to keep in float.

    It excludes those with the most noise for their work until `is_good` holds, then puts back what it can.
    """
    is_good = cache(is_good)
    if not noise or is_good(frozenset()):
        return set()
    # A head's noise is all in the output. That of other layers is diluted by the stream that they add to.
    dilution = max(len(noise) / _LAYERS_IN_A_BLOCK, 1)
    ranked = sorted(noise, key=lambda each: -(noise[each] ** 2) * dilution**each.is_head / each.work)
    work = list(accumulate(layer.work for layer in ranked))
    # The steps are finest where few layers are excluded.
    shares = ((step / _STEPS_OF_WORK) ** 2 for step in range(1, _STEPS_OF_WORK + 1))
    counts = sorted({bisect_right(work, share * work[-1]) for share in shares} - {0})
    runs = [frozenset(layer.name for layer in ranked[:count]) for count in counts]
    enough = runs[bisect_left(runs, True, hi=len(runs) - 1, key=is_good)]
    choices = [LossyOperator(e.name, e.name, e.operator, e.work) for e in noise if e.name in enough]
    return {each.key for each in fewest_kept(choices, lambda keys: is_good(frozenset(keys)), trials)}

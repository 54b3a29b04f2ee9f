"""The error of a lossy pair, layer by layer, from one run of each model."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from normfuse.verification.arrays import is_float, sampled
from normfuse.verification.judging.budget import unmasked
from normfuse.verification.running.dataflow import Dataflow, Values
from normfuse.verification.running.operators import LAYOUT_CHANGES
from normfuse.verification.verdict import LayerError

_SAMPLE_SIZE = 2048
# Values under other names count as the same one only if they are this close.
_NEAR = 0.5
# A mean is often near zero, where a relative error says nothing.
_SKIPPED = LAYOUT_CHANGES | {"reducemean", "mean"}

Sampled = dict[str, tuple[tuple[int, ...], np.ndarray]]


def layer_errors(first: tuple[Dataflow, Values], second: tuple[Dataflow, Values]) -> Iterator[LayerError]:
    """Yield the error of each layer, against the value of the same name and operator or else the closest."""
    (flow, _), (other_flow, _) = first, second
    ours, theirs = _sample(*first), _sample(*second)
    by_shape = defaultdict(list)
    for shape, sample in theirs.values():
        by_shape[shape].append(sample)
    errors: dict[str, float] = {}
    for step in flow.in_order(flow.upstream(flow.outputs)):
        inherited = max((errors.get(name, 0.0) for name in step.inputs), default=0.0)
        for name in step.outputs:
            errors[name] = inherited
            if name not in ours or step.op in _SKIPPED:
                continue
            shape, sample = ours[name]
            if name in theirs and theirs[name][0] == shape and other_flow.producers[name].op == step.op:
                error = _relative_error(sample, theirs[name][1])
            elif (error := _closest(sample, by_shape[shape])) > _NEAR:
                continue
            errors[name] = error
            yield LayerError(step.label, error, error - inherited if error > inherited else 0.0)


def _sample(flow: Dataflow, feeds: Values) -> Sampled:
    """Run a graph, and keep the shape and a sample of each float tensor that depends on the inputs."""
    live, found = set(feeds), {}
    for name, value in flow.observe(feeds, flow.outputs):
        if name in flow.producers and not live.isdisjoint(flow.producers[name].inputs):
            live.add(name)
            if is_float(array := flow.to_array(value)) and array.size > 1:
                found[name] = array.shape, sampled(array, _SAMPLE_SIZE)
    return found


def _closest(sample: np.ndarray, others: list[np.ndarray]) -> float:
    return min((_relative_error(sample, other) for other in others), default=np.inf)


def _relative_error(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        a, b = unmasked(a, b)
        error = np.linalg.norm(np.where(a == b, 0, a - b))
        return float(np.nan_to_num(error and error / np.linalg.norm(a), nan=np.inf, posinf=np.inf))

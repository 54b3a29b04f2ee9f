"""What the report says besides each norm's outcome: changed weights, and risks to later steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum


class Topic(Enum):
    """The template of each sentence of the report, in the order that they appear."""

    MERGED = "The parallel branches of a sum merged into one convolution at: {names}."
    NOT_MERGED = "The parallel branches of a sum were not merged at: {names}."
    INT8 = (
        "A later int8 quantization may be less accurate, because rewrites widened its ranges at: {names}. "
        "Pass --ready-for int8 to do without them."
    )
    INT8_PER_TENSOR = (
        "Folds widened the weights' range in: {few}. If you quantize per tensor, pass --ready-for int8."
    )
    FLOAT16 = (
        "A later conversion to float16 would be less accurate, because a large mean was folded from: "
        "{names}. Pass --ready-for float16 to keep them."
    )
    RAW_FEATURES = (
        "Features of very different sizes are read unscaled, which only float32 resolves, at: {names}."
    )
    DROPPED = "A rewrite was dropped because it failed its check, at: {names}."
    COPIED = "Shared weights were copied, which adds {size:,} bytes, for: {names}."
    FLUSHED = "New weights that would be subnormal, and so slow, are zero in: {names}."
    SUBNORMAL = (
        "More float16 weights are subnormal than before, within the limit on their rounding, in: {names}."
    )
    CONV_RELU = "cuDNN adds the bias, any residual and the ReLU inside the convolution, in: {few}."
    BIAS_KERNEL = "One kernel adds the bias, with any residual and activation, after: {few}."
    CHANGED = "Rewrites that remove no norm changed the weights of: {names}."


LATER_STEPS: dict[str | None, tuple[Topic, ...]] = {
    None: (Topic.RAW_FEATURES,),
    "int8": (Topic.RAW_FEATURES, Topic.INT8, Topic.INT8_PER_TENSOR),
    "float16": (Topic.RAW_FEATURES, Topic.FLOAT16),
    "bfloat16": (Topic.RAW_FEATURES, Topic.FLOAT16),
    "float32": (),
}
"""For each value of `ready_for`, the topics that make a rewrite unacceptable. None is the default."""
_FEW = 3


@dataclass(frozen=True)
class Note:
    topic: Topic
    name: str
    """The name of the layer that the note is about."""
    size: int = 0
    """The bytes that the rewrite adds to the model."""


def sentences(notes: Sequence[Note]) -> Iterator[str]:
    for topic in Topic:
        if found := [note for note in notes if note.topic is topic]:
            names = list(dict.fromkeys(note.name for note in found))
            few = ", ".join(names[:_FEW]) + (f" and {len(names) - _FEW} more" if names[_FEW:] else "")
            yield topic.value.format(names=", ".join(names), few=few, size=sum(note.size for note in found))

"""What was done for int8, and what it gained, as reports tell it."""

from dataclasses import dataclass

from normfuse.passes.precision.outliers import Int8Step


@dataclass(frozen=True)
class NoisyLayer:
    name: str
    noise: float
    """The error of its output in int8 where its input is exact, as a fraction of that output."""


@dataclass(frozen=True)
class Int8Errors:
    """Errors under the quantizer, as `--max-error` measures them."""

    before: float
    """Of the original model."""
    after: float
    with_excluded: float
    chosen_on: int
    """The number of inputs that the rewrites and the excluded layers were chosen on."""
    unseen: int
    """The number of other inputs, which the errors are of. If there are none, they are of the former."""
    excluded_saw_all: bool
    """Set if the layers to exclude had to be chosen again on all inputs, to meet the budget on each."""
    layers: int
    """The number that the quantizer takes."""
    layers_before: int
    """The same in the original, where it passes over weights that are computed."""
    excluded: tuple[str, ...]
    """The layers that have to stay float, by the names that the quantizer takes in `nodes_to_exclude`."""
    excluded_share: float
    """Their share of the quantizer's weights."""
    noisiest: tuple[NoisyLayer, ...]


@dataclass(frozen=True)
class Quantization:
    is_quantized: bool
    """False for a float model that is only made ready."""
    steps: tuple[Int8Step, ...]
    errors: Int8Errors | None = None
    why_unmeasured: str = ""

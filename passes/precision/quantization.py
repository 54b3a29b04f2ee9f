"""The int8 rewrites that were made and the errors that were measured, for the report."""

from dataclasses import dataclass

from normfuse.passes.precision.outliers import Int8Step


@dataclass(frozen=True)
class NoisyLayer:
    name: str
    noise: float
    """The relative error of the layer's int8 output when its input is exact."""


@dataclass(frozen=True)
class Int8Errors:
    """Errors under the quantizer, as `--max-error` measures them."""

    before: float
    """The error of the original model once it is quantized."""
    after: float
    with_excluded: float
    chosen_on: int
    """The number of inputs that the rewrites and the excluded layers were chosen on."""
    unseen: int
    """The number of held-out inputs that the errors were measured on.

    If 0, the `chosen_on` ones were used.
    """
    excluded_saw_all: bool
    """Set if the layers to exclude had to be chosen again on all inputs, to meet the budget on each."""
    layers: int
    """The number of layers that the quantizer converts in the rewritten model."""
    layers_before: int
    """The number of layers that the quantizer converts in the original, where it skips computed weights."""
    excluded: tuple[str, ...]
    """The layers that have to stay float, by the names that the quantizer takes in `nodes_to_exclude`."""
    excluded_share: float
    """The fraction of all quantizable weights that lies in the excluded layers."""
    noisiest: tuple[NoisyLayer, ...]


@dataclass(frozen=True)
class Quantization:
    is_quantized: bool
    """False if the model stays float, and was only prepared for quantization."""
    steps: tuple[Int8Step, ...]
    errors: Int8Errors | None = None
    why_unmeasured: str = ""

"""The ops of the IR, which frontends lift their graphs into.

Axes are never negative. An op reads its data from its first input, or from all of them where it says so.
Any further inputs, such as a run-time shape, are passed through unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.remarks import Reason
from normfuse.passes.spec import EpsilonPlace, KernelSpec, PadMode

NormForm = Literal["layer", "rms", "instance", "group"]


@dataclass(frozen=True, eq=False)
class Op:
    """What a node computes."""

    OPERANDS: ClassVar[tuple[str, ...]] = ()
    """The names of the op's inputs, if they have different roles. An absent input is None."""


@dataclass(frozen=True)
class Opaque(Op):
    """An op that the passes do not model. No fold crosses it or its subclasses at the end of this file."""

    reason: Reason = Reason.NO_ABSORBER
    norm: str | None = None
    """The kind of norm, if the op is a norm that no pass can rewrite."""
    eps: float | None = field(default=None, compare=False)
    """The epsilon, if that norm takes x, weight and bias, and adds it to its variance or mean square."""


@dataclass(frozen=True)
class Constant(Op):
    """A value that is stored in the model instead of being computed."""


@dataclass(frozen=True)
class ShapeOf(Op):
    """An op that reads only the shapes and dtypes of its run-time inputs."""


# Layers with weights.


class Linear(Op):
    """A weighted linear map from one axis of channels to another."""

    OPERANDS = ("x", "weight", "bias")


@dataclass(frozen=True)
class Dense(Linear):
    """A fully connected layer.

    The weight is (out, in), or (in, out) if `inputs_first`; the bias broadcasts.
    """

    inputs_first: bool = False
    reads_axis: int = -1
    """The input's channel axis, counted from the end.

    It differs from `writes_axis` only in a transposing Gemm.
    """
    writes_axis: int = -1
    """The output's channel axis: -1, or -2 if the weight is the left operand of the product."""
    has_postprocessing: bool = False
    """True if the operator goes on to compute labels or probabilities, so only its input side is linear."""


@dataclass(frozen=True)
class Conv(Linear):
    """A convolution.

    The weight is (out, in / groups, *kernel), or (in, out / groups, *kernel) if transposed.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...] | None
    """The zero padding before and after each spatial axis, or None if it depends on run-time sizes."""
    groups: int = 1
    transposed: bool = False


@dataclass(frozen=True)
class ConvRelu(Op):
    """relu(conv(x) + bias + residual) as one call of the runtime. Only the fuse pass creates it."""

    OPERANDS = ("x", "weight", "bias", "residual")

    conv: Conv
    site: str = ""
    """A name for this call that is the same in every compilation of a model."""


@dataclass(frozen=True)
class Dequantize(Op):
    """Integers times their scales, which are the second input. A vector of scales runs along `axis`."""

    axis: int


# Elementwise arithmetic. Every input is data, and they broadcast.


@dataclass(frozen=True)
class Sum(Op):
    coefficients: tuple[float, ...]


@dataclass(frozen=True)
class Product(Op):
    """The product of the inputs, each raised to its exponent. That covers quotients, powers and roots."""

    exponents: tuple[float, ...]


@dataclass(frozen=True)
class MultiplyAdd(Op):
    """a + factor * b * c"""

    factor: float


@dataclass(frozen=True)
class Function(Op):
    """A nonlinear function of its first input: one of those in `expression.py`, or "other".

    Its further arguments are `parameters`. PReLU is a "leaky_relu" whose slope is a second input instead.
    """

    name: str
    parameters: tuple[float, ...] = ()


@dataclass(frozen=True)
class Cast(Op):
    """A conversion to the dtype of the output."""


@dataclass(frozen=True)
class RaiseFinite(Op):
    """max(x, floor), except that minus infinity stays. It makes an attention mask fit in half precision."""

    floor: float


# Reductions and pools.


@dataclass(frozen=True)
class Reduce(Op):
    """A reduction over `axes`, with one output for each statistic. "pick" selects a single position."""

    statistics: tuple[
        Literal["mean", "sum", "max", "pick", "variance", "deviation", "sum_of_squares", "length"]
        | Literal["absolute_sum", "other"],
        ...,
    ]
    axes: tuple[int, ...]
    correction: float = 0.0
    """Bessel's correction: a variance divides by the number of elements minus this."""
    picked: tuple[int, ...] = ()
    """The position that each "pick" takes, where that is known."""


@dataclass(frozen=True)
class Pool(Op):
    """A pool, pad, resize or crop: each output element comes from input elements along `axes`.

    `takes` says how: as an "average" whose weights sum to 1, as one that also includes "zeros", or as a
    "max".
    """

    axes: tuple[int, ...]
    takes: Literal["average", "zeros", "max"]
    pad_mode: PadMode | None = None
    """The mode, if the op only pads. `pads` then holds the amounts before and after each axis."""
    pads: tuple[tuple[int, int], ...] = ()
    copies: bool = False
    """True if each output element is a copy of an input element, or a zero."""


# Layout changes.


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in the same order, in the shape of the output.

    Every kind of copy is a `Reshape` too.
    """


@dataclass(frozen=True)
class Expand(Op):
    """A broadcast to the shape of the output."""


@dataclass(frozen=True)
class Transpose(Op):
    order: tuple[int, ...]


@dataclass(frozen=True)
class Concat(Op):
    """A concatenation of all inputs along `axis`."""

    axis: int


@dataclass(frozen=True)
class Stack(Op):
    """A join of all inputs along a new axis."""

    axis: int


@dataclass(frozen=True)
class Split(Op):
    """A split, slice or constant gather: each output takes the given positions along `axis`."""

    axis: int
    positions: tuple[Sequence[int], ...] | None
    """The positions for each output. None means consecutive pieces of run-time sizes that cover the input."""


@dataclass(frozen=True)
class PixelShuffle(Op):
    """Depth-to-space by `block`, or its inverse. The channels are the third axis from the end."""

    block: int
    into_space: bool
    adjacent: bool
    """True if the channels that form one block of pixels are consecutive, not interleaved."""


@dataclass(frozen=True)
class ChannelsLast(Op):
    """A conversion to the channels-last memory format. Only the layout pass creates it."""

    role: Literal["tensor", "weight", "packed weight"] = "tensor"
    """A "weight" is read only by convolutions.

    The runtime converts a "packed weight" once to its own layout.
    """


# Normalization.


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """A constant per-channel affine."""

    map: ChannelMap
    output_statistics: ChannelMap | None = None
    """The output's standard deviation and mean, as scale and shift, if stored statistics give them."""
    kind: str = "input scaling"
    """The name that users know it by, if it is one operator of the framework."""

    @staticmethod
    def batch_norm(
        mean: np.ndarray, variance: np.ndarray, eps: float, weight: np.ndarray, bias: np.ndarray, rank: int
    ) -> "Affine":
        """The affine of a batch norm in eval mode. The arrays broadcast against an input of `rank`."""
        scale = weight / np.sqrt(variance + eps)
        # A mean of 0 and a variance of 1 are not measurements: exporters write a plain affine that way.
        is_measured = np.any(mean) or np.any(variance + eps != 1)
        statistics = ChannelMap.of(weight, bias, rank) if is_measured else None
        return Affine(ChannelMap.of(scale, bias - mean * scale, rank), statistics, "batch norm")

    @property
    def typical_size(self) -> float:
        """The output's root mean square. Without stored statistics, assume that it is standardized."""
        typical = self.output_statistics or ChannelMap.identity(0)
        return float(np.sqrt(np.mean(typical.scale**2 + typical.shift**2)))

    def then(self, after: "Affine") -> "Affine":
        statistics = after.output_statistics or (
            self.output_statistics and self.output_statistics.then(after.map)
        )
        return Affine(self.map.then(after.map), statistics)


@dataclass(frozen=True)
class Norm(Op):
    """(normalize(x + pre_bias + residual) * weight + bias) * scale + shift, over any axes.

    A second output, if there is one, is the sum that it normalizes.
    """

    OPERANDS = ("x", "pre_bias", "residual", "weight", "bias", "scale", "shift")

    statistic: Literal["variance", "mean_square", "sum_of_squares"] | None
    """The statistic whose root divides the input.

    None for a per-channel affine that is to become a kernel.
    """
    axes: tuple[int, ...]
    eps: float
    eps_place: EpsilonPlace = "inside"
    groups: int | None = None
    """If set, axis 1 is among `axes`, and is cut into this many groups with statistics of their own."""
    along: tuple[int, ...] = ()
    """The axes that `pre_bias`, `weight` and `bias` run along, with one element for each position."""
    rounds_before_weight: bool = False
    float32_sum: bool = False
    keeps_dtype: bool = False
    scales_first: bool = False
    """True if the model computes x * k + (b - mean * k), as the group and instance norm operators do."""
    correction: float = 0.0
    """Bessel's correction, if the number of elements is dynamic.

    A static one is folded into weight and eps.
    """


@dataclass(frozen=True)
class ResponseNorm(Op):
    """The core of ConvNeXt V2's global response norm: the "response" of `KernelSpec`."""

    axis: int
    """The channel axis."""
    eps: float


@dataclass(frozen=True)
class Correction(Op):
    """The number sqrt(n / (n - correction)), where its input has `n` elements along `axes`."""

    axes: tuple[int, ...]
    correction: float


@dataclass(frozen=True)
class Kernel(Op):
    """A call of a generated kernel. Its inputs are `spec.operands`, and its outputs `spec.outputs`."""

    spec: KernelSpec
    site: str = ""
    """A name for this call that is the same in every compilation of a model."""


# What `legalize` lowers `Norm` and `Affine` to, besides arithmetic and layout changes.


@dataclass(frozen=True)
class StandardNorm(Op):
    """The target's own operator for the norm `form`. Layer and RMS norm run over the last `rank` axes."""

    OPERANDS = ("x", "weight", "bias")

    form: NormForm
    eps: float
    rank: int = 1
    groups: int | None = None
    """The number of groups of a group norm. None means one for each channel, counted at run time."""


@dataclass(frozen=True)
class BatchNorm(Op):
    """The framework's batch norm with running statistics. The recognizer views it as an `Affine`."""

    OPERANDS = ("x", "weight", "bias", "mean", "variance")

    eps: float


# These ops are opaque to folds, but not to rescaling and conversion. `precision/laws.py` has their laws.


@dataclass(frozen=True)
class MatMul(Opaque):
    """A product of activations: linear in its first `factors` inputs, plus any further float input."""

    factors: int = 2
    has_sums: bool = True
    """True if the op sums over an axis, which an outer or an elementwise product does not."""
    is_plain: bool = False
    """True if the op is `a @ b`, and nothing more."""


@dataclass(frozen=True)
class Rotate(Opaque):
    """Multiplies each block of the last axis by a constant matrix. Writers hide it from quantizers."""


@dataclass(frozen=True)
class Softmax(Opaque):
    """A softmax over any axis."""


@dataclass(frozen=True)
class Periodic(Opaque):
    """A cosine or a tangent. The sine is a `Function`, which kernels compute."""


@dataclass(frozen=True)
class Round(Opaque):
    """A floor, a ceiling, a rounding or a remainder."""


@dataclass(frozen=True)
class Attention(Opaque):
    """Attention. Its first inputs are queries, keys, values and a mask that is added to the scores."""

    keeps_values: bool = False
    """True if the op does more than average the values, such as return them in a cache."""


@dataclass(frozen=True)
class OtherLayer(Opaque):
    """A layer that is not linear in its input, such as a recurrent one."""


@dataclass(frozen=True)
class Body(Opaque):
    """A branch, a loop or a call of a function."""

    hides_layers: bool = False
    """True if the body holds matrix products that are not converted as a graph of their own."""


@dataclass(frozen=True)
class Gather(Opaque):
    """A lookup of slices of the first input by indices. If that input is constant, it is an embedding."""

    axis: int | None = None
    """Set if one tensor of indices takes the place of this axis."""


@dataclass(frozen=True)
class OverData(Opaque):
    """An op whose first `data` inputs must all have the same scale."""

    data: int = 1
    """The number of inputs that are data."""


@dataclass(frozen=True)
class Select(OverData):
    """An op whose output elements are copies of its data's elements: `where`, a scatter, a tile."""


@dataclass(frozen=True)
class Compare(OverData):
    """f(c * a, c * b) = f(a, b) for any positive c: comparisons, signs and the positions of extremes."""


@dataclass(frozen=True)
class Homogeneous(OverData):
    """f(c * a, c * b) = c * f(a, b) for any positive c: maxima, sorting, interpolation."""


@dataclass(frozen=True)
class Interpolate(Homogeneous):
    """An interpolation of the first input at the coordinates in the second."""


@dataclass(frozen=True)
class Accumulate(Homogeneous):
    """A sum of any number of the data's elements: a cumulative sum, or a scatter that adds."""

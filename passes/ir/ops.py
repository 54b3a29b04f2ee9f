"""The vocabulary that frontends lift their graphs into.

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
    """The names of its inputs, if they have different roles. One that is absent is None."""


@dataclass(frozen=True)
class Opaque(Op):
    """Anything else. No fold crosses it, nor any of its kinds at the end of this file."""

    reason: Reason = Reason.NO_ABSORBER
    norm: str | None = None
    """The kind of norm that it is, if it is one that no pass can work on."""
    eps: float | None = field(default=None, compare=False)
    """Set if that norm takes x, gain and bias, and adds this to its variance or mean square."""


@dataclass(frozen=True)
class Constant(Op):
    """Its output is stored in the model, no longer computed."""


@dataclass(frozen=True)
class ShapeOf(Op):
    """Reads only the shapes and types of its run-time inputs."""


# Layers with weights.


class Linear(Op):
    """A weighted linear map from one axis of channels to another."""

    OPERANDS = ("x", "weight", "bias")


@dataclass(frozen=True)
class Dense(Linear):
    """Maps one axis. The weight is (out, in), or (in, out) if `inputs_first`; the bias broadcasts."""

    inputs_first: bool = False
    reads_axis: int = -1
    """Negative. Only a Gemm that transposes its input reads another axis than it writes."""
    writes_axis: int = -1
    """-2 where the weight is the left operand of the product."""
    has_postprocessing: bool = False
    """The operator goes on to labels or probabilities, so only its input side is linear."""


@dataclass(frozen=True)
class Conv(Linear):
    """The weight is (out, in / groups, *kernel), or (in, out / groups, *kernel) if `transposed`."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...] | None
    """Zeros before and after each spatial axis; None if their number depends on run-time sizes."""
    groups: int = 1
    transposed: bool = False


@dataclass(frozen=True)
class ConvRelu(Op):
    """relu(conv(x) + bias + residual), as the one call that a runtime has for it. Only fusing makes it."""

    OPERANDS = ("x", "weight", "bias", "residual")

    conv: Conv
    site: str = ""
    """Names the call, and is the same in every compilation of a model."""


@dataclass(frozen=True)
class Dequantize(Op):
    """Integers times their scales, which are the second input. A vector of them runs along `axis`."""

    axis: int


# Elementwise arithmetic. Every input is data, and they broadcast.


@dataclass(frozen=True)
class Sum(Op):
    coefficients: tuple[float, ...]


@dataclass(frozen=True)
class Product(Op):
    """Each input raised to its exponent, multiplied: also quotients, powers and roots."""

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
    """To the dtype of its output."""


@dataclass(frozen=True)
class RaiseFinite(Op):
    """max(x, floor), except that minus infinity stays. It makes a mask fit a narrow type."""

    floor: float


# Reductions and pools.


@dataclass(frozen=True)
class Reduce(Op):
    """One statistic an output, over `axes`. "pick" takes a single position."""

    statistics: tuple[
        Literal["mean", "sum", "max", "pick", "variance", "deviation", "sum_of_squares", "length"]
        | Literal["absolute_sum", "other"],
        ...,
    ]
    axes: tuple[int, ...]
    correction: float = 0.0
    """Bessel's correction: a variance divides by the number of elements less this."""
    picked: tuple[int, ...] = ()
    """The position that each "pick" takes, where that is known."""


@dataclass(frozen=True)
class Pool(Op):
    """Each element of each output comes from elements along `axes`: pools, pads, resizes and crops.

    It is an "average" of them with weights that sum to 1, one that also takes in "zeros", or their "max".
    """

    axes: tuple[int, ...]
    takes: Literal["average", "zeros", "max"]
    pad_mode: PadMode | None = None
    """Set if it only pads, by `pads`: so many elements before and after each axis of its input."""
    pads: tuple[tuple[int, int], ...] = ()
    copies: bool = False
    """Set if each element is just one of its input's, or a zero."""


# Layout changes.


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in the same order, in the shape of its output. Also every kind of copy."""


@dataclass(frozen=True)
class Expand(Op):
    """Broadcasts to the shape of its output."""


@dataclass(frozen=True)
class Transpose(Op):
    order: tuple[int, ...]


@dataclass(frozen=True)
class Concat(Op):
    """Every input is data."""

    axis: int


@dataclass(frozen=True)
class Stack(Op):
    """Joins its inputs along a new axis. Every input is data."""

    axis: int


@dataclass(frozen=True)
class Split(Op):
    """Each output takes the given positions along `axis`; a slice or a gather has one output."""

    axis: int
    positions: tuple[Sequence[int], ...] | None
    """None: the outputs are consecutive pieces of run-time sizes that cover the input."""


@dataclass(frozen=True)
class PixelShuffle(Op):
    """Moves `block` channels into space, or out of it. Channels are the third axis from the end."""

    block: int
    into_space: bool
    adjacent: bool
    """The channels that share a pixel's neighbourhood are next to each other, rather than interleaved."""


@dataclass(frozen=True)
class ChannelsLast(Op):
    """The same tensor with axis 1 innermost in memory. Only the layout pass makes it."""

    role: Literal["tensor", "weight", "packed weight"] = "tensor"
    """Only convolutions read a weight. The runtime puts a packed one in a layout of its own, once."""


# Normalization.


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """A constant per-channel affine."""

    map: ChannelMap
    output_statistics: ChannelMap | None = None
    """The output's deviation and mean, as scale and shift, where stored statistics tell them."""
    kind: str = "input scaling"
    """What users call it, if it is one operator of the framework."""

    @staticmethod
    def batch_norm(
        mean: np.ndarray, variance: np.ndarray, eps: float, gain: np.ndarray, bias: np.ndarray, rank: int
    ) -> "Affine":
        """From statistics that broadcast against the input."""
        scale = gain / np.sqrt(variance + eps)
        # A mean of 0 and a deviation of 1 were never measured: that is how a plain affine is written.
        is_measured = np.any(mean) or np.any(variance + eps != 1)
        statistics = ChannelMap.of(gain, bias, rank) if is_measured else None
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
    """(normalize(x + pre_bias + residual) * gain + bias) * scale + shift, as in `KernelSpec`, over any axes.

    A second output, if there is one, is the sum that it normalizes.
    """

    OPERANDS = ("x", "pre_bias", "residual", "gain", "bias", "scale", "shift")

    statistic: Literal["variance", "mean_square", "sum_of_squares"] | None
    """None for a per-channel affine that is to become a kernel."""
    axes: tuple[int, ...]
    eps: float
    eps_place: EpsilonPlace = "inside"
    groups: int | None = None
    """If set, axis 1 is among `axes`, and is cut into this many groups with statistics of their own."""
    along: tuple[int, ...] = ()
    """The axes that `pre_bias`, `gain` and `bias` run along, with one element for each position."""
    rounds_before_gain: bool = False
    wide_sum: bool = False
    keeps_dtype: bool = False
    scales_first: bool = False
    """The source computes x * k + (b - mean * k), as the operators for group and instance norm do."""
    correction: float = 0.0
    """Bessel's correction, if the number of elements is dynamic. A static one is in gain and epsilon."""


@dataclass(frozen=True)
class ResponseNorm(Op):
    """The core of ConvNeXt V2's global response norm: the "response" of `KernelSpec`."""

    axis: int
    """That of the channels."""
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
    """Names the call, and is the same in every compilation of a model."""


# What `legalize` lowers `Norm` and `Affine` to, besides arithmetic and layout changes.


@dataclass(frozen=True)
class StandardNorm(Op):
    """The target's operator of that form. Layer and RMS norm run over the last `rank` axes."""

    OPERANDS = ("x", "gain", "bias")

    form: NormForm
    eps: float
    rank: int = 1
    groups: int | None = None
    """Of a group norm. None: as many as there are channels at run time."""


@dataclass(frozen=True)
class BatchNorm(Op):
    """The framework's operator, with stored statistics. Recognition sees it as an `Affine`."""

    OPERANDS = ("x", "gain", "bias", "mean", "variance")

    eps: float


# Opaque to folds, but not to rescaling and conversion. `precision/laws.py` has the law of each.


@dataclass(frozen=True)
class MatMul(Opaque):
    """Linear in each of its first inputs, plus any further float input: a product of two activations."""

    factors: int = 2
    has_sums: bool = True
    """False for an outer or an elementwise product."""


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
    """Its first inputs are queries, keys, values and a mask that is added to the scores."""

    keeps_values: bool = False
    """Set if it does more with the values than average them, such as give them back in a cache."""


@dataclass(frozen=True)
class OtherLayer(Opaque):
    """A layer that is not linear in its input, such as a recurrent one."""


@dataclass(frozen=True)
class Body(Opaque):
    """A branch, a loop or a call of a function."""

    hides_layers: bool = False
    """Whether it holds matrix products that are not converted as a graph of their own."""


@dataclass(frozen=True)
class Gather(Opaque):
    """Takes slices of its first input by indices. Where that input is constant, it is an embedding."""


@dataclass(frozen=True)
class OverData(Opaque):
    """An op whose first inputs are data of one scale."""

    data: int = 1
    """How many inputs that are."""


@dataclass(frozen=True)
class Select(OverData):
    """Each element of its outputs is one of its data: `where`, a scatter, a tile."""


@dataclass(frozen=True)
class Compare(OverData):
    """f(c * a, c * b) = f(a, b) for any positive c: comparisons, signs and the positions of extremes."""


@dataclass(frozen=True)
class Homogeneous(OverData):
    """f(c * a, c * b) = c * f(a, b) for any positive c: maxima, sorting, interpolation."""


@dataclass(frozen=True)
class Interpolate(Homogeneous):
    """Interpolates its first input at the coordinates in its second."""


@dataclass(frozen=True)
class Accumulate(Homogeneous):
    """Adds up any number of its data's elements: a running sum, or a scatter that adds."""

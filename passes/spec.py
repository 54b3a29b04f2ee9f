"""What a fused kernel computes: the contract between the passes, the kernels and the runtimes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from normfuse.passes import expression

Kind = Literal["layer", "rms", "l2", "group", "response", "affine"]
EpsilonPlace = Literal["inside", "outside", "floor", "none"]
PadMode = Literal["zeros", "reflect", "edge"]

PARAMETERS = ("weight", "bias", "pre_bias", "factor", "offset")
"""The names of per-channel operands. Any name may end in a number."""
TENSORS = ("residual", "gate", "scale", "shift", "table")
"""The names of operands that broadcast.

A table is a rotary cos or sin, and may repeat over batch and heads.
"""
EXCHANGES = ("swapped", "swapped_pairs")
"""The names of `norm` as a rotary embedding reorders it: with its halves, or each pair, swapped."""
RESULTS = ("before", "norm", *EXCHANGES)
"""What an `after` expression may read besides operands."""
NEXT = "next_"
"""The prefix of the operand and output names that belong to a spec's `then`."""
MOST_OPERANDS, MOST_OUTPUTS = 12, 4


def stem(name: str) -> str:
    return name.removeprefix(NEXT).rstrip("0123456789")


def exchanges(channels: int) -> dict[str, list[int]]:
    """For each of the `EXCHANGES`, the channel of `norm` that moves to each position of a row."""
    halves = [(channel + channels // 2) % channels for channel in range(channels)]
    return dict(zip(EXCHANGES, (halves, [channel ^ 1 for channel in range(channels)]), strict=True))


@dataclass(frozen=True)
class KernelSpec:
    """One kernel, for any number of rows and any spatial extent: a reduction between elementwise expressions.

        before  = an expression of x and other operands
        norm    = normalize(before) * weight + bias
        outputs = one expression each, of norm, before and operands

    | kind     | normalize(v)                | statistics run over                                 |
    |----------|-----------------------------|-----------------------------------------------------|
    | layer    | (v - mean) / root(variance) | the channels                                        |
    | rms      | v / root(mean of squares)   | the channels                                        |
    | l2       | v / root(sum of squares)    | the channels                                        |
    | group    | (v - mean) / root(variance) | a group's channels, and every other axis but axis 0 |
    | response | v * g / (mean of g + eps)   | g is a channel's length over all axes but axis 0    |
    | affine   | v                           |                                                     |

    Instance norm is `group` with one channel a group, and `response` has as many `groups` too.
    By `eps_place`, root(s) is sqrt(s + eps) "inside",
    sqrt(s) + eps "outside" or max(sqrt(s), eps) "floor"; with "none" it is sqrt(s), and s = 0 gives zeros.

    All operands broadcast with each other, and every output has the resulting shape, whose rank is that of
    `before`. Each step of `before` rounds to `dtype` unless `float32_sum` is set; an output is rounded once.
    """

    kind: Kind
    channels: int
    axis: int = -1
    """The channel axis: 1 is axis 1 of (N, C, ...), and -k is the last k axes taken together."""
    groups: int = 1
    dtype: str = "float32"
    eps: float = 0.0
    eps_place: EpsilonPlace = "inside"
    before: str = "x"
    after: tuple[str, ...] = ("norm",)
    """One expression for each output.

    If the channels are the last axis, they may read one of the `EXCHANGES`.
    """
    weight: bool = False
    bias: bool = False
    float32_parameters: bool = False
    """True if `weight` and `bias` are float32 although `dtype` is half precision."""
    float32_tables: bool = False
    """True if the rotary tables are float32 although `dtype` is half precision."""
    rounds_before_weight: bool = False
    """True if the model rounds normalize(before) to `dtype` before it applies the weight."""
    float32_sum: bool = False
    """True if `before` stays in float32, as in SkipLayerNormalization or a chain of float16 steps."""
    keeps_dtype: bool = False
    """True if the model's norm keeps its input's dtype under CUDA autocast, where most norms give float32."""
    schedule: int = 0
    """The index of the GPU schedule to run. It changes only the speed and the order of summation."""
    pads: tuple[tuple[int, int], ...] = ()
    """The padding of the first output, a feature map, before and after each of its last one or two axes."""
    pad_mode: PadMode = "zeros"
    then: "KernelSpec | None" = None
    """A second norm of the same rows, whose `before` is just the first output."""

    @cached_property
    def before_operands(self) -> tuple[str, ...]:
        names = expression.operands(expression.parse(self.before))
        return ("x", *(name for name in names if name != "x"))

    @cached_property
    def own_operands(self) -> tuple[str, ...]:
        """The names of the operands of this norm, without those of `then`."""
        later = (
            name for name in expression.operands(*map(expression.parse, self.after)) if name not in RESULTS
        )
        return tuple(
            dict.fromkeys([*self.before_operands, *["weight"] * self.weight, *["bias"] * self.bias, *later])
        )

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of the kernel's inputs, in the order it takes them."""
        return (*self.own_operands, *(NEXT + name for name in (self.then.operands[1:] if self.then else ())))

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands if stem(name) in PARAMETERS)

    @cached_property
    def tensors(self) -> tuple[str, ...]:
        """The operands that broadcast, besides `x`."""
        return tuple(name for name in self.operands if stem(name) in TENSORS)

    @cached_property
    def tables(self) -> tuple[str, ...]:
        return tuple(name for name in self.operands if stem(name) == "table")

    @cached_property
    def own_outputs(self) -> tuple[str, ...]:
        return tuple(f"y{index or ''}" for index in range(len(self.after)))

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return (*self.own_outputs, *(NEXT + name for name in (self.then.outputs if self.then else ())))

    @cached_property
    def functions(self) -> tuple[str, ...]:
        """The functions that `before` and `after` apply, in order, without those of `then`."""
        texts = (self.before, *self.after)
        return tuple({name: None for text in texts for name in expression.functions(expression.parse(text))})

    @cached_property
    def exchange(self) -> str | None:
        """The one of the `EXCHANGES` that the outputs read, or None."""
        read = expression.operands(*map(expression.parse, self.after))
        return next((name for name in EXCHANGES if name in read), None)

    @property
    def swaps(self) -> bool:
        """True if the kernel swaps the two halves of each row."""
        return self.exchange == "swapped"

    @property
    def is_by_rows(self) -> bool:
        """True if each row along the last axis is computed independently of the others."""
        return self.kind in ("layer", "rms", "l2", "affine") and self.axis == -1

    @property
    def is_row_norm(self) -> bool:
        return self.is_by_rows and self.kind != "affine"

    @property
    def needs_rows(self) -> bool:
        """True if the kernel needs the channels innermost in memory."""
        return self.exchange is not None or self.then is not None

    def normalizes(self, output: int) -> bool:
        """True if the output with this index depends on the norm, and not only on `before`."""
        return not {"norm", *EXCHANGES}.isdisjoint(expression.operands(expression.parse(self.after[output])))

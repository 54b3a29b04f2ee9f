"""What a fused kernel computes: the contract between the passes, the kernels and the runtimes."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["layer", "rms", "l2", "group", "affine"]
EpsilonPlace = Literal["inside", "outside", "floor", "none"]
ActivationName = Literal["relu", "silu", "gelu", "gelu_tanh"]
Role = Literal["input", "addend", "parameter", "modulation"]

ROLES: dict[str, Role] = {
    "x": "input",
    "pre_bias": "parameter",
    "residual": "addend",
    "gain": "parameter",
    "bias": "parameter",
    "scale": "modulation",
    "shift": "modulation",
}
"""A norm's operands, in order. A parameter holds one element a channel; the others broadcast."""
OPERANDS = tuple(ROLES)


def operands_in(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, role in ROLES.items() if role in roles)


@dataclass(frozen=True)
class KernelSpec:
    """One kernel, for any number of rows and any spatial extent.

        sum = (x + pre_bias) + residual
        y   = activation((normalize(sum) * gain + bias) * scale + shift)

    | kind   | normalize(v)                    | statistics run over                                |
    |--------|---------------------------------|----------------------------------------------------|
    | layer  | (v - mean) / root(variance)     | the channels                                       |
    | rms    | v / root(mean of squares)       | the channels                                       |
    | l2     | v / root(sum of squares)        | the channels                                       |
    | group  | (v - mean) / root(variance)     | a group's channels, and every other axis but axis 0 |
    | affine | v                               |                                                    |

    Instance norm is `group` with one channel a group. By `eps_place`, root(s) is sqrt(s + eps) "inside",
    sqrt(s) + eps "outside" or max(sqrt(s), eps) "floor"; with "none" it is sqrt(s), and s = 0 gives zeros.

    `pre_bias`, `gain` and `bias` hold one element a channel. `residual` broadcasts with `x`; `scale` and
    `shift` broadcast to the sum. Both additions of the sum round to `dtype`, unless `wide_sum` is set.
    """

    kind: Kind
    channels: int
    axis: int = -1
    """Where the channels are: 1 is axis 1 of (N, C, ...), and -k is the last k axes taken together."""
    groups: int = 1
    dtype: str = "float32"
    eps: float = 0.0
    eps_place: EpsilonPlace = "inside"
    pre_bias: bool = False
    residual: bool = False
    gives_sum: bool = False
    """The kernel returns (y, sum) instead of y."""
    gain: bool = False
    bias: bool = False
    wide_parameters: bool = False
    """`gain` and `bias` are float32 although `dtype` is narrower."""
    rounds_before_gain: bool = False
    """The source rounds normalize(sum) to `dtype` before it applies the gain."""
    scale: bool = False
    shift: bool = False
    activation: ActivationName | None = None
    wide_sum: bool = False
    """The norm reads the sum in float32, as ONNX Runtime's SkipLayerNormalization does."""
    keeps_dtype: bool = False
    """Under a GPU's autocast the source gives the dtype that it reads, where most norms give float32."""
    schedule: int = 0
    """Which of a GPU's candidate schedules runs. It changes the speed and the order of sums, and no more."""

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the kernel's inputs, in the order it takes them."""
        return tuple(name for name in OPERANDS if name == "x" or getattr(self, name))

"""What happened to each norm, and why one stayed."""

from dataclasses import dataclass
from enum import StrEnum


class Outcome(StrEnum):
    FOLDED = "folded"
    BAKED = "baked"
    FUSED = "fused"
    KEPT = "kept"


class Reason(StrEnum):
    """Why a rule declined. The values are stable: reports store them."""

    advice: str

    def __new__(cls, code: str, advice: str = "") -> "Reason":
        member = str.__new__(cls, code)
        member._value_ = code
        member.advice = advice
        return member

    NO_ABSORBER = "no-absorber", "Nothing to do: it cannot move exactly into any layer with weights."
    NONLINEAR = "nonlinear", "Nothing to do: the activation does not commute with the norm."
    NEGATIVE_SCALE = "negative-scale", "Nothing to do: only a positive scale commutes with a maximum."
    ZERO_PADDING = "zero-padding", "Only a layer with no padding, or reflect or edge padding, takes a shift."
    OTHER_AXIS = "other-axis", "Nothing to do: its channels do not line up with those of a layer."
    READ_ELSEWHERE = "read-elsewhere", "Remove the other reader or output if it is not needed."
    SHARED_WEIGHT = "shared-weight", "Give the layer a weight of its own if the model may grow."
    NOT_CONSTANT = (
        "not-constant",
        "Pass --freeze-initializers if ONNX inputs hold the weights, or else export them as constants.",
    )
    QUANTIZED = "quantized", "Optimize the model before quantizing it."
    BATCH_STATISTICS = "batch-statistics", "Export in eval mode, with running statistics."
    UNKNOWN_SHAPE = "unknown-shape", "Declare the shapes of the model's inputs."
    PRECISION = "precision", "Nothing to do: in this type the rewrite would lose accuracy."
    READY_FOR = (
        "ready-for",
        "Without --ready-for or --dtype it folds. "
        "A fold into the layer before it suits per-channel quantization.",
    )
    RAW_FEATURES = "raw-features", "If the model will stay in float32, --ready-for float32 folds it."
    MISMATCH = "mismatch", "Export the model again: it cannot run with parameters of these sizes."
    TOO_FAR = "too-far", "Nothing to do: the layers that could absorb it are too far away."
    LOOK_ALIKE = "look-alike", "Check the formula if a standard norm was meant."
    OPSET = "opset", "Convert the model with --opset."
    AVOIDED = "avoided", "Nothing to do: --avoid names its operator."
    ALREADY_FUSED = "already-fused", "With the cpu or cuda target, a plain norm also takes in its neighbours."
    NO_OPERATOR = "no-operator", "Use the cpu or cuda target to fuse it into a kernel."
    NO_KERNEL = "no-kernel", "Nothing to do: no kernel covers this form."
    KERNEL_FAILED = "kernel-failed", "Run `normfuse doctor`, which names what this machine lacks."
    SLOWER = "slower", "Nothing to do: the rewrite would not save time."
    SKIPPED = "skipped", "Remove it from the skip list."
    NOT_CAPTURED = "not-captured", "Move it into code that torch.export traces as one plain graph."
    FAILED_CHECK = "failed-check", "Please report this model: a rewrite did not pass verification."


class Float32Reason(StrEnum):
    """Why an operator stays float32, the gravest reason first. The values are stable: reports store them."""

    detail: str

    def __new__(cls, code: str, detail: str = "") -> "Float32Reason":
        member = str.__new__(cls, code)
        member._value_ = code
        member.detail = detail
        return member

    BUDGET = "budget", "its rounding would break the error budget"
    RANGE = "range", "no power of two brings its values into range"
    BOUND = "bound", "it holds float32's largest or lowest number, and no softmax follows"
    OUTPUT = "output", "the multiplication after it gives an output that is too large for float16"
    MASK = "mask", "it may hold a mask's large number, and does more than add it to scores"
    SUM = "sum", "it holds a sum that grows with the length of the input"
    POSITION = "position", "it holds a phase, a coordinate or an index"
    SIZE = "size", "the size of a tensor is rounded from its result"
    UNMEASURED = "unmeasured", "its values could not be measured"
    BODY = "body", "it has a body, which takes and gives float32"
    UNSUPPORTED = "unsupported", "the operator is not known to take the type"
    SKIPPED = "skipped", "it is on the skip list"
    STATISTICS = "statistics", "it holds the statistics or the epsilon of a norm"
    OWN_CODE = "own-code", "the model's own code computes it in float32"
    INTERFACE = "interface", "it passes an input on to an output, as for a cache"
    PREPARATION = "preparation", "it prepares inputs, positions or masks, before any layer"


@dataclass(frozen=True)
class Remark:
    """What happened to one norm."""

    name: str
    """The layer's name in the user's model."""
    kind: str
    """The kind of norm, such as "batch norm", "layer norm", "weight norm" or "input scaling"."""
    outcome: Outcome
    detail: str
    """What was done or what stood in the way, such as "into conv1"."""
    reason: Reason | None = None
    blocker: str | None = None
    """The name of the node that keeps the norm in place."""

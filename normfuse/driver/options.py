"""The options of `optimize`, which documents them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.verification import Gates

TARGETS = ("portable", "cpu", "cuda")
LATER_STEPS = ("float16", "int8", "float32")
DTYPES = ("float16", "bfloat16", "int8")


@dataclass(frozen=True)
class Options:
    target: str | None = None
    opset: int | None = None
    freeze_initializers: bool = False
    ready_for: str | None = None
    skip: str | Iterable[str] = ()
    verify: bool = True
    shapes: Mapping[str, Sequence[int]] | None = None
    trust: bool = False
    dtype: str | None = None
    gates: Gates = field(default_factory=Gates)
    tokenizer: str | os.PathLike[str] | None = None
    avoid: str | Iterable[str] = ()
    is_rescaled: bool = False
    """Internal: set once a module's own layers are rescaled, so that `ready_for` only declines rewrites."""

    @classmethod
    def of(cls, **options: Any) -> "Options":
        """Build the options from the keyword arguments of `optimize`."""
        gates = {name: options.pop(name) for name in Gates.__dataclass_fields__ if name in options}
        return cls(**options, gates=Gates(**gates))

    def __post_init__(self) -> None:
        for name in ("dtype", "ready_for"):  # `torch.float16` stands for its name.
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(given).removeprefix("torch."))
        if self.target not in (None, *TARGETS):
            raise NormfuseError(f"There is no target {self.target!r}, so choose one of {', '.join(TARGETS)}.")
        if self.ready_for not in (None, *LATER_STEPS):
            raise NormfuseError(
                f"A model cannot be made ready for {self.ready_for!r}, so choose {', '.join(LATER_STEPS)}."
            )
        if self.dtype not in (None, *DTYPES):
            raise NormfuseError(
                f"A model cannot be converted to {self.dtype!r}, so choose {' or '.join(map(repr, DTYPES))}."
            )
        if self.avoided and self.target not in (None, "portable"):
            raise NormfuseError(
                "--avoid is for a runtime with standard operators alone, so use --target portable."
            )
        if self.dtype == "int8" and self.target not in (None, "portable"):
            raise NormfuseError(
                "The quantizer takes standard operators, so leave out --target, and optimize the result."
            )
        if self.dtype and self.ready_for not in (None, self.dtype):
            raise NormfuseError(
                f"--ready-for keeps the types and --dtype {self.dtype} changes them, so give only one."
            )

    @property
    def is_for_half(self) -> bool:
        """Whether the model is still to be rescaled or converted."""
        is_wanted = not self.is_for_int8 and (self.dtype is not None or self.ready_for == "float16")
        return is_wanted and not self.is_rescaled

    @property
    def is_for_int8(self) -> bool:
        return "int8" in (self.dtype, self.ready_for)

    @cached_property
    def globs(self) -> list[str]:
        return [self.skip] if isinstance(self.skip, str) else list(self.skip)

    @cached_property
    def avoided(self) -> list[str]:
        given = [self.avoid] if isinstance(self.avoid, str) else self.avoid
        return [name for each in given for name in each.replace(",", " ").split()]

    def to_dict(self) -> dict[str, Any]:
        """The options as plain data, in the form that a JSON report stores."""
        shapes = self.shapes and {name: list(map(int, shape)) for name, shape in self.shapes.items()}
        names = (name for name in self.__dataclass_fields__ if name not in ("gates", "is_rescaled"))
        stated = {name: getattr(self, name) for name in names}
        return (
            stated
            | {
                "skip": self.globs,
                "avoid": self.avoided,
                "shapes": shapes,
                "tokenizer": self.tokenizer and os.fspath(self.tokenizer),
            }
            | self.gates.to_dict()
        )

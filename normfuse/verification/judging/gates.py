"""The limits that a user sets on how far two models may differ."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.verification.judging.tolerance import Tolerance

MaxError = float | Mapping[str, float] | None
"""A fraction of an output's spread, or one for each output by name, with "*" for the others."""

OTHER_OUTPUTS = "*"
_DEFAULT_MAX_ERROR = 0.01
# Bfloat16 has three bits fewer than float16, so hardly any model stays within 1% in it.
_DEFAULT_FOR_BFLOAT16 = 0.05


@dataclass(frozen=True)
class Gates:
    """The limits of a check. `normfuse.verification.verify` documents each field."""

    max_error: MaxError = None
    min_cosine: float | None = None
    min_top1: float | None = None
    rtol: float | None = None
    atol: float | None = None
    only_inputs: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(each, Real) and 0 <= each <= 1 for each in self._max_errors.values()):
            raise NormfuseError(
                "--max-error is a fraction, so give a number from 0 to 1, such as 0.02 for 2%."
            )
        if not all(0 <= gate <= 1 for gate in (self.min_cosine, self.min_top1) if gate is not None):
            raise NormfuseError("--min-cosine and --min-top1 are fractions, so give numbers from 0 to 1.")
        if not all(0 <= value < math.inf for value in (self.rtol or 0.0, self.atol or 0.0)):
            raise NormfuseError(
                "A tolerance is negative or not finite, so give --rtol and --atol of 0 or more."
            )

    @property
    def tolerance(self) -> Tolerance | None:
        if self.rtol is None and self.atol is None:
            return None
        return Tolerance(self.rtol or 0.0, self.atol or 0.0)

    @property
    def allows_loss(self) -> bool:
        """True if the user has said how much may be lost, which makes any pair a lossy one."""
        return bool(self._max_errors) or self.min_cosine is not None or self.min_top1 is not None

    @property
    def judges_only_outputs(self) -> bool:
        """True if regions, thresholds and weights do not count."""
        return self.only_inputs or self.tolerance is not None

    @property
    def largest_max_error(self) -> float | None:
        return max(self._max_errors.values(), default=None)

    def stated_budget(self, output: str) -> float | None:
        """The user's budget for an output, if any. A module's "output/logits" may be named as "logits"."""
        names = (output, output.removeprefix("output/"), OTHER_OUTPUTS)
        return next((self._max_errors[name] for name in names if name in self._max_errors), None)

    def budget(self, output: str, precision: str | None) -> float:
        if (stated := self.stated_budget(output)) is not None:
            return stated
        return _DEFAULT_FOR_BFLOAT16 if precision == "bfloat16" else _DEFAULT_MAX_ERROR

    def check_names(self, outputs: Collection[str]) -> None:
        known = {OTHER_OUTPUTS, *outputs, *(name.removeprefix("output/") for name in outputs)}
        if unknown := [name for name in self._max_errors if name not in known]:
            raise NormfuseError(
                f"The model has no output {unknown[0]!r}, so give --max-error for some of {list(outputs)}."
            )

    def for_inner_graphs(self) -> "Gates":
        """The gates for a part of a module, whose outputs have other names than the module's."""
        return replace(self, max_error=self.largest_max_error, only_inputs=False)

    def to_dict(self) -> dict[str, Any]:
        """The gates as plain data, for a report or a saved module."""
        by_name = {name: float(each) for name, each in self._max_errors.items()}
        return vars(self) | {
            "max_error": by_name if isinstance(self.max_error, Mapping) else by_name.get(OTHER_OUTPUTS)
        }

    @property
    def _max_errors(self) -> Mapping[str, float]:
        if isinstance(self.max_error, Mapping):
            return self.max_error
        return {} if self.max_error is None else {OTHER_OUTPUTS: self.max_error}

"""Where two versions of a graph differ, as regions that can be checked on their own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Port:
    """A value that has the same name and meaning before and after the passes."""

    name: str
    dtype: str | None
    shape: tuple[int | str, ...] | None
    """Equal strings are equal run-time sizes. None is an unknown rank."""


@dataclass(frozen=True)
class Region:
    """In both graphs, `outputs` are computed from `inputs` and constants alone, and should be equal."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    rewrites: tuple[str, ...]
    """The keys of the rewrites that made the difference."""

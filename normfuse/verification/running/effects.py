"""What a call does besides returning: writing to its inputs, and changing the model's state.

A runner lists such effects among the outputs, but only those that happen.
"""

from collections.abc import Iterable

from normfuse.verification.arrays import Arrays
from normfuse.verification.inputs.signature import Inputs

OVERWRITTEN_INPUT = "after the call, input "
"""The prefix of an effect's name, which the input's position follows."""
SECOND_CALL = "in a second call, "
"""The prefix of an effect's name, which the output's name follows."""
CHANGED_BUFFER = "after the call, buffer "


def is_effect(name: str) -> bool:
    return name.startswith((OVERWRITTEN_INPUT, SECOND_CALL, CHANGED_BUFFER))


def comparable_effects(first: Arrays, second: Arrays) -> list[str]:
    """The names of the effects to compare, without buffers that only one model has.

    Such a buffer may be a cache. If it matters, the second call shows it.
    """
    names = filter(is_effect, first | second)
    return [
        name for name in names if not name.startswith(CHANGED_BUFFER) or (name in first and name in second)
    ]


def unmatched_state(first: frozenset[str], second: frozenset[str]) -> str | None:
    """A reason for doubt if one model updates more buffers and attributes on every call, or else None."""
    if len(first) == len(second):
        return None
    which, names = ("first", first - second) if len(first) > len(second) else ("second", second - first)
    return (
        f"Only the {which} model changes {min(names)!r} on every call, which may show in later calls, "
        "so update it in both models or in neither."
    )


def with_effects(outputs: Arrays, effects: Iterable[str], inputs: Inputs) -> Arrays:
    """The outputs with just these effects. Where one did not happen, the unchanged value stands for it."""
    unchanged = {f"{OVERWRITTEN_INPUT}{position}": value for position, value in enumerate(inputs.values())}
    unchanged |= {SECOND_CALL + name: array for name, array in outputs.items()}
    known = unchanged | outputs
    returned = {name: array for name, array in outputs.items() if not is_effect(name)}
    return returned | {name: known[name] for name in effects if name in known}

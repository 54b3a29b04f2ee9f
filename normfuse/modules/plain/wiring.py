"""Which module takes the output of which, and what else may see them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS = (*CONVS, nn.Linear)


def is_batch_norm(module: nn.Module) -> bool:
    return "batchnorm" in type(module).__name__.lower() or (
        hasattr(module, "running_var") and "instancenorm" not in type(module).__name__.lower()
    )


def is_layer_or_norm(module: nn.Module) -> bool:
    return isinstance(module, LAYERS) or is_batch_norm(module)


@dataclass
class Wiring:
    """The dataflow between modules, by name. None is a reader or source other than a plain module call."""

    readers: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    sources: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    observed: dict[str, str] = field(default_factory=dict)
    """Why a module's input or output may be seen apart from its calls."""
    exposed: dict[str, str] = field(default_factory=dict)
    """Why a module's weights may be used apart from its calls."""
    ranks: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The ranks of the inputs that each module gets in the example."""
    counts: Counter[str] = field(default_factory=Counter)

    def pairs(self) -> Iterator[tuple[str, str]]:
        for first, readers in self.readers.items():
            second, *others = readers
            if second is None or others or self.sources[second] != {first}:
                continue
            if not self.why_seen(first, second) and self.counts[first] == self.counts[second]:
                yield first, second

    def why_seen(self, *names: str | None) -> str | None:
        reasons = self.observed | self.exposed
        return next((reasons[name] for name in names if name in reasons), None)

"""The conditions on input sizes under which a traced graph is valid."""

from collections.abc import Iterator, Sequence

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

from normfuse.frontends.torch.symbols import Entangled


def conditions(fakes: Sequence[torch.Tensor]) -> tuple[str, ...]:
    """What tracing assumed of these inputs, in the form of `Interface.conditions`."""
    axes: dict[sympy.Symbol, str] = {}
    equalities: list[tuple[str, sympy.Expr]] = []
    env: ShapeEnv | None = None
    for index, fake in enumerate(fakes):
        for axis, size in enumerate(fake.shape):
            if isinstance(size, torch.SymInt):
                env, size = size.node.shape_env, size.node.expr
            if isinstance(size, sympy.Symbol) and size not in axes:
                axes[size] = f"{{{index}}}[{axis}]"
            else:
                equalities.append((f"{{{index}}}[{axis}]", sympy.sympify(size)))
    spell = _Printer(axes).doprint
    facts = [f"{axis} == {spell(size)}" for axis, size in equalities]
    if env is not None:
        facts += [*_bounds(env, axes), *map(spell, _guards(env))]
    return tuple(dict.fromkeys(facts))


def _bounds(env: ShapeEnv, axes: dict[sympy.Symbol, str]) -> Iterator[str]:
    for symbol, axis in axes.items():
        bounds = env.var_to_range[symbol]
        if bounds.lower > 0:
            yield f"{axis} >= {bounds.lower}"
        if isinstance(bounds.upper, sympy.Integer):
            yield f"{axis} <= {bounds.upper}"


def _guards(env: ShapeEnv) -> Iterator[sympy.Basic]:
    """Those that the bounds do not already imply."""
    for guard in dict.fromkeys(env.replace(guard.expr) for guard in env.guards):
        if guard is not sympy.true and bound_sympy(guard, env.var_to_range).lower is not sympy.true:
            yield guard


class _Printer(PythonPrinter):
    def __init__(self, axes: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self.axes = axes

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        if symbol not in self.axes:
            raise Entangled("it branches on how a tensor lies in memory")
        return self.axes[symbol]

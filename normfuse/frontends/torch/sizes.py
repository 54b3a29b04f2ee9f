"""The conditions on input sizes under which a traced graph is valid."""

from collections.abc import Sequence

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.printers import PythonPrinter


def conditions(tensors: Sequence[torch.Tensor]) -> tuple[str, ...]:
    """What tracing assumed of these fake inputs, in the form of `Interface.conditions`."""
    axes: dict[sympy.Symbol, str] = {}
    facts: list[sympy.Basic] = []
    env: ShapeEnv | None = None
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            symbol = sympy.Symbol(f"{{{index}}}[{axis}]", integer=True, nonnegative=True)
            if isinstance(size, torch.SymInt):
                env, size = size.node.shape_env, size.node._expr
            if isinstance(size, sympy.Symbol) and size not in axes:
                axes[size] = symbol
            else:
                facts.append(sympy.Eq(symbol, size, evaluate=False))
    if env is not None:
        facts += [sympy.Eq(old, new, evaluate=False) for old, new in env.replacements.items() if old in axes]
        facts += [guard.expr for guard in env.guards]
    printed = (PythonPrinter().doprint(fact.xreplace(axes)) for fact in facts)
    return tuple(dict.fromkeys(text for text in printed if text != "True"))

"""Elementwise expressions, as text in Python's syntax: `residual + gate * silu(x)`.

A text is parsed, never run. A backend gives `evaluate` its implementations of the `PRIMITIVES`, and of any
`DEFINITIONS` that it can compute better. So a function that is defined here needs no code in any backend.
"""

import ast
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

PRIMITIVES = {
    **dict.fromkeys(("add", "sub", "mul", "div"), 2),
    **dict.fromkeys(("abs", "sqrt", "expm1", "sin", "erf", "tanh", "sigmoid", "softplus"), 1),
    **dict.fromkeys(("at_least", "at_most"), 2),
}
"""The functions that every backend implements, with their numbers of arguments.

`at_least` and `at_most` clamp to a number, and propagate NaN. `expm1` serves ELU, and is accurate only for
arguments that are not large.
"""

DEFINITIONS = {
    "relu": "at_least(x, 0)",
    "leaky_relu": "relu(x) + a * at_most(x, 0)",
    "clip": "at_most(at_least(x, a), b)",
    "hardsigmoid": "clip(x * a + b, 0, 1)",
    "hardswish": "x * clip(x + 3, 0, 6) / 6",
    "elu": "relu(x) + a * expm1(at_most(x, 0))",
    "selu": "elu(x, a) * b",
    "celu": "elu(x / a, 1) * a",
    "silu": "x * sigmoid(x)",
    "swish": "x * sigmoid(x * a)",
    "gelu": "x * 0.5 * (1 + erf(x * 0.7071067811865476))",
    "gelu_tanh": "x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * 0.7978845608028654))",
    "mish": "x * tanh(softplus(x))",
    "softsign": "x / (1 + abs(x))",
}
"""Derived functions of the arguments `x`, `a` and `b`.

Saved kernels name them, so none may change its meaning.
"""

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_PRECEDENCE = {"add": 1, "sub": 1, "mul": 2, "div": 2}


class Application(NamedTuple):
    function: str
    arguments: tuple[Any, ...]
    """Each argument is an `Application`, a float or an operand. In a parsed text an operand is its name."""


Expression = Any


def applied(function: str, *arguments: Expression) -> Application:
    return Application(function, arguments)


@cache
def parse(text: str) -> Expression:
    """Parse an expression. Raises a `ValueError` for anything but arithmetic and known functions."""
    try:
        return _convert(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"{text!r} is no expression") from error


def _convert(part: ast.expr) -> Expression:
    match part:
        case ast.Name(name):
            return name
        case ast.Constant(int(number) | float(number)):
            return float(number)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -float(number)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return applied(_OPERATORS[type(operator)], _convert(left), _convert(right))
        case ast.Call(ast.Name(name), arguments, []) if len(arguments) == arity(name):
            return applied(name, *map(_convert, arguments))
    raise ValueError(f"{ast.unparse(part)!r} is no elementwise arithmetic")


def arity(function: str) -> int | None:
    return (
        len(operands(parse(DEFINITIONS[function]))) if function in DEFINITIONS else PRIMITIVES.get(function)
    )


def show(expression: Expression, name: Callable[[Expression], str | None], precedence: int = 0) -> str:
    """Format an expression as text. `name` must name every operand, and may also name a subexpression."""
    if isinstance(expression, float):
        return repr(expression).removesuffix(".0")
    if known := name(expression):
        return known
    function, arguments = expression
    if function not in SYMBOLS:
        return f"{function}({', '.join(show(argument, name) for argument in arguments)})"
    own = _PRECEDENCE[function]
    text = f"{show(arguments[0], name, own)} {SYMBOLS[function]} {show(arguments[1], name, own + 1)}"
    return f"({text})" if own < precedence else text


def uses(expression: Expression, function: str = "") -> Iterator[tuple[Any, str]]:
    """Yield each use of an operand from left to right, with the function that takes it."""
    if isinstance(expression, Application):
        for argument in expression.arguments:
            yield from uses(argument, expression.function)
    elif not isinstance(expression, float):
        yield expression, function


def operands(*expressions: Expression) -> tuple[Any, ...]:
    return tuple({operand: None for expression in expressions for operand, _ in uses(expression)})


def functions(expression: Expression) -> Iterator[str]:
    """Yield the names of an expression's functions in the order that they are applied."""
    if isinstance(expression, Application):
        for argument in expression.arguments:
            yield from functions(argument)
        yield expression.function


def evaluate(
    texts: tuple[str, ...],
    operand: Callable[[str], Any],
    implementations: Mapping[str, Callable[..., Any]],
    each_result: Callable[[Any], Any] = lambda result: result,
) -> list[Any]:
    """Evaluate each text, computing common subexpressions once. Numbers reach the functions as floats."""
    known: dict[Expression, Any] = {}

    def value(expression: Expression) -> Any:
        if isinstance(expression, float):
            return expression
        if expression not in known:
            known[expression] = operand(expression) if isinstance(expression, str) else apply(*expression)
        return known[expression]

    def apply(function: str, arguments: tuple[Expression, ...]) -> Any:
        given = [value(argument) for argument in arguments]
        if function in implementations:
            return each_result(implementations[function](*given))
        named = dict(zip("xab", given, strict=False))
        return each_result(*evaluate((DEFINITIONS[function],), named.__getitem__, implementations))

    return [value(parse(text)) for text in texts]

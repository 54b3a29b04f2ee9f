"""Elementwise nodes as expressions, whose operands are the graph's values."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from normfuse.passes.expression import Expression, applied, arity
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Node, Value, constant
from normfuse.passes.recognize.surroundings import is_copy

_ON_NUMBERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_LITERAL_DIGITS = 4


def expression_of(node: Node, operand: Callable[[Value], Expression]) -> Expression | None:
    """A node's expression, with `operand(value)` for each of its inputs. None if it is not elementwise."""
    op = node.op
    if is_copy(node):
        return operand(node.x)
    if isinstance(op, ops.BatchNorm):
        return _affine(norms.as_affine(node), operand)
    if isinstance(op, ops.Affine):
        return _affine(node, operand)
    if not isinstance(op, ops.Function | ops.Sum | ops.Product | ops.MultiplyAdd):
        return None
    if (isinstance(op, ops.Function) and not _is_defined(op)) or _overflows_midway(node):
        return None
    given = [number if (number := _literal(value)) is not None else operand(value) for value in node.operands]
    if isinstance(op, ops.Function):
        arguments = (*given, *map(float, op.parameters))
        return applied(op.name, *arguments) if len(arguments) == arity(op.name) else None
    if isinstance(op, ops.MultiplyAdd):
        return _apply("add", given[0], _times(_apply("mul", *given[1:]), op.factor))
    if isinstance(op, ops.Sum):
        return _sum(given, op.coefficients) if np.isfinite(op.coefficients).all() else None
    return _product(given, op.exponents)


def _is_defined(op: ops.Function) -> bool:
    """True if `expression.py` defines this function for these parameters. CELU needs a positive alpha."""
    is_known = op.name != "other" and bool(np.isfinite(op.parameters).all())
    return is_known and (op.name != "celu" or op.parameters[0] > 0)


def _overflows_midway(node: Node) -> bool:
    """True if computing the node step by step in float16 may overflow although its result fits."""
    op = node.op
    is_scaled = isinstance(op, ops.MultiplyAdd) and op.factor != 1
    return node.y.dtype == "float16" and (
        is_scaled or (isinstance(op, ops.Product) and min(op.exponents) < -1)
    )


def _literal(value: Value) -> float | None:
    """A scalar constant as a number to inline in the expression, or None if it stays an operand.

    A learned number stays an operand, or every layer would need a kernel of its own.
    """
    if (number := value.scalar()) is None or not math.isfinite(number):
        return None
    short = round(number, _LITERAL_DIGITS)
    if np.float32(short) == np.float32(number):
        return short
    is_in_the_code = value.origin is None and value.shape == ()
    return number if is_in_the_code else None


def _apply(function: str, a: Expression, b: Expression) -> Expression:
    on_numbers = function in _ON_NUMBERS and isinstance(a, float) and isinstance(b, float)
    return _ON_NUMBERS[function](a, b) if on_numbers else applied(function, a, b)


def _times(expression: Expression, factor: float) -> Expression:
    return expression if factor == 1 else _apply("mul", expression, float(factor))


def _sum(addends: list[Expression], coefficients: tuple[float, ...]) -> Expression:
    total = _times(addends[0], coefficients[0])
    for addend, coefficient in zip(addends[1:], coefficients[1:], strict=True):
        total = _apply("sub" if coefficient < 0 else "add", total, _times(addend, abs(coefficient)))
    return total


def _product(factors: list[Expression], exponents: tuple[float, ...]) -> Expression | None:
    total = None
    for factor, exponent in zip(factors, exponents, strict=True):
        if factor == 1.0 and total is not None:
            continue
        if abs(exponent) not in (0.5, 1, 2, 3):
            return None
        count = math.ceil(abs(exponent))
        power = reduce(lambda a, b: applied("mul", a, b), [factor] * count)
        power = applied("sqrt", power) if abs(exponent) == 0.5 else power
        if exponent < 0:
            total = applied("div", 1.0 if total is None else total, power)
        else:
            total = power if total is None else applied("mul", total, power)
    return total


def _affine(node: Node[ops.Affine], operand: Callable[[Value], Expression]) -> Expression | None:
    """An affine's expression.

    A view keeps the model's own steps, because merged constants would round differently in half precision.
    """
    steps = {part.y: part for part in node.parts}

    def through_steps(value: Value) -> Expression:
        return expression_of(steps[value], through_steps) if value in steps else operand(value)

    if steps:
        return through_steps(node.y) if all(map(is_elementwise, node.parts)) else None
    found, result = node.op.map, operand(node.x)
    for function, array, present in (("mul", found.scale, found.scales), ("add", found.shift, found.shifts)):
        if present:
            result = applied(function, result, constant(f"{node.name}.{function}", array, node.y.dtype))
    return result if node.y.dtype == "float32" else None


def is_elementwise(node: Node) -> bool:
    return not node.y.is_constant and expression_of(node, lambda value: value) is not None

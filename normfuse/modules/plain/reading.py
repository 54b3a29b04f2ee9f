"""Follows modules and their outputs through the source of a function, down both sides of every condition.

Running code shows only the branches that were taken. Here, whatever meets a construct that is not understood
is lost, and what is lost counts as observed.
"""

import ast
import builtins
import inspect
import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Protocol

from torch import nn

from normfuse.modules.plain import values
from normfuse.modules.plain.source import Definition
from normfuse.modules.plain.values import ANY, Super, Value, either, elements, one, only

Scope = dict[str, Value]
_ARITHMETIC: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class Listener(Protocol):
    def count_step(self) -> None: ...
    def lose(self, value: Value) -> Value: ...
    def attribute(self, base: Value, name: str) -> Value: ...
    def named(self, base: Value, key: Value) -> Value: ...
    def call(self, function: Value, args: list[Value], kwargs: Scope) -> Value: ...


class Reading:
    """An abstract interpretation of one call of one function, which reports to a `Listener`."""

    def __init__(self, uses: Listener, function: Any, scope: Scope) -> None:
        self._uses, self._function, self._scope = uses, function, scope
        self._first = only(next(iter(scope.values()), ANY))
        self._results: list[Value] = []
        self._jumps: list[Scope] = []
        self._captured: set[str] = set()
        self._assigned: list[tuple[str, Value]] = []

    def result(self, node: Definition) -> Value:
        if isinstance(node, ast.Lambda):
            return self._value(node.body)
        self._run(node.body)
        return either(self._results) or ANY

    def _run(self, block: list[ast.stmt]) -> bool:
        """Interprets a block of statements, and returns whether control may reach its end."""
        return all(map(self._step, block))

    def _step(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, _, value):
                self._assign(target, self._lose([target, value]))
            case ast.Return(value):
                self._results.append(self._value(value))
                return False
            case ast.Raise():
                self._lose(ast.iter_child_nodes(node))
                return False
            case ast.Break() | ast.Continue():
                self._jumps.append(dict(self._scope))
                return False
            case ast.If(test, body, orelse):
                return self._branch([body if side else orelse for side in self._sides(test)])
            case ast.For() | ast.While():
                self._loop(node)
            case ast.With(items, body):
                self._lose(items)
                return self._run(body)
            case ast.Global(names) | ast.Nonlocal(names):
                self._captured.update(names)
            case ast.FunctionDef():
                self._assign(ast.Name(node.name), self._closure(node))
            case _:
                self._lose(ast.iter_child_nodes(node))
        return True

    def _branch(self, blocks: list[list[ast.stmt]]) -> bool:
        before, ends = self._scope, []
        for block in blocks:
            self._scope = dict(before)
            if self._run(block):
                ends.append(self._scope)
        self._join(ends or [before])
        return bool(ends)

    def _join(self, scopes: list[Scope]) -> None:
        names = {name for scope in scopes for name in scope}
        self._scope = {name: either(scope.get(name, frozenset()) for scope in scopes) for name in names}

    def _sides(self, test: ast.expr) -> set[bool]:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return {not side for side in self._sides(operand)}
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                value = self._value(left)
                if all(isinstance(each, nn.Module) for each in value):
                    return {isinstance(op, ast.IsNot)}
            case _:
                value = self._value(test)
                if isinstance(only(value), bool):
                    return set(value)
        self._uses.lose(value)
        return {True, False}

    def _loop(self, node: ast.For | ast.While) -> None:
        outer, self._jumps = self._jumps, []
        source = self._value(node.iter) if isinstance(node, ast.For) else ANY
        rounds = elements(only(source))
        each = self._element(source) if rounds is None else ANY

        def once(item: Value) -> None:
            self._assign(node.target, item) if isinstance(node, ast.For) else self._sides(node.test)
            self._run(node.body)
            self._join([self._scope, *self._jumps])

        for item in rounds or ():
            once(item)
        while rounds is None:
            before = dict(self._scope)
            once(each)
            self._join([before, self._scope])
            self._widen(before)
            if self._scope == before:
                break
        self._jumps = outer
        self._branch([node.orelse, []])

    def _widen(self, before: Scope) -> None:
        """Turns the constants and lists that a loop has added to variables into unknowns, so it converges."""
        for name, old in before.items():
            new = frozenset(each for each in self._scope[name] - old if isinstance(each, int | str | tuple))
            if new:
                self._scope[name] = self._scope[name] - new | self._uses.lose(new)

    def _element(self, source: Value) -> Value:
        rows = ((item, elements(item)) for item in source)
        return either(self._uses.lose(one(item)) if row is None else either(row) for item, row in rows) or ANY

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._scope[name] = value
                self._assigned.append((name, value))
                if name in self._captured:
                    self._uses.lose(value)
            case ast.Tuple(parts) | ast.List(parts):
                row = elements(only(value))
                if row is None or len(row) != len(parts):
                    row = (self._element(value),) * len(parts)
                for part, each in zip(parts, row, strict=True):
                    self._assign(part, each)
            case _:
                self._uses.lose(value)
                self._lose(ast.iter_child_nodes(target))

    def _lose(self, nodes: Iterable[ast.AST]) -> Value:
        """Interprets nodes that have no rule, and loses their values. Any statement may exit early."""
        for node in nodes:
            if isinstance(node, ast.expr):
                self._uses.lose(self._value(node))
            elif isinstance(node, ast.stmt):
                start = len(self._assigned)
                self._branch([[node], []])
                self._join([self._scope, *({name: value} for name, value in self._assigned[start:])])
            else:
                self._lose(ast.iter_child_nodes(node))
        return ANY

    def _closure(self, node: Definition) -> Value:
        """Reads an inner function, which may be called with anything and after its free variables change."""
        own = dict.fromkeys((each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)), ANY)
        self._lose([node.args])
        self._uses.lose(Reading(self._uses, self._function, self._scope | own).result(node))
        self._captured |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - set(own)
        return one(node)

    def _value(self, node: ast.expr | None) -> Value:
        self._uses.count_step()
        match node:
            case None:
                return one(None)
            case ast.Constant(value):
                return one(value)
            case ast.Name(name):
                return self._scope.get(name) or self._outside(name)
            case ast.Attribute(base, name):
                return self._uses.attribute(self._value(base), name)
            case ast.NamedExpr(target, source):
                self._assign(target, self._value(source) | self._scope.get(target.id, ANY))
                return self._scope[target.id]
            case ast.IfExp(test, body, orelse):
                return either(self._value(body if side else orelse) for side in self._sides(test))
            case ast.Tuple(parts) | ast.List(parts):
                return one(tuple(self._spread(parts)))
            case ast.Subscript(base, index):
                return either(self._item(item, index) for item in self._value(base))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return one(-number)
            case ast.BinOp(left, op, right):
                a, b = self._value(left), self._value(right)
                if type(only(a)) is type(only(b)) is int and type(op) in _ARITHMETIC:
                    return one(_ARITHMETIC[type(op)](only(a), only(b)))
                return self._uses.lose(a | b)
            case ast.JoinedStr(parts):
                found = [self._value(p.value if isinstance(p, ast.FormattedValue) else p) for p in parts]
                is_plain = not any(getattr(part, "format_spec", None) for part in parts)
                if is_plain and all(isinstance(only(each), int | str) for each in found):
                    return one("".join(str(only(each)) for each in found))
                return self._uses.lose(either(found))
            case ast.Lambda():
                return self._closure(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                before = dict(self._scope)
                for loop in node.generators:
                    self._assign(loop.target, self._element(self._value(loop.iter)))
                    self._lose(loop.ifs)
                self._lose(each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
                self._join([self._scope, before])
                return ANY
            case ast.Call():
                return self._call(node)
        return self._lose(ast.iter_child_nodes(node))

    def _outside(self, name: str) -> Value:
        cells = dict(zip(self._function.__code__.co_freevars, self._function.__closure__ or (), strict=True))
        with suppress(ValueError, KeyError):  # The cell is empty, or the name is no free variable.
            return values.of(cells[name].cell_contents)
        return values.of(self._function.__globals__.get(name, getattr(builtins, name, None)))

    def _spread(self, nodes: list[ast.expr]) -> list[Value]:
        found: list[Value] = []
        for index, node in enumerate(nodes):
            if not isinstance(node, ast.Starred):
                found.append(self._value(node))
            elif (row := elements(only(self._value(node.value)))) is None:
                return [*found, self._lose(nodes[index:])]
            else:
                found += row
        return found

    def _item(self, item: Any, index: ast.expr) -> Value:
        row = elements(item)
        if isinstance(index, ast.Slice):
            bounds = [self._position(each) for each in (index.lower, index.upper, index.step)]
            if row is None or not all(isinstance(only(each), int | None) for each in bounds):
                self._uses.lose(either([one(item), *bounds]))
                return values.some_of(either(row)) if row and isinstance(item, tuple) else ANY
            row = row[slice(*map(only, bounds))]
            return one(values.Chain(row) if isinstance(item, nn.Sequential | values.Chain) else row)
        key = self._position(index)
        if isinstance(item, nn.ModuleDict):
            return self._uses.named(one(item), key)
        self._uses.lose(key)
        if row and type(only(key)) is int and -len(row) <= only(key) < len(row):
            return row[only(key)]  # type: ignore[no-any-return]
        return self._element(one(item))

    def _position(self, node: ast.expr | None) -> Value:
        """Evaluates an index. One that reads an attribute, as in `layers[: self.depth]`, may change later."""
        is_setting = node and any(isinstance(each, ast.Attribute) for each in ast.walk(node))
        return self._value(node) | ANY if is_setting else self._value(node)

    def _call(self, node: ast.Call) -> Value:
        args = self._spread(node.args)
        match node.func:
            case ast.Attribute(ast.Name(name), "append" | "extend" as how) if len(args) == 1:
                row = elements(only(self._scope.get(name, ANY)))
                more = tuple(args) if how == "append" else elements(only(args[0]))
                if row is not None and more is not None and values.holds_modules(args[0]):
                    self._assign(ast.Name(name), one((*row, *more)))
                    return ANY
                if isinstance(only(self._scope.get(name, ANY)), tuple):
                    self._assign(ast.Name(name), self._uses.lose(self._scope[name]))
        function = self._value(node.func)
        kwargs = {each.arg or "**": self._value(each.value) for each in node.keywords}
        if only(function) is super:
            kind, module = (
                map(only, args) if len(args) == 2 else (only(self._outside("__class__")), self._first)
            )
            if inspect.isclass(kind) and isinstance(module, kind) and isinstance(module, nn.Module):
                return one(Super(module, kind))
        return self._uses.call(function, args, kwargs)

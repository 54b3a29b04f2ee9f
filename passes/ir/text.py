"""The graph as text, and back. The syntax is Python's, one statement for each value:

    x: float32[n, 4] = input()
    w: float32[2, 4] = constant([1, 0, 0, 0, 0, 1, 0, 0])
    y: float32[n, 2] = Dense(x, weight=w, layer='head', native='Gemm')
    return y

An op's inputs are positional, or passed by name where it names them. Its attributes are keywords, and are
left out at their defaults. `native` is the framework's operator. Comments say what the passes have found out.
"""

import ast
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, fields, is_dataclass
from itertools import chain, count
from typing import Any

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import Dim, Size, elements, static
from normfuse.passes.remarks import Reason
from normfuse.passes.spec import KernelSpec

_MOST_ELEMENTS = 16
_RECORDS = {
    cls.__name__: cls for cls in (*vars(ops).values(), ChannelMap, KernelSpec) if isinstance(cls, type)
}


def to_text(
    graph: Graph, nodes: Sequence[Node] | None = None, digest: Callable[[np.ndarray], str] | None = None
) -> str:
    """Print the graph's live nodes, or else `nodes`. A large array prints as its `digest`, or as `...`."""
    return "".join(f"{line}\n" for line in _GraphPrinter(graph, digest).lines(nodes or graph.live()))


class _GraphPrinter:
    def __init__(self, graph: Graph, digest: Callable[[np.ndarray], str] | None) -> None:
        self._graph, self._digest = graph, digest
        self._names: dict[Value, str] = {}
        self._taken = set(keyword.kwlist)
        self._suffixes: dict[str, Iterator[int]] = {}

    def lines(self, nodes: Sequence[Node]) -> Iterator[str]:
        yield from self._declare(sorted(self._graph.inputs, key=lambda value: value.name))
        for node in nodes:
            yield from self._declare(node.operands)
            if len(node.outputs) == 1 and not node.y.is_constant and node.y.count is None:
                yield f"{self._typed(node.y)} = {self._call(node)}"
            else:
                yield from self._declare(node.outputs, "result")
                yield f"{', '.join(map(self._names.__getitem__, node.outputs))} = {self._call(node)}"
        outputs = sorted(self._graph.outputs, key=lambda value: value.name)
        yield from self._declare(outputs)
        yield f"return {', '.join(map(self._names.__getitem__, outputs))}".strip()

    def _declare(self, values: Iterable[Value], source: str = "outer") -> Iterator[str]:
        for value in (value for value in values if value not in self._names):
            if value.load:
                is_small = (size := elements(value.shape)) is not None and size <= _MOST_ELEMENTS
                shown = value.is_numeric and (is_small or self._digest)
                origin = f"constant({self._array(value.array(), value.dtype) if shown else '...'})"
            elif value.count is not None:
                origin = f"size({_dim(value.count)})"
            else:
                origin = "input()" if value in self._graph.inputs else f"{source}()"
            yield f"{self._typed(value)} = {origin}"

    def _typed(self, value: Value) -> str:
        stem = re.sub(r"\W+", "_", value.name, flags=re.ASCII).strip("_")
        stem = stem if stem.isidentifier() else f"v{stem}"
        numbered = (f"{stem}_{number}" for number in self._suffixes.setdefault(stem, count(1)))
        name = self._names[value] = next(name for name in chain([stem], numbered) if name not in self._taken)
        self._taken.add(name)
        shape = "" if value.shape is None else f"[{', '.join(map(_dim, value.shape)) or '()'}]"
        return f"{name}: {value.dtype}{shape}"

    def _call(self, node: Node) -> str:
        names = [self._names[value] if value else "None" for value in node.inputs]
        roles = zip(node.op.OPERANDS[1:], names[1:], strict=False)
        named = [f"{role}={name}" for role, name in roles if name != "None"]
        arguments = [*(names[:1] + named if node.op.OPERANDS else names), *self._attributes(node.op)]
        arguments += [f"layer={node.name!r}"] * (node.name != self._names[node.y])
        arguments += [f"native={node.native!r}"] * bool(node.native)
        found = [subject.kind for subject in node.subjects]
        found += [f"stands for {len(node.parts)} nodes"] * (len(node.parts) > 1)
        return f"{type(node.op).__name__}({', '.join(arguments)})" + f"  # {', '.join(found)}" * bool(found)

    def _attributes(self, record: Any) -> Iterator[str]:
        for field in fields(record):
            given = getattr(record, field.name)
            if field.default is MISSING or given != field.default:
                yield f"{field.name}={self._literal(given)}"

    def _literal(self, given: Any) -> str:
        if is_dataclass(given):
            return f"{type(given).__name__}({', '.join(self._attributes(given))})"
        if isinstance(given, np.ndarray):
            return f"array({self._array(given, 'float32')}, {given.shape})"
        if isinstance(given, tuple | list):
            return f"({', '.join(map(self._literal, given))}{',' * (len(given) == 1)})"
        if isinstance(given, Reason):
            return f"Reason({given.value!r})"
        return repr(given.item() if isinstance(given, np.generic) else given)

    def _array(self, array: np.ndarray, dtype: str | None) -> str:
        """Print an array as a flat list, with the fewest digits that identify each element."""
        if array.size > _MOST_ELEMENTS:
            return repr(self._digest(array)) if self._digest else "..."
        with np.errstate(over="ignore"):
            flat = array.ravel().astype(np.float32 if dtype in ("float32", "float16", "bfloat16") else float)
        return f"[{', '.join(str(number).removesuffix('.0') for number in flat)}]"


def _dim(dim: Dim) -> str:
    if isinstance(dim, int):
        return str(dim)
    symbols = (s if s.isidentifier() and not keyword.iskeyword(s) else repr(s) for s in dim.symbols)
    return " * ".join([*[str(dim.factor)] * (dim.factor != 1), *symbols])


def parse(text: str) -> Graph:
    """Parse the text form of a graph. An array that was printed as `...` is filled with NaN."""
    values: dict[str, Value] = {}
    nodes: list[Node] = []
    inputs, outputs = list[Value](), list[Value]()
    for statement in ast.parse(text).body:
        match statement:
            case ast.AnnAssign(ast.Name(name), annotation, ast.Call(ast.Name(origin), arguments) as call):
                value = _value(name, annotation)
                if origin == "input":
                    inputs.append(value)
                elif origin == "constant":
                    value.load = _array(_literal(arguments[0]), static(value.shape) or ()).copy
                elif origin == "size":
                    value.count = _parse_dim(arguments[0])
                elif origin not in ("outer", "result"):
                    nodes.append(_node(call, (value,), values, len(nodes)))
                values[name] = value
            case ast.Assign([results], ast.Call() as call):
                nodes.append(_node(call, _lookup(results, values), values, len(nodes)))
            case ast.Return(results):
                outputs += _lookup(results, values) if results else ()
            case _:
                raise _error(statement, "is no value, node or return")
    return Graph(nodes, outputs, inputs)


def _error(part: ast.expr | ast.stmt, problem: str) -> ValueError:
    return ValueError(f"Line {part.lineno}: `{ast.unparse(part)}` {problem}.")


def _items(part: ast.expr) -> list[ast.expr]:
    return part.elts if isinstance(part, ast.Tuple) else [part]


def _lookup(names: ast.expr, values: dict[str, Value]) -> tuple[Value, ...]:
    for name in _items(names):
        if ast.unparse(name) not in values:
            raise _error(name, "is not defined")
    return tuple(values[ast.unparse(name)] for name in _items(names))


def _value(name: str, annotation: ast.expr) -> Value:
    shape = None
    if isinstance(annotation, ast.Subscript):
        shape, annotation = tuple(map(_parse_dim, _items(annotation.slice))), annotation.value
    return Value(name, annotation.id if isinstance(annotation, ast.Name) else None, shape, origin=name)


def _parse_dim(part: ast.expr) -> Dim:
    match part:
        case ast.BinOp(left, ast.Mult(), right):
            return _parse_dim(left) * _parse_dim(right)
        case ast.Name(symbol) | ast.Constant(str(symbol)):
            return Size((symbol,))
    return _literal(part)


def _node(call: ast.Call, outputs: tuple[Value, ...], values: dict[str, Value], position: int) -> Node:
    def operand(part: ast.expr | None) -> Value | None:
        return None if part is None or isinstance(part, ast.Constant) else _lookup(part, values)[0]

    kind = _RECORDS.get(ast.unparse(call.func))
    if kind is None or not issubclass(kind, ops.Op):
        raise _error(call.func, "is no op")
    keywords = {str(given.arg): given.value for given in call.keywords}
    named = [keywords.pop(role, None) for role in kind.OPERANDS[len(call.args) :]]
    attributes = {name: _literal(given) for name, given in keywords.items()}
    name, native = attributes.pop("layer", outputs[0].name), attributes.pop("native", "")
    inputs = tuple(map(operand, [*call.args, *named]))
    return Node(kind(**attributes), inputs, outputs, name, position, origin=name, operator=native)


def _literal(part: ast.expr) -> Any:
    match part:
        case ast.Constant(given):
            return given
        case ast.Name("inf" | "nan" as name):
            return float(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_literal(operand)
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_literal, items))
        case ast.Call(ast.Name(name), arguments, keywords) if name in _CALLS:
            return _CALLS[name](
                *map(_literal, arguments), **{str(k.arg): _literal(k.value) for k in keywords}
            )
    raise _error(part, "is no literal")


def _array(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.nan, shape) if given is ... else np.array(given, dtype=float).reshape(shape)


_CALLS: dict[str, Callable[..., Any]] = {**_RECORDS, "array": _array, "range": range, "Reason": Reason}

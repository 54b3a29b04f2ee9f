"""Records in the wiring what one method does with the submodules of its owner."""

import inspect
from collections.abc import Mapping
from types import MethodType, ModuleType
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from normfuse.modules.plain import source, values
from normfuse.modules.plain.paths import paths_of
from normfuse.modules.plain.reading import Reading, Scope
from normfuse.modules.plain.values import (
    ANY,
    Chain,
    Output,
    Super,
    Value,
    WeightRead,
    Within,
    either,
    one,
    only,
)
from normfuse.modules.plain.wiring import Wiring, is_batch_norm, is_layer_or_norm

_UNCHANGED = ("dtype", "device", "shape", "ndim", "size", "dim", "is_cuda")
"""The attributes of a tensor that a fold does not change, so that reading them is harmless."""
_DEEPEST = 12
_MOST_STEPS = 50_000
"""The number of expressions that are evaluated for one method. Nested loops multiply it."""


class TooIntricate(Exception):
    """Reading a method would take more than `_MOST_STEPS`."""


class Uses:
    def __init__(self, wiring: Wiring, names: Mapping[nn.Module, str], owner: nn.Module, method: str) -> None:
        self._wiring, self._names, self._owner, self._method = wiring, names, owner, method
        self._where = f"{type(owner).__name__}.{method}"
        self._lost: set[nn.Module] = set()
        self._lost_methods: set[MethodType] = set()
        self._asked: set[str] = set()
        """Attributes that were read from something unknown, which may be a lost module."""
        self._stack: list[Any] = []
        self._results: dict[Any, Value] = {}
        self._only_edits = False
        self._steps = 0

    def read(self, function: Any) -> None:
        if function is nn.Module.forward:
            return
        if inspect.isfunction(function) and self._method != "forward":
            # Such a method sets the model up, as `init_weights` does. Only its calls of layers count.
            is_private = self._method.startswith("_") and not self._method.endswith("__")
            self._only_edits = is_private or not source.gives_a_result(_unwrapped(function))
        for item in self._enter(function, [one(self._owner)], {"**": ANY}):
            self.lose(
                self.call(one(item), [ANY], {}) if isinstance(item, Chain | nn.Sequential) else one(item)
            )
        for module in list(self._lost):
            for name, below in module.named_modules():
                if name.rpartition(".")[2] in self._asked - {""} and not name[-1].isdigit():
                    self.lose(one(below))

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TooIntricate

    def lose(self, value: Value) -> Value:
        """Records that `value` escapes to code that cannot be followed, and so counts as observed."""
        for item in values.leaves(value):
            if isinstance(item, Output):
                self._wiring.readers[self._names[item.module]].add(None)
            elif isinstance(item, WeightRead):
                self._expose(item.module, "reads the weights of {}")
            elif isinstance(item, MethodType) and isinstance(item.__self__, nn.Module):
                if item in self._lost_methods:
                    continue
                self._lost_methods.add(item)
                self.lose(self._enter(item.__func__, [one(item.__self__)], {"**": ANY}))
            elif isinstance(item, nn.Module) and item not in self._lost:
                self._lost.add(item)
                if item is not self._owner and is_layer_or_norm(item):
                    self._expose(item, "uses {} in a way that cannot be followed")
                elif values.is_container(item):
                    self.lose(frozenset(item.children()))
        return ANY

    def attribute(self, base: Value, name: str) -> Value:
        return either(self._attribute(item, name) for item in base)

    def named(self, base: Value, key: Value) -> Value:
        """The value of an attribute or a `ModuleDict` entry whose name is computed."""
        if all(isinstance(name, str) for name in key):
            return either(self.attribute(base, name) for name in key)
        self.lose(base | key)
        return either([ANY, *(frozenset(item.children()) for item in base if isinstance(item, nn.Module))])

    def call(self, function: Value, args: list[Value], kwargs: Scope) -> Value:
        return either(self._call(item, args, kwargs) for item in function)

    def _expose(self, module: nn.Module, how: str) -> None:
        if module in self._names and not self._only_edits:
            name = self._names[module]
            self._wiring.exposed.setdefault(name, f"{self._where} {how.format(name)}")

    def _attribute(self, item: Any, name: str) -> Value:
        if isinstance(item, Output | WeightRead) and name in _UNCHANGED:
            return ANY
        if isinstance(item, ModuleType | type):
            # A package's `__getattr__` may import what the model never needed.
            return values.of(getattr(item, name, None) if isinstance(item, type) else vars(item).get(name))
        if isinstance(item, Super):
            return values.of(getattr(super(item.kind, item.module), name, None))
        if not isinstance(item, nn.Module):
            self._asked.add(name)
            return self.lose(one(item))
        if name == "training":
            return one(False)
        if isinstance(member := getattr(type(item), name, None), property):
            return self._enter(member.fget, [one(item)], {})
        found = getattr(item, name, None)
        if item is not self._owner and is_layer_or_norm(item):
            if isinstance(found, Tensor) or name == "bias":
                return one(WeightRead(item))
            if is_batch_norm(item) or callable(found):
                return self.lose(one(item))
        if isinstance(found, dict | list | tuple | set) and values.of(found) == ANY:
            held = found.values() if isinstance(found, dict) else found
            return self.lose(frozenset(each for each in held if isinstance(each, nn.Module)))
        return values.of(found)

    def _call(self, item: Any, args: list[Value], kwargs: Scope) -> Value:
        given = either([*args, *kwargs.values()])
        if isinstance(item, nn.Module) and item in self._names:
            self._connect(item, args[0] if len(args) == 1 and not kwargs else self.lose(given))
            return one(Output(item))
        if isinstance(item, Chain):
            for step in item.steps:
                args, kwargs = [self.call(step, args, kwargs)], {}
            return either(args) or ANY
        if isinstance(item, Within):
            for module in item.module.modules():
                self._expose(module, "may call {} alone")
        elif item is ...:
            for module in (m for each in given if isinstance(each, nn.Module) for m in each.modules()):
                self._expose(module, "hands {} to code that cannot be followed")
        elif isinstance(item, MethodType) and isinstance(item.__self__, nn.Module):
            return self._enter(item.__func__, [one(item.__self__), *args], kwargs)
        elif item is checkpoint and args:
            return self.call(args[0], args[1:], {})
        elif item is getattr and len(args) > 1:
            return either([self.named(args[0], args[1]), *args[2:]])
        elif item is isinstance or item is hasattr or item is setattr:
            changing = frozenset(m for m in either(args[:1]) if isinstance(m, nn.Module) and is_batch_norm(m))
            return self.lose(either([changing, *args[1:]]))
        elif item is next and args and all(isinstance(each, tuple) for each in args[0]):
            return either([*(each for row in args[0] for each in row), *args[1:]]) or ANY
        elif not kwargs and (result := values.builtin(item, args)):
            return result
        elif inspect.isfunction(item) and values.holds_modules(given):
            return self._enter(item, args, kwargs)
        elif inspect.isclass(item) and values.holds_modules(given):
            methods = filter(inspect.isfunction, vars(item).values())
            self._asked.update(*(source.names(each.__code__) for each in methods))
        elif isinstance(item, MethodType) and inspect.isfunction(item.__func__):
            self._asked |= source.names(item.__func__.__code__)
        return self.lose(given)

    def _connect(self, module: nn.Module, x: Value) -> None:
        name = self._names[module]
        for item in x:
            source_name = self._names[item.module] if isinstance(item, Output) else None
            self._wiring.sources[name].add(source_name)
            if source_name is None:
                self.lose(one(item))
            else:
                self._wiring.readers[source_name].add(name)

    def _enter(self, function: Any, args: list[Value], kwargs: Scope) -> Value:
        given, first = either([*args, *kwargs.values()]), only(args[0]) if args else None
        function = _unwrapped(function)
        if not inspect.isfunction(function):
            return self.lose(
                given | either(frozenset(m.children()) for m in given if isinstance(m, nn.Module))
            )
        if (function.__module__ or "").startswith("torch.nn.modules.") and isinstance(first, nn.Module):
            return self._stock_method(first, function.__name__, args[1:]) or self.lose(given)
        is_followed = function not in self._stack and len(self._stack) < _DEEPEST
        if is_followed and (node := source.definition(function)):
            scope = self._bind(function, args, kwargs)
            key = function, *scope.values()
            if key not in self._results:
                self._stack.append(function)
                self._results[key] = Reading(self, function, scope).result(node)
                self._stack.pop()
            return self._results[key]
        if is_followed and isinstance(first, nn.Module) and self._trace(first, function):
            return self.lose(given - args[0])
        if is_followed:
            self._where = f"{function.__qualname__}, whose source is not available,"
        self._asked |= source.names(function.__code__)
        return self.lose(given)

    def _bind(self, function: Any, args: list[Value], kwargs: Scope) -> Scope:
        code = function.__code__
        scope = dict.fromkeys(inspect.signature(function).parameters, ANY)
        scope.update(zip(code.co_varnames[: code.co_argcount], args, strict=False))
        scope.update({name: value for name, value in kwargs.items() if name in scope})
        self.lose(
            either([*args[code.co_argcount :], *(v for name, v in kwargs.items() if name not in scope)])
        )
        return scope

    def _stock_method(self, module: Any, name: str, args: list[Value]) -> Value | None:
        if name == "forward" and isinstance(module, nn.Sequential):
            return self.call(one(Chain(tuple(map(one, module)))), args or [ANY], {})
        if name == "forward":
            return self.lose(either([frozenset(module.children()), *args]))
        if name in ("children", "values"):
            return one(tuple(map(one, module.children())))
        if name in ("named_children", "items"):
            return one(tuple(one((one(key), one(child))) for key, child in module.named_children()))
        if name in ("modules", "named_modules"):
            within = one(Within(module))
            return values.some_of(within if name == "modules" else one((ANY, within)))
        if name.endswith(("parameters", "buffers", "state_dict")):
            # To count or save the weights is to look at the model, not to call it.
            weights = frozenset(map(WeightRead, module.modules()))
            return values.some_of(weights) if self._method == "forward" else ANY
        if name == "get_submodule":
            path = only(either(args))
            return (
                values.of(dict(module.named_modules()).get(path)) if path is not ... else one(Within(module))
            )
        return ANY if name in ("train", "eval", "to", "keys") else None

    def _trace(self, owner: nn.Module, function: Any) -> bool:
        """Follows a function without source by tracing it. False if it branches or cannot be traced."""
        graphs = None if source.branches(function.__code__) else paths_of(owner, function)
        for graph in graphs or ():
            seen: dict[fx.Node, Value] = {}
            for node in graph.nodes:
                inputs = [seen[each] for each in node.all_input_nodes]
                path = str(node.target).removeprefix("owner").lstrip(".")
                if node.op == "call_module":
                    extra = {"**": ANY} if len(node.args) != 1 or node.kwargs else {}
                    seen[node] = self.call(one(owner.get_submodule(path)), inputs, extra)
                elif node.op == "get_attr":
                    seen[node] = one(WeightRead(owner.get_submodule(path.rpartition(".")[0])))
                else:
                    seen[node] = self.lose(either(inputs))
        return bool(graphs)


def _unwrapped(function: Any) -> Any:
    inner = inspect.unwrap(function)
    return inner if inspect.isfunction(inner) else function

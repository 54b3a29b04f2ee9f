"""Every way through a module's own code, with its children as opaque calls.

One traced call cannot show that a layer always feeds a norm. Here each condition on an argument or a tensor
is taken both ways, and a module whose paths cannot all be followed has none.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import fx, nn

from normfuse.frontends.torch import trees

_MOST_PATHS = 64
_NOT_A_CALL = re.compile(r"^__|init|reset|^fuse|reparam|load")


class _Path(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, choices: list[bool]) -> None:
        super().__init__()
        self.choices, self._taken = list(choices), 0
        self.omits_an_input = False

    def choose(self) -> bool:
        self._taken += 1
        if self._taken > _MOST_PATHS:
            raise fx.proxy.TraceError("a loop on a tensor")
        self.choices += [True] * (self._taken - len(self.choices))
        return self.choices[self._taken - 1]

    def to_bool(self, obj: fx.Proxy) -> bool:
        return self.choose()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def arguments(self, method: Callable[..., Any], varies: bool) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list[Any](), dict[str, Any]()
        for index, parameter in enumerate(list(inspect.signature(method).parameters.values())[1:]):
            is_required, value = parameter.default is parameter.empty, parameter.default
            if parameter.kind is parameter.VAR_KEYWORD:
                if varies:
                    raise fx.proxy.TraceError("any keyword may choose a path")
                continue
            if is_required or varies:
                value = self.create_proxy("placeholder", f"input_{index}", (), {})
            if varies and (parameter.default is None or (is_required and index)) and not self.choose():
                value, self.omits_an_input = None, self.omits_an_input or is_required
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return args, kwargs


class _Root(nn.Module):
    def __init__(self, owner: nn.Module, call: Callable[[], Any]) -> None:
        super().__init__()
        self.owner, self.call = owner, call

    def forward(self) -> None:
        self.call()


def paths_of(owner: nn.Module, method: Callable[..., Any], *, varies: bool = True) -> list[fx.Graph] | None:
    """Targets are relative to "owner.". Unless it `varies`, optional arguments keep their defaults."""
    graphs, pending = [], [list[bool]()]
    for _ in range(_MOST_PATHS):
        given = pending.pop()
        path = _Path(given)

        def call(path: _Path = path) -> None:
            args, kwargs = path.arguments(method, varies)
            result = method(owner, *args, **kwargs)
            # Whatever the result or the module holds is a reader too.
            held = (node for node in _nodes_in((result, vars(owner))) if node.graph is path.graph)
            path.create_node("call_function", print, (tuple(held),), {})

        try:
            with warnings.catch_warnings(action="ignore"):
                graphs.append(path.trace(_Root(owner, call)))
        except Exception as error:  # The user's code, on values that it never expected.
            is_refusal = type(error) in (AssertionError, ValueError) and path.choices
            if not is_refusal and not path.omits_an_input:
                return None
        pending += [[*path.choices[:index], False] for index in range(len(given), len(path.choices))]
        if not pending:
            return graphs or None
    return None


def other_methods(owner: nn.Module, names: Collection[str]) -> Iterator[Callable[..., Any]]:
    """The methods besides `forward` that mention one of these attributes, and may give a result."""
    for kind in type(owner).__mro__[: type(owner).__mro__.index(nn.Module)]:
        for name, method in vars(kind).items():
            is_call = inspect.isfunction(method) and name != "forward" and not _NOT_A_CALL.search(name)
            if is_call and not set(names).isdisjoint(inspect.unwrap(method).__code__.co_names):
                yield method


def _nodes_in(value: Any) -> Iterator[fx.Node]:
    return (item.node for item in trees.items(value) if isinstance(item, fx.Proxy))

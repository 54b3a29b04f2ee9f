"""Every way through a module's own code, with its children as opaque calls.

Each condition on the value of an argument is taken both ways, and a module whose paths cannot all be followed
has none. A condition on a type, an identity or an attribute goes unseen.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from normfuse.frontends.torch import trees
from normfuse.support import threads

_MOST_PATHS = 64


class _Path(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, choices: list[bool]) -> None:
        super().__init__()
        self.choices, self._taken = list(choices), 0
        self.omits_an_input = False
        self._thread = threading.get_ident()

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Records a call by this thread only. While fx traces, the modules of all threads come here."""
        is_ours = threading.get_ident() == self._thread
        return super().call_module(m, forward, args, kwargs) if is_ours else forward(*args, **kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        is_ours = threading.get_ident() == self._thread
        return super().getattr(attr, attr_val, parameter_proxy_cache) if is_ours else attr_val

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

    def arguments(self, method: Callable[..., Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list[Any](), dict[str, Any]()
        for index, parameter in enumerate(list(inspect.signature(method).parameters.values())[1:]):
            is_required = parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_KEYWORD:
                raise fx.proxy.TraceError("any keyword may choose a path")
            value: Any = self.create_proxy("placeholder", f"input_{index}", (), {})
            if (parameter.default is None or (is_required and index)) and not self.choose():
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


def paths_of(owner: nn.Module, method: Callable[..., Any]) -> list[fx.Graph] | None:
    """One fx graph for each path through `method`, or None if some cannot be traced.

    Targets are relative to `owner`, as in "owner.conv".
    """
    graphs, pending = [], [list[bool]()]
    for _ in range(_MOST_PATHS):
        given = pending.pop()
        path = _Path(given)

        def call(path: _Path = path) -> None:
            args, kwargs = path.arguments(method)
            result = method(owner, *args, **kwargs)
            # Whatever the result or the module holds is a reader too.
            held = (node for node in _nodes_in((result, vars(owner))) if node.graph is path.graph)
            path.create_node("call_function", print, (tuple(held),), {})

        try:
            with threads.silenced():
                graphs.append(path.trace(_Root(owner, call)))
        except Exception as error:  # The user's code runs on proxies here, and may raise anything.
            is_refusal = type(error) in (AssertionError, ValueError) and path.choices
            if not is_refusal and not path.omits_an_input:
                return None
        pending += [[*path.choices[:index], False] for index in range(len(given), len(path.choices))]
        if not pending:
            return graphs or None
    return None


def _nodes_in(value: Any) -> Iterator[fx.Node]:
    return (item.node for item in trees.items(value) if isinstance(item, fx.Proxy))

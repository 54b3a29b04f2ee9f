"""How calls of the user's own modules come to run optimized, with their classes left as they are.

The model gets a `forward` attribute, which copies and pickles keep. Its inner modules get what
`Module.compile` would give them, for the calls that do not come through it: `generate()` calls an encoder
directly, and a module that no one graph covers calls its children from its own code.
"""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from normfuse import torch_internals
from normfuse.modules import outer
from normfuse.modules.boundary import NARROW, Boundary, keeping_float32, type_after
from normfuse.modules.graphs import GraphCache
from normfuse.modules.seal import Sealer

_OF_A_FUNCTION = ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__globals__")
_numbers = count()


class Forward:
    """The `forward` of an optimized model."""

    def __init__(self, module: nn.Module, patched: Callable[..., Any] | None, graphs: GraphCache) -> None:
        """`patched` is a `forward` that the module had as an attribute of its own."""
        self.module, self.patched, self.graphs = module, patched, graphs
        self.name, self.calls, self.sealer = "", graphs.calls_of(""), Sealer()
        self.__class__ = _classes.setdefault(graphs, _class_of_its_own())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        forward = type(module).forward if self.patched is None else self._call_patched
        boundary = self.graphs.boundary
        if is_dynamo_compiling():
            torch_internals.comptime(_join_compile)
        elif is_exporting():
            outer.join_export(self.graphs, module, "")
        else:
            calls = self.calls
            run = calls.run_untraced if calls.is_intercepted() else calls.run
            if boundary is None:
                return run(forward, module, args, kwargs, self.sealer)
            return boundary.results(
                boundary.call(partial(run, forward, module, sealer=self.sealer), args, kwargs)
            )
        if boundary is None:
            return forward(module, *args, **kwargs)
        result = boundary.traced_call(lambda args, kwargs: forward(module, *args, **kwargs), args, kwargs)
        return boundary.results(result, is_real=False)

    def convert_weights(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """For `half()` and its kin. The graphs change their type, and the weights stay float32."""
        module, journal, boundary = self.module, self.graphs.journal, self.graphs.boundary
        assert boundary is not None and journal.optimizer is not None
        dtype = type_after(convert)
        narrow = dtype if dtype in NARROW else None
        if dtype is not None and narrow != boundary.dtype:
            optimizer = journal.optimizer.converting_to(
                str(narrow).removeprefix("torch.") if narrow else None
            )
            install(module, GraphCache(optimizer, journal.target, Boundary(narrow, dict(boundary.fits))))
        method = getattr(type(module), torch_internals.CONVERTING_METHOD)
        return method(module, keeping_float32(convert) if narrow else convert, recurse)

    def _call_patched(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.patched(*args, **kwargs)  # type: ignore[misc]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.patched or MethodType(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_FUNCTION:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def reduce_module(self, protocol: int) -> Any:
        """The module's `__reduce_ex__`, as a shallow copy must not get this `forward`. Pickles name it."""
        reduced = type(self.module).__reduce_ex__(self.module, protocol)
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        return (self._shallow_copy, (reduced,)) if caller.f_code is copy.copy.__code__ else reduced

    def _shallow_copy(self, reduced: Any) -> nn.Module:
        duplicate: Any = copy.copy(SimpleNamespace(__reduce_ex__=lambda _: reduced))
        forward = Forward(duplicate, self.patched, self.graphs)
        vars(duplicate)["__reduce_ex__"] = forward.reduce_module
        _take_over_conversions(duplicate, forward)
        if vars(duplicate).get("forward") is self:
            vars(duplicate)["forward"] = forward
        _take_over(
            (each for each in _with_own_calls(duplicate, self.graphs) if each[1] is duplicate), self.graphs
        )
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        # When this is restored, the layers are complete and the model is not.
        layers = _with_own_calls(self.module, self.graphs)
        state = {"graphs": self.graphs, "module": self.module, "patched": self.patched, "layers": layers}
        return object.__new__, (Forward,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        Forward.__init__(self, state["module"], state["patched"], state["graphs"])
        _take_over(state["layers"], self.graphs)


_classes: weakref.WeakKeyDictionary[GraphCache, type[Forward]] = weakref.WeakKeyDictionary()


def _class_of_its_own() -> type[Forward]:
    """An outer `torch.compile` counts its graphs by code object, and models must not use up each other's."""
    code = Forward.__call__.__code__.replace(co_name=f"normfuse_forward_{next(_numbers)}")
    return type("Forward", (Forward,), {"__call__": FunctionType(code, globals()), "__module__": __name__})


class _InnerCall:
    def __init__(self, module: nn.Module, name: str, graphs: GraphCache) -> None:
        self._module, self.name, self.graphs = weakref.ref(module), name, graphs
        self.calls, self.sealer = graphs.calls_of(name), Sealer()

    @property
    def module(self) -> Any:
        return self._module()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if is_dynamo_compiling():
            torch_internals.comptime(_join_compile)
        elif is_exporting():
            outer.join_export(self.graphs, module, self.name)
        else:
            calls = self.calls
            run = calls.run_untraced if calls.is_intercepted() else calls.run
            if (boundary := self.graphs.boundary) is None:
                return run(torch_internals.call_with_hooks, module, args, kwargs, self.sealer)
            # Its results stay float32, as they may be part of a stream.
            return boundary.call(
                partial(run, torch_internals.call_with_hooks, module, sealer=self.sealer), args, kwargs
            )
        return torch_internals.call_with_hooks(module, *args, **kwargs)


def _join_compile(context: Any) -> None:
    entry = torch_internals.traced_local(context, "self")
    outer.join_compile(entry.graphs, entry.module, entry.name)


def install(model: nn.Module, graphs: GraphCache) -> None:
    uninstall(model)
    forward = vars(model)["forward"] = Forward(model, vars(model).get("forward"), graphs)
    _take_over(_with_own_calls(model, graphs), graphs)
    _take_over_conversions(model, forward)
    if isinstance(model, fx.GraphModule):
        _keep_in_copies(model)
    else:
        vars(model)["__reduce_ex__"] = forward.reduce_module


def uninstall(model: nn.Module) -> None:
    """Also from the parts that were optimized on their own."""
    for module in model.modules():
        if isinstance(torch_internals.call_override(module), _InnerCall):
            torch_internals.override_call(module, None)
        for method in ("__reduce_ex__", torch_internals.CONVERTING_METHOD):
            if isinstance(getattr(vars(module).get(method), "__self__", None), Forward):
                del vars(module)[method]
        if isinstance(forward := vars(module).get("forward"), Forward):
            del vars(module)["forward"]
            vars(module).update({} if forward.patched is None else {"forward": forward.patched})


def graphs_in(model: nn.Module) -> list[GraphCache]:
    """Those of the model, or of its optimized parts."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return list(dict.fromkeys(forward.graphs for forward in forwards if isinstance(forward, Forward)))


def narrow_types(model: nn.Module) -> frozenset[str]:
    """Those that its graphs were converted to, which its parameters do not show."""
    dtypes = (graphs.boundary.dtype for graphs in graphs_in(model) if graphs.boundary)
    return frozenset(str(dtype).removeprefix("torch.") for dtype in dtypes if dtype)


def _with_own_calls(model: nn.Module, graphs: GraphCache) -> list[tuple[str, nn.Module]]:
    # The model's own hooks, such as that of weight norm, run outside its `forward`.
    found = [("", model)] if torch_internals.forward_pre_hooks(model) else []
    for name, layer in list(model.named_modules())[1:]:
        # One stock layer on its own gains less than a graph's guards cost, unless it is to be narrow.
        is_stock = type(layer).__module__.startswith("torch.") and not list(layer.children())
        is_narrowed = graphs.boundary is not None and next(layer.parameters(), None) is not None
        if (is_narrowed or not is_stock) and ".parametrizations" not in f".{name}":
            found.append((name, layer))
    return found


def _take_over(layers: Iterable[tuple[str, nn.Module]], graphs: GraphCache) -> None:
    for name, layer in layers:
        torch_internals.override_call(layer, _InnerCall(layer, name, graphs))


def _take_over_conversions(model: nn.Module, forward: Forward) -> None:
    if forward.graphs.boundary is not None:
        vars(model)[torch_internals.CONVERTING_METHOD] = forward.convert_weights


def _keep_in_copies(model: fx.GraphModule) -> None:
    """A GraphModule rebuilds itself from its graph, without its `forward`. Each has a class of its own."""
    kind: Any = type(model)
    kind.__deepcopy__ = lambda self, memo: _again(
        fx.GraphModule.__deepcopy__(self, memo), *graphs_in(self)[:1]
    )
    kind.__reduce__ = _reduce_graph_module
    kind.graph = property(_graph_of, fx.GraphModule.graph.fset)  # type: ignore[attr-defined]


def _graph_of(model: fx.GraphModule) -> fx.Graph:
    """`torch.export` interprets a GraphModule's graph, and never calls its `forward`."""
    if is_exporting() and isinstance(forward := vars(model).get("forward"), Forward):
        outer.join_export(forward.graphs, model, "")
    return fx.GraphModule.graph.fget(model)  # type: ignore[attr-defined]


def _reduce_graph_module(model: fx.GraphModule) -> tuple[Any, ...]:
    rebuild, (attributes, *rest) = fx.GraphModule.__reduce__(model)
    forward = attributes.pop("forward", None)
    attributes.pop(torch_internals.CONVERTING_METHOD, None)
    return restore_graph_module, (rebuild, (attributes, *rest), getattr(forward, "graphs", None))


def restore_graph_module(rebuild: Callable[..., Any], args: Any, graphs: GraphCache | None) -> nn.Module:
    return _again(rebuild(*args), graphs)


def _again(model: nn.Module, graphs: GraphCache | None = None) -> nn.Module:
    if graphs is not None:
        install(model, graphs)
    return model

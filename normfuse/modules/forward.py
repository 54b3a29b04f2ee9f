"""How calls of the user's own modules come to run optimized, with their classes left as they are.

The model gets a `forward` attribute, which copies and pickles keep. Its inner modules get what
`Module.compile` would give them, for the calls that do not come through it: `generate()` calls an encoder
directly, and a module that no one graph covers calls its children from its own code.
"""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from normfuse import restore_forward, torch_internals
from normfuse.frontends.job import GraphOptimizer
from normfuse.modules import outer
from normfuse.modules.boundary import HALF_TYPES, Boundary, keeping_float32, type_after
from normfuse.modules.graphs import GraphCache
from normfuse.modules.snapshot import InstanceState
from normfuse.torch_internals import dynamo

_OF_A_FUNCTION = ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__globals__")
_numbers = count()


class ForwardWrapper:
    """Takes the place of a module's `forward`, and looks like it to code that inspects it."""

    module: nn.Module
    patched: Callable[..., Any] | None
    """A `forward` that the module had as an attribute."""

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


class Forward(ForwardWrapper):
    """The `forward` of an optimized model."""

    def __init__(self, module: nn.Module, patched: Callable[..., Any] | None, graphs: GraphCache) -> None:
        """Wraps the `forward` of `module`, or `patched` if the instance had a `forward` of its own."""
        self.module, self.patched, self.graphs = module, patched, graphs
        self.name, self.calls, self.state = "", graphs.calls_of(""), InstanceState()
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
                return run(forward, module, args, kwargs, self.state)
            return boundary.results(
                boundary.call(partial(run, forward, module, state=self.state), args, kwargs)
            )
        if boundary is None:
            return forward(module, *args, **kwargs)
        result = boundary.traced_call(lambda args, kwargs: forward(module, *args, **kwargs), args, kwargs)
        return boundary.results(result, is_real=False)

    def convert_weights(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Implements `half()`, `to()` and the like: the graphs change dtype, and weights stay float32."""
        module, journal, boundary = self.module, self.graphs.journal, self.graphs.boundary
        assert boundary is not None and journal.optimizer is not None
        dtype = type_after(convert)
        half = dtype if dtype in HALF_TYPES else None
        if dtype is not None and half != boundary.dtype:
            optimizer = journal.optimizer.converting_to(str(half).removeprefix("torch.") if half else None)
            install(module, GraphCache(optimizer, journal.target, Boundary(half, dict(boundary.fits))))
            if self.state.is_frozen:
                freeze(module)
        method = getattr(type(module), torch_internals.CONVERTING_METHOD)
        return method(module, keeping_float32(convert) if half else convert, recurse)

    def _call_patched(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.patched(*args, **kwargs)  # type: ignore[misc]

    def reduce_module(self, protocol: int) -> Any:
        """The module's `__reduce_ex__`. It leaves out the methods that each new `Forward` sets again."""
        reduced: Any = type(self.module).__reduce_ex__(self.module, protocol)
        if len(reduced) > 2 and isinstance(reduced[2], dict):
            reduced = (*reduced[:2], _without_our_methods(reduced[2]), *reduced[3:])
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        # A shallow copy needs a `forward` of its own, as this one would run the original's layers.
        return (self._shallow_copy, (reduced,)) if caller.f_code is copy.copy.__code__ else reduced

    def _shallow_copy(self, reduced: Any) -> nn.Module:
        duplicate: Any = copy.copy(SimpleNamespace(__reduce_ex__=lambda _: reduced))
        own = [each for each in _with_own_calls(duplicate, self.graphs) if each[1] is duplicate]
        forward = attach(duplicate, self.patched, own, self.graphs, is_frozen=self.state.is_frozen)
        if vars(duplicate).get("forward") is self:
            vars(duplicate)["forward"] = forward
        return duplicate

    def _parts(self) -> tuple[Any, ...]:
        """The arguments that rebuild this object. While they are restored, only the layers are complete."""
        return self.module, self.patched, _with_own_calls(self.module, self.graphs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        """Gives the copy the same graphs, as guards test a module's structure and weights go by value."""
        module, patched, layers = copy.deepcopy(self._parts(), memo)
        return attach(module, patched, layers, self.graphs, is_frozen=self.state.is_frozen)

    def __reduce__(self) -> tuple[Any, ...]:
        journal, boundary = self.graphs.journal, self.graphs.boundary
        assert journal.optimizer is not None
        settings = {"target": journal.target, "boundary": boundary and boundary.to_dict()}
        return restore_forward, (journal.optimizer.to_dict() | settings, *self._parts())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a `Forward` from a module that was saved in format version 2."""
        Forward.__init__(self, state["module"], state["patched"], state["graphs"])
        _take_over(state["layers"], self.graphs, is_frozen=False)


_classes: weakref.WeakKeyDictionary[GraphCache, type[Forward]] = weakref.WeakKeyDictionary()


def _class_of_its_own() -> type[Forward]:
    """A subclass of `Forward` whose `__call__` has its own code object.

    An outer `torch.compile` limits the number of graphs for each code object, and models must not share that
    limit.
    """
    code = Forward.__call__.__code__.replace(co_name=f"normfuse_forward_{next(_numbers)}")
    return type("Forward", (Forward,), {"__call__": FunctionType(code, globals()), "__module__": __name__})


class _InnerCall:
    def __init__(self, module: nn.Module, name: str, graphs: GraphCache, state: InstanceState) -> None:
        self._module, self.name, self.graphs = weakref.ref(module), name, graphs
        self.calls, self.state = graphs.calls_of(name), state

    @property
    def module(self) -> Any:
        return self._module()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles as None, because a parametrized layer copies all its attributes, even this."""
        return type(None), ()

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
                return run(torch_internals.call_with_hooks, module, args, kwargs, self.state)
            # Its results stay float32, as they may be part of a stream.
            return boundary.call(
                partial(run, torch_internals.call_with_hooks, module, state=self.state), args, kwargs
            )
        return torch_internals.call_with_hooks(module, *args, **kwargs)


def _join_compile(context: Any) -> None:
    entry = dynamo.traced_local(context, "self")
    outer.join_compile(entry.graphs, entry.module, entry.name, entry.state)


def install(model: nn.Module, graphs: GraphCache) -> None:
    uninstall(model)
    vars(model)["forward"] = attach(model, vars(model).get("forward"), _with_own_calls(model, graphs), graphs)


def attach(
    model: nn.Module,
    patched: Callable[..., Any] | None,
    layers: Iterable[tuple[str, nn.Module]],
    graphs: GraphCache,
    *,
    is_frozen: bool = False,
) -> Forward:
    """Takes over the calls of `layers` and the copying of `model`. Returns the model's new `forward`."""
    forward = Forward(model, patched, graphs)
    forward.state.is_frozen = is_frozen
    _take_over(layers, graphs, is_frozen=is_frozen)
    if graphs.boundary is not None:
        vars(model)[torch_internals.CONVERTING_METHOD] = forward.convert_weights
    if isinstance(model, fx.GraphModule):
        _keep_in_copies(model)
    else:
        vars(model)["__reduce_ex__"] = forward.reduce_module
    return forward


def restore(optimizer: GraphOptimizer, record: Mapping[str, Any], *parts: Any) -> Forward:
    """Rebuilds the `forward` of a saved model from what `Forward.__reduce__` stored."""
    boundary = record["boundary"] and Boundary.from_dict(record["boundary"])
    model, patched, layers = parts
    return attach(model, patched, layers, GraphCache(optimizer, record["target"], boundary))


def uninstall(model: nn.Module) -> None:
    """Removes the optimization from a model, and from any submodule that was optimized on its own."""
    for module in model.modules():
        if isinstance(torch_internals.call_override(module), _InnerCall):
            torch_internals.override_call(module, None)
        for method in vars(module).keys() - _without_our_methods(vars(module)).keys():
            del vars(module)[method]
        if isinstance(forward := vars(module).get("forward"), Forward):
            del vars(module)["forward"]
            vars(module).update({} if forward.patched is None else {"forward": forward.patched})


def freeze(model: nn.Module) -> None:
    for module in model.modules():
        entry = vars(module).get("forward")
        # A library may have wrapped the model's `forward` in one of its own.
        wrapped = getattr(vars(module).get("__reduce_ex__"), "__self__", None)
        for each in (entry, wrapped, torch_internals.call_override(module)):
            if isinstance(each, Forward | _InnerCall):
                each.state.is_frozen = True


def graphs_in(model: nn.Module) -> list[GraphCache]:
    """The graph caches of a model and of its separately optimized submodules."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return list(dict.fromkeys(forward.graphs for forward in forwards if isinstance(forward, Forward)))


def half_types(model: nn.Module) -> frozenset[str]:
    """The names of the 16-bit dtypes that a model's graphs run in, which its parameters do not show."""
    dtypes = (graphs.boundary.dtype for graphs in graphs_in(model) if graphs.boundary)
    return frozenset(str(dtype).removeprefix("torch.") for dtype in dtypes if dtype)


def _with_own_calls(model: nn.Module, graphs: GraphCache) -> list[tuple[str, nn.Module]]:
    # The model's own hooks, such as that of weight norm, run outside its `forward`.
    found = [("", model)] if torch_internals.forward_pre_hooks(model) else []
    for name, layer in list(model.named_modules())[1:]:
        # One stock layer on its own gains less than a graph's guards cost, unless it is to be converted.
        is_stock = type(layer).__module__.startswith("torch.") and not list(layer.children())
        is_converted = graphs.boundary is not None and next(layer.parameters(), None) is not None
        if (is_converted or not is_stock) and ".parametrizations" not in f".{name}":
            found.append((name, layer))
    return found


def _take_over(layers: Iterable[tuple[str, nn.Module]], graphs: GraphCache, *, is_frozen: bool) -> None:
    for name, layer in layers:
        torch_internals.override_call(
            layer, _InnerCall(layer, name, graphs, InstanceState(is_frozen=is_frozen))
        )


def _without_our_methods(attributes: dict[str, Any]) -> dict[str, Any]:
    names = ("__reduce_ex__", torch_internals.CONVERTING_METHOD)
    ours = [name for name in names if isinstance(getattr(attributes.get(name), "__self__", None), Forward)]
    return {name: value for name, value in attributes.items() if name not in ours}


def _keep_in_copies(model: fx.GraphModule) -> None:
    """Makes copies and pickles of a GraphModule stay optimized.

    A GraphModule rebuilds itself from its graph and would lose our `forward`. Each instance has a class of
    its own, so patching the class affects no other.
    """
    kind: Any = type(model)
    kind.__deepcopy__, kind.__reduce__ = _copy_graph_module, _reduce_graph_module
    kind.graph = property(_graph_of, fx.GraphModule.graph.fset)  # type: ignore[attr-defined]


def _graph_of(model: fx.GraphModule) -> fx.Graph:
    """The `graph` property of an optimized GraphModule. An export reads it instead of calling `forward`."""
    if is_exporting() and isinstance(forward := vars(model).get("forward"), Forward):
        outer.join_export(forward.graphs, model, "")
    return fx.GraphModule.graph.fget(model)  # type: ignore[attr-defined]


def _copy_graph_module(model: fx.GraphModule, memo: dict[int, Any]) -> nn.Module:
    duplicate = fx.GraphModule.__deepcopy__(model, memo)
    if isinstance(forward := vars(model).get("forward"), Forward):
        install(duplicate, forward.graphs)
        if forward.state.is_frozen:
            freeze(duplicate)
    return duplicate


def _reduce_graph_module(model: fx.GraphModule) -> tuple[Any, ...]:
    rebuild, (attributes, *rest) = fx.GraphModule.__reduce__(model)
    attributes = _without_our_methods(attributes)
    state = {"forward": attributes.pop("forward")} if "forward" in attributes else None
    return rebuild, (attributes, *rest), state


def restore_graph_module(rebuild: Callable[..., Any], args: Any, graphs: GraphCache | None) -> nn.Module:
    """Reads a GraphModule that was saved in version 2."""
    model = rebuild(*args)
    if graphs is not None:
        install(model, graphs)
    return model

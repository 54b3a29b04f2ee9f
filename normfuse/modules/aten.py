"""Lowers a Dynamo graph to an ATen graph with the same inputs, outputs and side effects."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.frontends.torch import functional
from normfuse.frontends.torch.copying import first_line, is_ours
from normfuse.modules import fast_paths
from normfuse.torch_internals import dynamo

ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD = "_enter_autocast", "_exit_autocast", "_set_grad_enabled"
# Calls without a result that an ATen graph keeps, or can do without.
_STATEMENTS = {ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD, "_log_api_usage_once", "_check", "_assert_async"}
_GET_DATA = "_get_data_attr"
"""What Dynamo calls for `tensor.data`."""
NEEDS_GRADIENTS = "gradients are needed"


class Untraceable(Exception):
    """The call cannot be captured as a graph. The message says why, as a clause."""


def attributes_of(graph: fx.GraphModule) -> dict[str, Tensor]:
    """The weights that a Dynamo graph holds itself, as it does for Inductor's freezing."""
    return dict((*graph.named_parameters(), *graph.named_buffers()))


def to_aten(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    names: Mapping[int, str],
    *,
    root: str = "",
    opens_fast_paths: bool = False,
) -> fx.GraphModule:
    """Traces an ATen graph that takes `inputs` and then the graph's attributes. Call it in a backend.

    `names` has the name of each of the user's modules, by its id. `root` names the one that was called.
    """
    attributes = attributes_of(graph)
    _require_traceable(graph.graph, [*inputs, *attributes.values()])
    mode = torch_internals.TracingContext.get().fake_mode
    fakes = list(map(dynamo.fake_input, graph.graph.find_nodes(op="placeholder"), inputs))
    fakes += [mode.from_tensor(tensor, static_shapes=True) for tensor in attributes.values()]
    interpreter = _Naming(graph, names, fast_paths.DECOMPOSITIONS if opens_fast_paths else {})

    def run(*values: Any) -> Any:
        held = {f"graph.{name}": value for name, value in zip(attributes, values[len(inputs) :], strict=True)}
        return torch.func.functional_call(_Holder(graph, interpreter), held, values[: len(inputs)])

    try:
        with mode, torch_internals.enable_python_dispatcher():
            traced = torch_internals.make_fx(run, pre_dispatch=True)(*fakes)
            functional.simplify(traced.graph)
    except Exception as error:
        if is_ours(error):
            raise
        raise Untraceable(f"torch cannot trace its operators ({first_line(error)})") from error
    _drop_idle_autocast(traced.graph)
    for node in list(traced.graph.nodes):
        if root and not node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {root: (root, nn.Module)}
        if name_of(node).startswith(("_assert_scalar", "sym_constrain_range")):
            traced.graph.erase_node(node)  # These only bound sizes, which the operators check anyway.
    traced.recompile()
    return traced


def fix_pinned_sizes(graph: fx.Graph, *, guesses_widths: bool) -> None:
    """Makes free sizes static if a layer's width depends on them, as it does after a flatten.

    Dynamo only guards their product, and a norm cannot fold across a flatten of unknown sizes. With
    `guesses_widths`, the last axis of a hand-written norm counts as a width too, since a kernel needs one.
    """
    channel_axes = {torch.ops.aten.linear.default: -1, torch.ops.aten.batch_norm.default: 1}
    layers = [node for node in graph.nodes if node.target in channel_axes]
    layers += [node for node in graph.nodes if guesses_widths and _is_statistic_of_rows(node)]
    widths = (node.all_input_nodes[0].meta["val"].shape[channel_axes.get(node.target, -1)] for node in layers)
    pinned = {s for width in widths if isinstance(width, torch.SymInt) for s in width.node.expr.free_symbols}
    for value in (node.meta.get("val") for node in graph.find_nodes(op="placeholder")):
        for size in value.shape if isinstance(value, Tensor) else ():
            if isinstance(size, torch.SymInt) and size.node.expr in pinned:
                int(size)  # Asking for the number adds a guard on it.


def _is_statistic_of_rows(node: fx.Node) -> bool:
    if name_of(node).partition(".")[0] not in ("mean", "var", "linalg_vector_norm"):
        return False
    named, rank = functional.arguments(node), node.all_input_nodes[0].meta["val"].dim()
    return rank > 0 and bool(named.get("keepdim")) and list(named["dim"] or ()) in ([-1], [rank - 1])


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


class _Holder(nn.Module):
    def __init__(self, graph: fx.GraphModule, interpreter: fx.Interpreter) -> None:
        super().__init__()
        self.graph, self.interpreter = graph, interpreter

    def forward(self, *inputs: Any) -> Any:
        return self.interpreter.run(*inputs)


class _Naming(fx.Interpreter):
    """Gives the nodes that are being recorded the names of the layers that made them."""

    def __init__(
        self, graph: fx.GraphModule, names: Mapping[int, str], decompositions: Mapping[str, Any]
    ) -> None:
        super().__init__(graph)
        self._decompositions = decompositions
        self._names, self.extra_traceback = {str(key): name for key, name in names.items()}, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == _GET_DATA:  # It is no operator, so the trace would keep its fake result as a constant.
            return args[0].detach()
        return self._decompositions.get(name, target)(*args, **kwargs)

    def run_node(self, n: fx.Node) -> Any:
        recording = torch_internals.get_proxy_mode().tracer.graph
        last = next(iter(reversed(recording.nodes)), None)
        result = super().run_node(n)
        if name_of(n) == "group_norm" and n.args:
            _keep_channels_last(self.env[n.all_input_nodes[0]], result, next(iter(reversed(recording.nodes))))
        stack = {}
        for key, (source, kind) in n.meta.get("nn_module_stack", {}).items():
            name = self._names.get(key.partition("@")[0], source.partition("].")[2])
            stack[key] = (name, kind)
        for node in reversed(recording.nodes):
            if node is last:
                break
            node.meta["nn_module_stack"] = stack
        return result


def _keep_channels_last(x: Tensor, y: Tensor, node: fx.Node) -> None:
    """Gives a fake group norm's result the channels-last strides that the real one has on a CPU."""
    with torch_internals.dispatch_modes_disabled():
        if (
            x.device.type == "cpu"
            and x.dim() in (4, 5)
            and x.movedim(1, -1).is_contiguous()
            and not x.is_contiguous()
        ):
            for fake in (y, node.meta["val"]):
                fake.as_strided_(x.shape, x.stride())


def _require_traceable(graph: fx.Graph, inputs: Sequence[Any]) -> None:
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    calls = [node for node in graph.nodes if node.op == "call_function"]
    enables_grad = torch.is_grad_enabled() or any(name_of(n) == SET_GRAD and n.args[0] for n in calls)
    if enables_grad and any(tensor.requires_grad for tensor in tensors):
        raise Untraceable(NEEDS_GRADIENTS)
    for tensor in tensors:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            raise Untraceable(
                "it reads a tensor that is quantized, sparse, nested, empty of data or a subclass"
            )
    # Where a size depends on data, Dynamo assumes what it must and asserts it. Its graph could refuse a call.
    if any(
        name_of(n).startswith("_assert_scalar") and re.search(r"\b(Eq|Ne)\(", str(n.args[1])) for n in calls
    ):
        raise Untraceable("it combines sizes that depend on the values in a tensor")
    for node in calls:
        is_recorded = node.target is operator.setitem or torch_internals.schema(node.target)
        if node.meta.get("example_value") is None and not is_recorded and name_of(node) not in _STATEMENTS:
            raise Untraceable(f"it has a side effect that a graph cannot keep ({name_of(node)})")


def _drop_idle_autocast(graph: fx.Graph) -> None:
    """Removes blocks that turn autocast off when it is off already, as they would only split the graph."""
    switches = [node for node in graph.nodes if name_of(node) in (ENTER_AUTOCAST, EXIT_AUTOCAST)]
    enables = any(name_of(node) == ENTER_AUTOCAST and node.args[2] for node in switches)
    if not enables and not torch_internals.any_autocast_enabled():
        for node in reversed(switches):
            graph.erase_node(node)

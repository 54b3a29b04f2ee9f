"""An outer `torch.compile` or `torch.export` traces the user's own code. Its graph is then rewritten."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.frontends.torch import functional
from normfuse.frontends.torch.write_target import Consumer
from normfuse.modules import aten, inductor, tracer
from normfuse.modules.aten import Untraceable
from normfuse.modules.graphs import GraphCache, is_training, layer_names, warn_of_lost_rewrites, weight_names
from normfuse.modules.snapshot import InstanceState
from normfuse.modules.traced import Rewriting, TracedGraph
from normfuse.support import threads
from normfuse.torch_internals import dynamo

_EDIT, _WAS_USED = "normfuse_edit", "normfuse_was_used"


@dataclass
class _Traced:
    """The optimized modules that an outer tracer has met in one graph."""

    graphs: GraphCache
    name: str
    layers: dict[int, str] = field(default_factory=dict)
    weights: dict[int, str] = field(default_factory=dict)

    def add(self, module: nn.Module, name: str) -> None:
        if id(module) not in self.layers:
            self.layers |= layer_names(module, name)
            self.weights |= weight_names(module, name)


def join_compile(graphs: GraphCache, module: nn.Module, name: str, state: InstanceState) -> None:
    """Puts the rewrite before the backend of an outer `torch.compile` that is tracing a call of `module`."""
    output = dynamo.traced_frame().output
    if tracer.is_tracing() or is_training(module) or graphs.unsupported:
        return
    if output.export:
        warn_of_lost_rewrites("torch.export with strict=True", graphs)
        return
    if not isinstance(output.compiler_fn, _BeforeBackend):
        output.compiler_fn = _BeforeBackend(output.compiler_fn, _Traced(graphs, name), state)
    output.compiler_fn.traced.add(module, name)


class _BeforeBackend:
    def __init__(self, backend: Callable[..., Any], traced: _Traced, state: InstanceState) -> None:
        self.backend, self.traced, self._state = backend, traced, weakref.ref(state)
        self.__name__ = getattr(backend, "__name__", "normfuse")

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            module = aten.to_aten(
                graph, inputs, self.traced.layers, opens_fast_paths=self.traced.graphs.converts
            )
        except Untraceable as obstacle:
            self.traced.graphs.calls_of(self.traced.name).counts[f"in torch.compile, {obstacle}"] += 1
            return self.backend(graph, inputs)
        frozen = list(aten.attributes_of(graph).values())
        known = self.traced.weights
        names = {
            index: known[id(value)] for index, value in enumerate((*inputs, *frozen)) if id(value) in known
        }
        optimize = partial(self.traced.graphs.journal.optimize, self.traced.name)
        traced = TracedGraph(module, names, optimize, partial(_compile, self.backend, frozen))
        traced.consumer = Consumer.INDUCTOR if inductor.is_inductor(self.backend) else Consumer.OTHER
        if frozen and traced.consumer is Consumer.INDUCTOR:
            return self._for_freezing(traced, inputs, frozen)
        return partial(self._run, traced, tuple(frozen))

    def _run(self, traced: TracedGraph, held: tuple[Tensor, ...], *given: Any) -> Any:
        """Runs the graph. Even a frozen model gets its first rewrite, as the user has asked to compile it."""
        args, is_frozen = given + held, getattr(self._state(), "is_frozen", False)
        return traced.choose(args, may_fold=not (is_frozen and traced.rewrites)).run(*args)

    def _for_freezing(self, traced: TracedGraph, inputs: Sequence[Any], frozen: Sequence[Tensor]) -> Any:
        """Folds the weights once, for Inductor's freezing, by which the user declares them constant."""
        given = [
            value if index in traced.weight_names else None for index, value in enumerate((*inputs, *frozen))
        ]
        for index in range(len(inputs)):  # Inductor does not freeze these.
            traced.weight_names.pop(index, None)
        with torch_internals.TracingContext.get().fake_mode.shape_env.suppress_guards():
            rewriting = Rewriting(traced, given, is_real=False)
            changes = self.traced.graphs.journal.settle(self.traced.name, rewriting)
            module = _holding(rewriting.assemble(changes).graph, frozen)
        inductor.keep_kernels(module)
        return self.backend(module, inputs)


def _holding(module: fx.GraphModule, frozen: Sequence[Tensor]) -> fx.GraphModule:
    """Turns the last inputs back into attributes, and new weights into parameters, for Inductor to freeze."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        delattr(module, name)
        module.register_parameter(name, nn.Parameter(buffer, requires_grad=False))
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    for node, tensor in zip(placeholders[len(placeholders) - len(frozen) :], frozen, strict=True):
        if node.users:
            if isinstance(tensor, nn.Parameter):
                module.register_parameter(node.name, tensor)
            else:
                module.register_buffer(node.name, tensor)
            with graph.inserting_before(min(node.users)):
                node.replace_all_uses_with(graph.create_node("get_attr", node.name))
        graph.erase_node(node)
    return fx.GraphModule(module, graph)


def _compile(backend: Any, frozen: Sequence[Tensor], module: fx.GraphModule) -> Callable[..., Any]:
    """Compiles a rewritten graph with the user's backend. It needs a new trace, as folding comes after it."""
    module = _holding(module, frozen)
    placeholders = module.graph.find_nodes(op="placeholder")
    used = [index for index, node in enumerate(placeholders) if node.users]
    for node in placeholders:
        if not node.users:
            module.graph.erase_node(node)
    if inductor.is_inductor(backend):
        inductor.keep_kernels(module)
    module.recompile()
    compiled = torch.compile(module, backend=backend)
    return lambda *args: compiled(*[args[index] for index in used])


def join_export(graphs: GraphCache, module: nn.Module, name: str) -> None:
    """Has an outer `torch.export` rewrite its graph. Call it before `module` runs on the fake tensors."""
    if is_training(module) or graphs.unsupported:
        return
    # All threads see the tracer of an export, but only the exporting one is in its fake mode.
    mode = torch_internals.get_proxy_mode() if torch_internals.dispatch_mode_count() else None
    if mode is None or not mode.pre_dispatch:
        return
    recorder = mode.tracer
    if not hasattr(recorder, _EDIT):
        setattr(recorder, _EDIT, _Traced(graphs, name))
        prefix = next((path for path, _ in reversed(recorder.module_stack.values())), "")
        torch_internals.when_traced(recorder, partial(_edit_export, recorder, prefix))
    getattr(recorder, _EDIT).add(module, name)
    # The module holds fake weights for now, and only the tracer knows their placeholders.
    for fake in (*module.parameters(), *module.buffers()):
        if (slot := recorder.tensor_tracker.get(fake)) is not None:
            slot.proxy.node.meta[_EDIT] = fake


def _edit_export(recorder: Any, prefix: str) -> None:
    found: _Traced = getattr(recorder, _EDIT)
    graph, root = recorder.graph, recorder.root
    placeholders = graph.find_nodes(op="placeholder")
    fakes = {index: node.meta.pop(_EDIT) for index, node in enumerate(placeholders) if _EDIT in node.meta}
    mode = torch_internals.detect_fake_mode([node.meta.get("val") for node in placeholders])
    reals = torch_internals.real_tensors(mode)
    weights = {index: reals[id(fake)] for index, fake in fakes.items() if id(fake) in reals}
    if any(tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter) for tensor in weights.values()):
        return
    with threads.turn(), mode.shape_env.suppress_guards():
        functional.simplify(graph)
        copy, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        copy.output(copy.graph_copy(graph, copies))
        _rename_layers(copy, prefix, found.name)
        names = {index: found.weights[id(fakes[index])] for index in weights}
        traced = TracedGraph(fx.GraphModule(root, copy), names, partial(found.graphs.journal.optimize, ""))
        traced.consumer = Consumer.OTHER
        rewriting = Rewriting(
            traced, [weights.get(index) for index in range(len(placeholders))], is_real=False
        )
        changes = found.graphs.journal.settle(found.name, rewriting)
        for index in weights:
            placeholders[index].meta[_WAS_USED] = bool(placeholders[index].users)
        torch_internals.before_program(_drop_folded_weights)
        rewriting.splice_into(root, {new: old for old, new in copies.items()}, changes)
        stack: Any = {}
        for node in graph.nodes:
            stack = node.meta.get("nn_module_stack") or stack
            stack = stack[_EDIT][1] if _EDIT in stack else stack
            if node.op not in ("placeholder", "output"):
                node.meta["nn_module_stack"] = stack
        functional.describe_new_nodes(graph, root, mode)


def _drop_folded_weights(module: fx.GraphModule, signature: Any, state_dict: dict[str, Any]) -> bool:
    """Removes folded weights from a program, which would otherwise accept new values and ignore them.

    Returns False, and changes nothing, if the program comes from another export.
    """
    inputs = module.graph.find_nodes(op="placeholder") if isinstance(module, fx.GraphModule) else []
    if not any(_WAS_USED in node.meta for node in inputs):
        return False
    specs = dict(zip(inputs, signature.input_specs, strict=True))
    stored = {node: id(state_dict[spec.target]) for node, spec in specs.items() if spec.target in state_dict}
    # A tied weight has an input for each of its names.
    folded = {stored.get(node) for node in inputs if node.meta.pop(_WAS_USED, False) and not node.users}
    for node, weight in stored.items():
        if weight in folded and not node.users:
            del state_dict[specs.pop(node).target]
            module.graph.erase_node(node)
    signature.input_specs[:] = specs.values()
    module.recompile()
    return True


def _rename_layers(graph: fx.Graph, prefix: str, name: str) -> None:
    """Renames each node's layer as in the optimized model, which remarks and skip lists refer to.

    Export's own module stack is kept inside the new one, to be restored afterwards.
    """
    for node in graph.nodes:
        stack = node.meta.get("nn_module_stack", {})
        path = next((path for path, _ in reversed(stack.values())), "")
        if prefix and f"{path}.".startswith(f"{prefix}."):
            path = path[len(prefix) + 1 :]
        node.meta["nn_module_stack"] = {_EDIT: (".".join(filter(None, (name, path))), stack)}

"""Runs the passes on one layer and its batch norm at a time, and writes the new weights into the layer."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.frontends.job import Attempt, Change, Compile
from normfuse.frontends.torch import exported, functional, probing, trees
from normfuse.frontends.torch.accepting import accept_module
from normfuse.frontends.torch.copying import is_ours, own_copy
from normfuse.frontends.torch.rewriting import rewrite
from normfuse.modules import aten, notes, pieces
from normfuse.modules.job import UsingModule
from normfuse.modules.plain import checkpoints, pairs, paths, reparametrized, source
from normfuse.modules.plain.wiring import CONVS, LAYERS, Wiring, is_batch_norm
from normfuse.passes.committer import skips
from normfuse.passes.remarks import Outcome, Reason, Remark

_NO_PAIR = "no convolution or linear layer is its only neighbour in every call of the modules that hold it"
_NO_STOCK_LAYER = "a stock layer cannot take it in"
_NEEDS_BATCH = "These folds hold for batched inputs of the example's rank, as batch norm reads axis 1: {}."


@dataclass
class _Edit:
    model: nn.Module
    compile_: Compile
    remarks: dict[tuple[str, str], Remark] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


class PlainJob:
    target = "portable"

    def __init__(self, model: nn.Module, example: Any, skip: Sequence[str]) -> None:
        """Copy the model and bake its reparametrized weights.

        `example` is the arguments of a call, or a function that uses the model.
        """
        self._original, self._example = accept_module(model), example
        with probing.neutral_modes():
            self._base, self._baked = own_copy(model), list[Remark]()
            for name, layer in list(self._base.named_modules()):
                if not any(skips(glob, each) for glob in skip for each in (name, "bake")):
                    kinds = reparametrized.remove(layer)
                    self._baked += [
                        Remark(name, kind, Outcome.BAKED, "into a plain weight") for kind in kinds
                    ]
            self._wiring = pairs.wiring_of(self._base, self._use)

    @probing.neutral_modes()
    def attempt(self, compile_: Compile) -> Attempt:
        edit = _Edit(own_copy(self._base), compile_)
        modules = dict(edit.model.named_modules())
        for name, layer in modules.items():
            if isinstance(layer, LAYERS) and not _is_stock(layer) and _only_changes_its_weight(layer):
                self._rewrite(edit, name, [name])
        found = list(self._wiring.pairs())
        candidates = [(a, b, [a, b]) for a, b in found] + [(b, a, [a, b]) for a, b in found]
        assuming = []
        for layer, norm, order in candidates:
            is_pair = _is_stock(modules[layer]) and is_batch_norm(edit.model.get_submodule(norm))
            if is_pair and self._rewrite(edit, layer, order) and _rank(modules[layer]) < 4:
                assuming.append(norm)
        remarks = [*self._baked, *edit.remarks.values(), *_left(edit, self._wiring)]
        edit.notes += [_NEEDS_BATCH.format(", ".join(assuming))] if assuming else []
        checkpoints.refuse_unfit(
            edit.model, [each.name for each in remarks if each.outcome is not Outcome.KEPT]
        )
        return Attempt(edit.model, remarks, edit.notes, edit.changes)

    @property
    def example_inputs(self) -> Any:
        """The example, as `optimize` takes it."""
        return self._example if callable(self._example) else self._example[1] or self._example[0]

    def pair(self, model: Any) -> tuple[Any, Any, Any]:
        if callable(self._example):
            return UsingModule(self._original, self._example), UsingModule(model, self._example), ()
        return self._original, model, self.example_inputs

    def also_left(self, attempt: Attempt, found: Sequence[Remark]) -> list[Remark]:
        """Remarks on the norms that were `found` in the attempt's model, and that it says nothing of."""
        known = {each.name for each in attempt.remarks if each.outcome is Outcome.KEPT}
        return [_kept(each.name, each.kind, _NO_STOCK_LAYER) for each in found if each.name not in known]

    def _use(self, model: nn.Module) -> Any:
        if callable(self._example):
            return self._example(model)
        args, kwargs = trees.clone(self._example)
        return model(*args, **kwargs)

    def _rewrite(self, edit: _Edit, name: str, order: Sequence[str]) -> bool:
        """Tries to do the work of the modules in `order` in the layer `name` alone."""
        layer: Any = edit.model.get_submodule(name)
        chain = {each: edit.model.get_submodule(each) for each in order}
        ranks = self._wiring.ranks[name] or ({_rank(layer)} if isinstance(layer, CONVS) else set())
        if len(order) > 1 and ranks != {_rank(layer)}:
            return False
        x = _input_for(layer)
        # A subclass of batch norm may apply its children, such as an activation.
        rest = {each: nn.Sequential(*m.children()) for each, m in chain.items() if each != name}
        stock = copy.copy(layer)
        stock.__class__ = next(kind for kind in LAYERS if isinstance(layer, kind))
        before = _flat_graph(chain, x)
        wanted = _flat_graph({each: rest.get(each, stock) for each in order}, x)
        if before is None or wanted is None:
            return False
        after, compiled = rewrite(before, self.target, edit.compile_, f"{'>'.join(order)}/", ("fuse",))
        weights = _weights_if_same_steps(after, wanted)
        for remark in compiled.remarks:
            if weights is not None or remark.outcome is Outcome.KEPT:
                edit.remarks[remark.name, remark.kind] = remark
        if weights is None or not compiled.regions:
            return False
        if why := self._wiring.exposed.get(name) or _why_more_than_a_norm(chain, name):
            for remark in compiled.remarks:
                edit.remarks[remark.name, remark.kind] = _kept(remark.name, remark.kind, why)
            return False
        edit.notes += compiled.notes
        edit.changes.append(Change(before, after, compiled.regions, (x,)))
        _make_stock(layer, type(stock), *weights)
        for each, children in rest.items():
            edit.model.set_submodule(each, (children if len(children) else nn.Identity()).eval())
        return True


def _is_stock(layer: nn.Module) -> bool:
    return type(layer) in LAYERS


def _rank(layer: Any) -> int:
    return 2 + len(getattr(layer, "kernel_size", ()))


def _input_for(layer: Any) -> Tensor:
    if isinstance(layer, nn.Linear):
        shape = [2, layer.in_features]
    else:
        pads = layer.padding if isinstance(layer.padding, tuple) else (0,) * len(layer.kernel_size)
        sizes = zip(layer.kernel_size, layer.dilation, pads, strict=True)
        shape = [2, layer.in_channels, *(taps * step + 2 * pad + 1 for taps, step, pad in sizes)]
    return exported.stand_in(shape, layer.weight.dtype, layer.weight.device)


def _only_changes_its_weight(layer: nn.Module) -> bool:
    """Whether a subclass has one path, on which nothing but the layer's own operator looks at the input."""
    inputs = graph.find_nodes(op="placeholder") if (graph := _only_path(layer)) else []
    readers = [user for x in inputs for user in x.users]
    return len(readers) == 1 and aten.name_of(readers[0]).startswith(("conv", "linear"))


def _why_more_than_a_norm(chain: Mapping[str, nn.Module], layer: str) -> str | None:
    for name, norm in chain.items():
        if name != layer and not type(norm).__module__.startswith("torch.nn.") and not _only_path(norm):
            return f"{type(norm).__name__}.forward may do something else for another input"
    return None


def _only_path(module: nn.Module) -> fx.Graph | None:
    """The fx graph of a module's `forward` if every call takes the same path, and otherwise None."""
    forward = type(module).forward
    # Tracing cannot see a test of an argument's type or identity.
    if len(inspect.signature(forward).parameters) != 2 or "isinstance" in source.names(forward.__code__):
        return None
    graphs = paths.paths_of(own_copy(module), forward) or []
    return graphs[0] if len(graphs) == 1 else None


def _flat_graph(chain: Mapping[str, nn.Module], x: Tensor) -> fx.GraphModule | None:
    """Traces the modules in `chain`, applied in order, as one functional graph. None if that fails."""

    def run(x: Tensor) -> tuple[Tensor]:
        graph = torch_internals.get_proxy_mode().tracer.graph
        for name, module in chain.items():
            x = module(x)
            for node in graph.nodes:
                node.meta.setdefault("nn_module_stack", {name: (name, type(module))})
        return (x,)

    try:
        with torch.no_grad():
            traced = torch_internals.make_fx(run, pre_dispatch=True)(x)
    except Exception as error:
        if is_ours(error):
            raise
        return None
    functional.simplify(traced.graph)
    found = pieces.cut(traced.graph, under_autocast=False)
    if len(found) != 1 or found[0].outputs != traced.graph.output_node().all_input_nodes:
        return None
    stored = traced.graph.find_nodes(op="get_attr")
    return found[0].flat({node: (f"{node.name}_", getattr(traced, node.target).detach()) for node in stored})


def _weights_if_same_steps(after: fx.GraphModule, wanted: fx.GraphModule) -> list[Tensor | None] | None:
    """The weight and the bias with which the stock layers compute `after`."""
    ours, theirs = ([n for n in each.graph.nodes if n.op == "call_function"] for each in (after, wanted))
    if list(map(_settings, ours)) != list(map(_settings, theirs)):
        return None
    (layer,) = (node for node in ours if aten.name_of(node).startswith(("conv", "linear")))
    operands = [functional.arguments(layer)[name] for name in ("weight", "bias")]
    if any(node is not None and node.op != "get_attr" for node in operands):
        return None
    return [None if node is None else getattr(after, node.target) for node in operands]


def _settings(node: fx.Node) -> Any:
    named = functional.arguments(node) if torch_internals.schema(node.target) else {}
    values = {k: v for k, v in named.items() if k != "bias" and not isinstance(v, fx.Node)}
    return node.target, values


def _make_stock(layer: Any, kind: type, weight: Any, bias: Tensor | None) -> None:
    trains = layer.weight.requires_grad
    for table in torch_internals.tables(layer).values() if type(layer) is not kind else ():
        table.clear()
    layer.__class__ = kind
    layer.register_parameter("weight", nn.Parameter(weight.clone(), trains))
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.clone(), trains))


def _left(edit: _Edit, wiring: Wiring) -> Iterator[Remark]:
    named = {name for name, _ in edit.remarks}
    for name, module in edit.model.named_modules():
        if name in named or ".parametrizations." in f".{name}.":
            continue
        for kind in notes.norms_in(module):
            if is_batch_norm(module):
                neighbours = sorted(filter(None, wiring.sources[name] | wiring.readers.get(name, set())))
                yield _kept(name, kind, wiring.why_seen(name, *neighbours) or _NO_PAIR)
            else:
                yield _kept(name, kind, _NO_STOCK_LAYER)


def _kept(name: str, kind: str, why: str) -> Remark:
    return Remark(name, kind, Outcome.KEPT, why, Reason.NO_ABSORBER)

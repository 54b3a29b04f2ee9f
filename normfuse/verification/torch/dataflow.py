"""A flat, functional ATen graph as a dataflow."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch import fx

from normfuse.frontends.torch.copying import first_line
from normfuse.frontends.torch.probing import forked_generators, neutral_modes, node_draws
from normfuse.verification.inputs.signature import Dim, InputSpec
from normfuse.verification.obstacles import is_obstacle
from normfuse.verification.running.dataflow import CannotRun, Dataflow, Step, Values, constant_step
from normfuse.verification.torch.gpu import CheckedIndices, without_tf32
from normfuse.verification.torch.perturbed import call_in_float64, edit_floats
from normfuse.verification.torch.tensors import to_array, to_tensor

aten = torch.ops.aten


class FxDataflow(Dataflow):
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, graph = module, module.graph
        self._nodes = {node.name: node for node in graph.nodes}
        known = {node.name: node.meta.get("val") for node in graph.nodes}
        self._devices = {
            name: value.device for name, value in known.items() if isinstance(value, torch.Tensor)
        }
        self._usual_device = mode([*self._devices.values(), torch.device("cpu")])
        seeds = count()
        steps = [
            _step(module, node, seeds) for node in graph.nodes if node.op not in ("placeholder", "output")
        ]
        results: list[fx.Node] = []
        fx.map_arg(graph.output_node().args, results.append)
        inputs = graph.find_nodes(op="placeholder")
        super().__init__((node.name for node in inputs), steps, (node.name for node in results))

    def to_array(self, value: Any) -> Any:
        return to_array(value)

    def from_array(self, name: str, array: Any) -> Any:
        return to_tensor(array, self._devices.get(name, self._usual_device))

    def seeded(self) -> AbstractContextManager[None]:
        """A context in which every run draws the same random numbers.

        It does nothing if the graph draws none.
        """
        is_random = any(map(node_draws, self._nodes.values()))
        return forked_generators(0) if is_random else nullcontext()

    def edit_floats(self, value: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
        return edit_floats(value, change)

    def feeds(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.inputs, map(to_array, arguments), strict=True))

    def call(self, feeds: Values) -> dict[str, Any]:
        """The outputs by name, with the random numbers that the module itself would draw."""
        with torch_errors(), without_tf32():
            results = self._module(*(self.from_array(name, feeds[name]) for name in self.inputs))
        returned: list[Any] = []
        fx.node.map_aggregate(self._module.graph.output_node().args, returned.append)
        found: list[Any] = []
        fx.node.map_aggregate(results, found.append)
        pairs = zip(returned, found, strict=True)
        return {node.name: to_array(value) for node, value in pairs if isinstance(node, fx.Node)}

    def signature(self) -> tuple[InputSpec, ...]:
        return tuple(placeholder_spec(name, self._nodes[name]) for name in self.inputs)


@contextmanager
def opened_graphs(*modules: fx.GraphModule) -> Iterator[list[FxDataflow]]:
    """Open graphs as dataflows that ignore the caller's autocast and grad mode, and keep its generators."""
    with neutral_modes():
        yield [FxDataflow(module) for module in modules]


def placeholder_spec(name: str, node: fx.Node) -> InputSpec:
    known = node.meta.get("val")
    if not isinstance(known, torch.Tensor):
        return InputSpec(name, None, None)
    dtype = to_array(torch.empty(0, dtype=known.dtype)).dtype
    return InputSpec(name, dtype, tuple(map(_dim, known.shape)), min(_table_sizes(node), default=None))


@contextmanager
def torch_errors() -> Iterator[None]:
    """Run without gradients, and turn whatever the model's code raises into `CannotRun`."""
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        if is_obstacle(error):
            raise
        raise CannotRun(first_line(error)) from error


def _dim(size: int | torch.SymInt) -> Dim:
    return int(text) if (text := str(size)).isdigit() else text


def _table_sizes(node: fx.Node) -> Iterator[int]:
    for user in node.users:
        if user.target is aten.embedding.default:
            yield user.all_input_nodes[0].meta["val"].shape[0]
        elif user.target in (aten.view.default, aten.reshape.default, aten.to.dtype):
            yield from _table_sizes(user)


def _step(module: fx.GraphModule, node: fx.Node, seeds: Iterator[int]) -> Step:
    """Make a step of an fx node.

    The n-th random operator of any graph gets seed n, so that graphs compare.
    """
    if node.op == "get_attr":
        return constant_step(node.name, partial(operator.attrgetter(str(node.target)), module))
    operands = node.all_input_nodes
    settings = repr(
        (node.target, fx.map_arg((node.args, node.kwargs), lambda arg: f"%{operands.index(arg)}"))
    )
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    op = getattr(node.target, "__name__", "").partition(".")[0]
    inputs = tuple(operand.name for operand in operands)
    seed = next(seeds) if node_draws(node) else None
    label = layers[-1] if layers else node.name
    return Step(label, op, settings, inputs, (node.name,), partial(_compute, node, seed))


def _compute(node: fx.Node, seed: int | None, operands: list[Any], in_float64: bool) -> list[Any]:
    values = dict(zip(node.all_input_nodes, operands, strict=True))
    target: Any = node.target
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    has_indices = any(
        t.is_cuda and not t.is_floating_point() for t in operands if isinstance(t, torch.Tensor)
    )
    seeded = nullcontext() if seed is None else forked_generators(seed)
    with seeded, torch_errors(), without_tf32(), CheckedIndices() if has_indices else nullcontext():
        if not in_float64 or target is operator.getitem:
            return [target(*args, **kwargs)]
        if target is aten.rms_norm.default and _epsilon_is_unset(node):
            # Left unset, epsilon follows the type, and would shrink along with the rounding error.
            epsilon = torch.finfo(torch.promote_types(node.meta["val"].dtype, torch.float32)).eps
            args, kwargs = args[:3], {**kwargs, "eps": epsilon}
        return [call_in_float64(target, args, kwargs)]


def _epsilon_is_unset(node: fx.Node) -> bool:
    return (node.args[3] if len(node.args) > 3 else node.kwargs.get("eps")) is None

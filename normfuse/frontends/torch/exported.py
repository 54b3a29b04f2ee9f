"""Flattening an `ExportedProgram`, and building one with the same inputs, outputs and dynamic shapes."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import functional, probing, trees
from normfuse.frontends.torch.accepting import as_call
from normfuse.frontends.torch.exporting import exporting
from normfuse.frontends.torch.flat import Flat, Weight, flatten_program
from normfuse.frontends.torch.lowering import copy_graph, results, separate_outputs
from normfuse.frontends.torch.strides import restore_strides
from normfuse.frontends.torch.trees import ModuleCall

_INPUT_ORDER = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
}


@probing.neutral_modes()
def flatten_with_inputs(program: ExportedProgram, example_inputs: Any) -> tuple[Flat, tuple[Any, ...]]:
    """The program's flat graph, and arguments for it."""
    call = arrange(program, example_call(program) if example_inputs is None else as_call(example_inputs))
    flat = flatten_copy(program)
    probing.check_fit(build_program(program, flat, flat.graph).module(), call)
    return flat, _arguments(flat, call)


@probing.neutral_modes()
def flat_inputs(program: ExportedProgram, flat: Flat, samples: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Arguments for the flat graph, from each of the samples."""
    calls = [arrange(program, as_call(sample)) for sample in samples]
    if calls:
        module = build_program(program, flat, flat.graph).module()
        for call in calls:
            probing.check_fit(module, call)
    return [_arguments(flat, call) for call in calls]


def _arguments(flat: Flat, call: ModuleCall) -> tuple[Any, ...]:
    leaves = torch_internals.pytree.tree_leaves(trees.clone(call))
    return *leaves, *(weight.copy().tensor for weight in flat.state)


def flatten_copy(program: ExportedProgram) -> Flat:
    """The program's flat graph, on copies of its weights."""
    if any(functional.updates_statistics(node) or _drops_out(node) for node in program.graph.nodes):
        raise NormfuseError(
            "The program was exported in training mode; call .eval() on the module and export it again."
        )
    private = copy.copy(program)
    memo: dict[int, Any] = {}
    state = {name: memo.setdefault(id(t), _clone(t)) for name, t in program.state_dict.items()}
    constants = {n: _clone(c) if isinstance(c, torch.Tensor) else c for n, c in program.constants.items()}
    torch_internals.with_weights(private, state, constants)
    with exporting():
        return flatten_program(private)


def _drops_out(node: fx.Node) -> bool:
    return node.target in (*functional.DROPOUTS, torch.ops.aten.native_dropout.default) and all(
        node.args[1:3]
    )


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone()


def example_call(program: ExportedProgram) -> ModuleCall:
    """The example that the program carries, or one made from the inputs that it declares."""
    if program.example_inputs is not None:
        return program.example_inputs
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    values = [node.meta["val"] for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    return torch_internals.pytree.tree_unflatten(map(example_like, values), program.call_spec.in_spec)


def example_like(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return stand_in(list(map(example_like, value.shape)), value.dtype, value.device)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 2 if value.node.hint is None else value.node.hint
    return value


def stand_in(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A made-up input: normal values for floats, and ones otherwise, which suit masks and most indices."""
    if dtype.is_floating_point:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return torch.ones(shape, dtype=dtype, device=device)


def arrange(program: ExportedProgram, call: ModuleCall) -> ModuleCall:
    """The call with its arguments passed as the program was exported. Constants may be left out."""
    args, kwargs = example_call(program)
    names = program.module_call_graph[0].signature.forward_arg_names or []  # type: ignore[union-attr]
    declared = dict(zip(names, args, strict=False)) | kwargs
    given = dict(zip(names, call[0], strict=False)) | call[1]
    constants = {name: value for name, value in declared.items() if not trees.flatten(value)[0]}
    if len(given) != len(call[0]) + len(call[1]) or set(constants | given) != set(names):
        return call
    given = constants | given
    return tuple(given[name] for name in names[: len(args)]), {name: given[name] for name in kwargs}


def build_program(
    original: ExportedProgram, flat: Flat, rewritten: fx.GraphModule, *, keeps_strides: bool = False
) -> ExportedProgram:
    body = copy_graph(rewritten.graph)
    separate_outputs(body, flat.graph.graph)
    if keeps_strides:
        restore_strides(body, {})
    placeholders = body.find_nodes(op="placeholder")
    count = len(placeholders) - len(flat.state)
    attributes = flat.attributes_of(rewritten)
    weights = {node: weight.copy() for node, weight in zip(placeholders[count:], flat.state, strict=True)}
    weights |= {n: w for n in body.find_nodes(op="get_attr") if isinstance(w := attributes[n.target], Weight)}

    graph, copies, stored = fx.Graph(), dict[fx.Node, fx.Node](), dict[str, fx.Node]()
    inputs = []
    for node, weight in sorted(weights.items(), key=lambda item: _INPUT_ORDER.index(item[1].kind)):
        if weight.name not in stored:
            stored[weight.name] = _lift(graph, node)
            persistent = weight.persistent if weight.kind == InputKind.BUFFER else None
            inputs.append(
                InputSpec(weight.kind, TensorArgument(stored[weight.name].name), weight.name, persistent)
            )
        copies[node] = stored[weight.name]
    declared = [spec for spec in original.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    for node, spec in zip(placeholders[:count], declared, strict=True):
        copies[node] = _lift(graph, node)
        inputs.append(replace(spec, arg=replace(spec.arg, name=copies[node].name)))
    values: Any = graph.graph_copy(body, copies)
    returned = [spec for spec in original.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    changed = [_mutation(placeholders[index], weights, copies) for index in flat.updates]
    graph.output((*values[len(returned) :], *values[: len(returned)]))
    outputs = [
        replace(spec, arg=replace(spec.arg, name=value.name)) if isinstance(value, fx.Node) else spec
        for spec, value in zip(changed + returned, results(graph), strict=True)
    ]
    _fill_values(graph, {copies[node]: weight.tensor for node, weight in weights.items()})

    root = original.module_call_graph[0]
    program = ExportedProgram(
        root={target: value for target, value in attributes.items() if isinstance(value, fx.GraphModule)},
        graph=graph,
        graph_signature=ExportGraphSignature(inputs, outputs),
        state_dict={weight.name: weight.tensor for weight in weights.values() if weight.persistent},
        range_constraints=dict(original.range_constraints),
        module_call_graph=[root, *(ModuleCallEntry(entry.fqn) for entry in original.module_call_graph[1:])],
        example_inputs=torch_internals.pytree.tree_map_only(torch.Tensor, _clone, original.example_inputs),
        constants={weight.name: weight.tensor for weight in weights.values() if not weight.persistent},
        verifiers=original.verifiers,
    )
    program.graph_module.meta.update(original.graph_module.meta)
    torch_internals.copy_guards(original, program)
    return program


def _lift(graph: fx.Graph, node: fx.Node) -> fx.Node:
    placeholder = graph.placeholder(node.name)
    placeholder.target, placeholder.meta = placeholder.name, dict(node.meta)
    return placeholder


def _mutation(node: fx.Node, weights: dict[fx.Node, Weight], copies: dict[fx.Node, fx.Node]) -> OutputSpec:
    if node in weights:
        return OutputSpec(_MUTATIONS[weights[node].kind], TensorArgument(""), weights[node].name)
    return OutputSpec(OutputKind.USER_INPUT_MUTATION, TensorArgument(""), copies[node].name)


def _fill_values(graph: fx.Graph, weights: dict[fx.Node, torch.Tensor]) -> None:
    mode = torch_internals.detect_fake_mode([node.meta.get("val") for node in graph.nodes])
    for node, tensor in weights.items():
        node.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
    with exporting():
        functional.describe_new_nodes(graph, None, mode)

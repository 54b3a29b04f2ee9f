"""Converting between a module's arguments and the named arrays that a check works with."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from normfuse.errors import NormfuseError
from normfuse.frontends.torch import trees
from normfuse.frontends.torch.trees import ModuleCall
from normfuse.verification.inputs.signature import Inputs, InputSpec, Signature
from normfuse.verification.torch.dataflow import placeholder_spec
from normfuse.verification.torch.tensors import to_array, to_tensor


class CallPattern:
    """The form of one call, to fill with other tensors.

    Keywords stay keywords, as a graph's guards see that.
    """

    def __init__(self, parameters: inspect.Signature, call: ModuleCall) -> None:
        args, kwargs = call
        try:
            arguments = parameters.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise NormfuseError(
                f"The example inputs do not fit ({error}), so give some of {list(parameters.parameters)}."
            ) from error
        self._parameters, self._positions, self._keywords = parameters, len(args), list(kwargs)
        tensors, self._template = trees.flatten(arguments)
        self.devices = [tensor.device for tensor in tensors]
        gathers = {name for name, p in parameters.parameters.items() if p.kind is p.VAR_KEYWORD}
        self.example = {
            name.partition("/")[2] if name.partition("/")[0] in gathers else name: to_array(leaf.clone())
            for name, leaf in leaves_by_path("", arguments)
            if isinstance(leaf, torch.Tensor)
        }

    def tensors(self, inputs: Inputs) -> list[torch.Tensor]:
        """Copy the inputs into new tensors, because a model may write to its arguments."""
        return [to_tensor(a, device).clone() for a, device in zip(inputs.values(), self.devices, strict=True)]

    def call(self, tensors: list[torch.Tensor], *, by_position: bool = False) -> ModuleCall:
        bound = inspect.BoundArguments(self._parameters, trees.unflatten(tensors, self._template))
        if by_position:
            return bound.args, bound.kwargs
        named = bound.arguments | bound.kwargs
        return bound.args[: self._positions], {name: named[name] for name in self._keywords}


def leaves_by_path(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    parts = trees.split(value)
    if parts is None:
        yield name, value
        return
    for key, child in zip(trees.keys(*parts), parts[0], strict=True):
        yield from leaves_by_path(f"{name}/{key}" if name else str(key), child)


def nested(flat: Mapping[str, Any]) -> Any:
    """Rebuild nested arguments from flat names: "images/0" is the first item of the argument `images`."""
    groups: dict[str, Any] = {}
    for name, value in flat.items():
        head, slash, rest = str(name).partition("/")
        groups[head] = groups.get(head, {}) | {rest: value} if slash else value
    for head in groups.keys() - flat.keys():
        inner = nested(groups[head])
        groups[head] = list(inner.values()) if all(map(str.isdigit, inner)) else inner
    return groups


def guessed_signature(inputs: Inputs) -> Signature:
    """Guess a module's signature, taking axis 0 of the first input with several axes as the batch."""
    batch = next((array.shape[:1] for array in inputs.values() if array.ndim > 1), None)
    return tuple(
        InputSpec(name, array.dtype, ("batch", *array.shape[1:]) if array.shape[:1] == batch else array.shape)
        for name, array in inputs.items()
    )


def _user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in nodes if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT]


def declared_signature(program: ExportedProgram, inputs: Inputs) -> Signature:
    nodes = [node for node in _user_inputs(program) if isinstance(node.meta.get("val"), torch.Tensor)]
    if [node.meta["val"].ndim for node in nodes] != [array.ndim for array in inputs.values()]:
        return guessed_signature(inputs)
    return tuple(map(placeholder_spec, inputs, nodes))

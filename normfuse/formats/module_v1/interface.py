"""Which calls a captured graph covers, and the `forward` function that holds callers to them."""

import copy
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.formats import templates
from normfuse.formats.templates import Branch, Fixed, Leaf, Template


@dataclass(frozen=True)
class TensorType:
    name: str
    """The tensor as the caller would write it, such as "x" or "images[0]"."""
    dtype: torch.dtype
    example_shape: tuple[int, ...]


@dataclass(frozen=True)
class Interface:
    signature: inspect.Signature
    arguments: tuple[Template, ...]
    """A template for each parameter of the signature."""
    positional: int
    keywords: tuple[str, ...]
    """The arguments that the example passed by keyword. It passed the first `positional` by position."""
    tensors: tuple[TensorType, ...]
    conditions: tuple[str, ...]
    """Python expressions in the tensors' sizes, where `{0}[1]` is axis 1 of the first tensor."""
    result: Template
    changed: tuple[int, ...] = ()
    """The indices of the tensors that a call changes in place."""
    sets_autocast: bool = False
    """True if the model turns autocast on or off itself, which the graph cannot reproduce under autocast."""

    def describe(self, condition: str) -> str:
        spelled = condition.format(*(f"{tensor.name}.shape" for tensor in self.tensors))
        return re.sub(r"\b(torch\.(sym_)?|math\.)(?=\w+\()", "", spelled)


def forward_function(interface: Interface, run: Callable[..., Any]) -> Callable[..., Any]:
    """Generate a method with the original's signature that checks a call, runs it and rebuilds the result.

    It is generated as straight-line code, which is cheap and which torch.compile can trace.
    """
    source = _Source(interface)
    parameters = list(interface.signature.parameters.values())
    for parameter, template in zip(parameters, interface.arguments, strict=True):
        source.unpack(parameter.name, template, parameter.name)
    source.check_sizes()
    tensors = "".join(f", _nf_t{index}" for index in range(len(interface.tensors)))
    if interface.changed:
        source.lines.append(source.call(_check_separate, source.refer(interface) + tensors))
    if interface.sets_autocast:
        source.lines.append(source.call(_check_no_autocast))
    source.lines.append(f"_nf_out = {source.refer(run)}(_nf_self{tensors})")
    source.lines.append(f"return {source.rebuild(interface.result)}")

    receiver = inspect.Parameter("_nf_self", inspect.Parameter.POSITIONAL_ONLY)
    header = inspect.Signature([receiver, *(source.spell(parameter) for parameter in parameters)])
    exec("\n    ".join([f"def forward{header}:", *source.lines]), source.names)
    forward = source.names["forward"]
    forward.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    if interface.signature.return_annotation is not inspect.Signature.empty:
        forward.__annotations__["return"] = interface.signature.return_annotation
    return forward


def _named_children(branch: Branch, path: str) -> list[tuple[Template, str]]:
    keys = templates.keys(branch.children, branch.context)
    return [(child, f"{path}[{key!r}]") for key, child in zip(keys, branch.children, strict=True)]


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


class _Source:
    """The lines of `forward`. Every value from the model enters by reference, never as text."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.lines: list[str] = []
        self.names: dict[str, Any] = {}

    def refer(self, value: Any) -> _Name:
        name = _Name(f"_nf_{len(self.names)}")
        self.names[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.refer(function)}({', '.join(arguments)})"

    def spell(self, parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.empty if parameter.default is parameter.empty else self.refer(parameter.default)
        return parameter.replace(default=default, annotation=parameter.empty)

    def unpack(self, variable: str, template: Template, path: str) -> None:
        if isinstance(template, Leaf):
            tensor, index = self.interface.tensors[template.index], template.index
            self.lines += [
                f"if not {self.call(isinstance, variable, self.refer(torch.Tensor))}"
                f" or {variable}.dtype != {self.refer(tensor.dtype)}"
                f" or {variable}.ndim != {len(tensor.example_shape)}:"
                f" {self.call(_refuse_tensor, variable, self.refer(tensor))}",
                f"_nf_t{index} = {variable}",
            ]
        elif isinstance(template, Fixed):
            value = self.refer(template.value)
            check = self.call(_check_constant, variable, value, self.refer(path))
            self.lines.append(f"if {variable} is not {value}: {check}")
        else:
            variables = [f"_nf_v{len(self.lines)}_{index}" for index in range(len(template.children))]
            children = self.call(_children, variable, self.refer(template), self.refer(path))
            self.lines.append(f"[{', '.join(variables)}] = {children}")
            for name, (child, child_path) in zip(variables, _named_children(template, path), strict=True):
                self.unpack(name, child, child_path)

    def check_sizes(self) -> None:
        count = len(self.interface.tensors)
        shapes = [f"_nf_s{index}" for index in range(count)]
        for index, shape in enumerate(shapes):
            if any(f"{{{index}}}" in condition for condition in self.interface.conditions):
                self.lines.append(f"{shape} = _nf_t{index}.shape")
        for condition in self.interface.conditions:
            test = re.sub(r"\b(torch|math)\.", r"_nf_\1.", condition.format(*shapes))
            used = ", ".join(shapes[int(index)] for index in dict.fromkeys(re.findall(r"{(\d+)}", condition)))
            refusal = self.call(_refuse_sizes, self.refer(self.interface.describe(condition)), used)
            self.lines.append(f"if not ({test}): {refusal}")
        self.names.update(_nf_torch=torch, _nf_math=math)

    def rebuild(self, template: Template) -> str:
        if isinstance(template, Leaf):
            return f"_nf_out[{template.index}]"
        if isinstance(template, Fixed):
            value = self.refer(template.value)
            return self.call(copy.copy, value) if template.value.__hash__ is None else value
        children = "".join(f"{self.rebuild(child)}, " for child in template.children)
        if template.kind is tuple:
            return f"({children})"
        return self.call(
            templates.join, self.refer(template.kind), self.refer(template.context), f"[{children}]"
        )


def refuse(expected: str, found: str) -> NoReturn:
    raise NormfuseError(
        f"This module was optimized for calls where {expected}, but {found}; "
        "optimize the original again with such a call as the example."
    )


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of rank {value.ndim}"
    return f"a {type(value).__name__}" if templates.split(value) else repr(value)[:80]


def _refuse_tensor(value: Any, tensor: TensorType) -> NoReturn:
    refuse(
        f"{tensor.name} is a {tensor.dtype} tensor of rank {len(tensor.example_shape)}",
        f"it is {_show(value)}",
    )


def _refuse_sizes(condition: str, *shapes: torch.Size) -> NoReturn:
    refuse(condition, f"it got {' and '.join(str(tuple(shape)) for shape in shapes)}")


def _check_constant(value: Any, expected: Any, path: str) -> None:
    if not templates.same(value, expected):
        refuse(f"{path} is {_show(expected)}", f"it is {_show(value)}")


def _children(value: Any, branch: Branch, path: str) -> list[Any]:
    parts = templates.split(value) if type(value) is branch.kind else None
    if parts is None:
        refuse(f"{path} is a {branch.kind.__name__}", f"it is {_show(value)}")
    children, context = parts
    if len(children) != len(branch.children) or context != branch.context:
        expected, found = branch.context or len(branch.children) or "none", context or len(children) or "none"
        refuse(f"the items of {path} are {expected}", f"they are {found}")
    return children


def _check_separate(interface: Interface, *tensors: torch.Tensor) -> None:
    """Refuse a call in which an overwritten input aliases another: the graph reads before it writes."""
    if torch.compiler.is_compiling():
        return
    for index in interface.changed:
        if sum(tensors[index].untyped_storage() is other.untyped_storage() for other in tensors) > 1:
            raise NormfuseError(
                f"This module overwrites {interface.tensors[index].name}, which shares memory with another "
                "argument; pass a clone."
            )


def _check_no_autocast() -> None:
    if torch_internals.any_autocast_enabled():
        raise NormfuseError(
            "The original of this module turns autocast on or off itself, which the optimized one cannot; "
            "call it outside autocast, or convert the original and optimize that."
        )

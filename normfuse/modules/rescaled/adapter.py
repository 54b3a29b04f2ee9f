"""A `forward` that casts and multiplies the tensors which enter and leave a layer."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normfuse import restore_adapter, torch_internals
from normfuse.errors import NormfuseError
from normfuse.formats import saved_module
from normfuse.modules.boundary import flatten
from normfuse.modules.forward import ForwardWrapper
from normfuse.modules.rescaled.stand_ins import FLOATS

RESULT = "result "
"""The prefix of a result's key in `steps`, as in "result 0 of 2". An argument's key is its name."""


class Adapter(ForwardWrapper):
    """A `forward` wrapper that casts and rescales a module's float arguments and results.

    Around a whole model, it casts the arguments to the type of the parameters. Around a layer that is
    `in_float32`, it casts them to float32, and the results back to the type that the arguments had.
    """

    def __init__(
        self,
        module: nn.Module,
        patched: Any,
        steps: Mapping[str, int],
        in_float32: bool,
        arguments: Collection[str] | None,
    ) -> None:
        """Wrap the module's `forward`. `steps` has the exponent by which to scale each argument or result.

        If `arguments` is given, a call is refused when any other argument holds floats.
        """
        self.arguments = None if arguments is None else tuple(sorted(arguments))
        self.module, self.patched, self.steps, self.in_float32 = module, patched, dict(steps), in_float32
        self.scaled_results = tuple(key for key in steps if key.startswith(RESULT))
        self.names = tuple(inspect.signature(self.__wrapped__).parameters)

    @classmethod
    def install(
        cls,
        module: nn.Module,
        steps: Mapping[str, int],
        *,
        in_float32: bool = False,
        arguments: Collection[str] | None = None,
    ) -> Any:
        adapter = cls(module, vars(module).get("forward"), steps, in_float32, arguments)
        vars(module)["forward"] = adapter
        return adapter

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = [each.dtype for each in flatten((args, kwargs))[0] if _is_float(each)]
        dtype = torch.float32 if self.in_float32 else next(self.module.parameters()).dtype
        names = [self.names[index] if index < len(self.names) else str(index) for index in range(len(args))]
        args = tuple(self._argument(name, value, dtype) for name, value in zip(names, args))  # noqa: B905
        kwargs = {name: self._argument(name, value, dtype) for name, value in kwargs.items()}
        if self.patched is None:
            result = type(self.module).forward(self.module, *args, **kwargs)
        else:
            result = self.patched(*args, **kwargs)
        return self._results(result, given[0] if self.in_float32 and given else None)

    def step(self, key: str, tensor: Tensor) -> Tensor:
        return _cast(tensor, torch.float32) * 2.0 ** self.steps[key] if key in self.steps else tensor

    def _argument(self, name: str, value: Any, dtype: torch.dtype) -> Any:
        is_unseen = self.arguments is not None and name not in self.arguments
        if is_unseen and any(map(_is_float, flatten(value)[0])):
            raise NormfuseError(
                f"The model was rescaled for float16 on calls with no floats in the argument {name}, which "
                "may meet a value of another scale, so give a call like this one in `samples`."
            )
        return _with_floats(value, lambda _, x: _cast(self.step(name, x), dtype))

    def _results(self, result: Any, dtype: torch.dtype | None) -> Any:
        count = len(flatten(result)[0])
        if any(not key.endswith(f" of {count}") for key in self.scaled_results):
            raise NormfuseError(
                "This call returns other results than those that were rescaled for float16, "
                "so give one like it in `samples`."
            )

        def convert(index: int, y: Tensor) -> Tensor:
            y = self.step(f"{RESULT}{index} of {count}", y)
            return _cast(y, dtype or y.dtype)

        return _with_floats(result, convert)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapter":
        module, patched = copy.deepcopy((self.module, self.patched), memo)
        return Adapter(module, patched, self.steps, self.in_float32, self.arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        record = {"version": saved_module.VERSION, "steps": self.steps, "in_float32": self.in_float32}
        return restore_adapter, (record | {"arguments": self.arguments}, self.module, self.patched)


def restore(record: Mapping[str, Any], module: nn.Module, patched: Any) -> Adapter:
    saved_module.check_version(record)
    return Adapter(module, patched, record["steps"], record["in_float32"], record["arguments"])


def remove_casts(model: nn.Module) -> None:
    """Remove the adapters, so that the model needs no normfuse and takes only tensors of its own type."""
    for name, layer in model.named_modules():
        if isinstance(adapter := vars(layer).get("forward"), Adapter):
            if adapter.steps or adapter.in_float32:
                raise NormfuseError(
                    f"The model has no plain form, because {name or 'its forward'} needs a multiplication "
                    "or a cast that no layer can hold, so use `model`, or save it as a .pt2 file."
                )
            del vars(layer)["forward"]
            vars(layer).update({"forward": adapter.patched} if adapter.patched else {})


def _with_floats(tree: Any, convert: Callable[[int, Tensor], Tensor]) -> Any:
    """Apply `convert` to each float tensor in a tree.

    If none changes, the same tree is returned, since the model may append to a list that it is given.
    """
    leaves, structure = flatten(tree)
    new = [convert(index, leaf) if _is_float(leaf) else leaf for index, leaf in enumerate(leaves)]
    if all(not _is_float(leaf) or leaf is leaves[index] for index, leaf in enumerate(new)):
        return tree
    return torch_internals.pytree.tree_unflatten(new, structure)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor only if its type differs.

    An export asserts the input type of every `to`, and could then not be cast to another type itself.
    """
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOATS

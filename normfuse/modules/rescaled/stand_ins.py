"""Run a module as if it had been cast to another float type, without a copy of its parameters.

The module's code sees stand-ins of that type, which hold no data. Each operator gets the real numbers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import probing
from normfuse.frontends.torch.copying import own_copy
from normfuse.modules import forward
from normfuse.modules.boundary import HALF_TYPES

Use = Callable[[nn.Module], Any]
"""A function that takes a model and calls it, once or several times."""

FLOATS = (torch.float32, *HALF_TYPES)
CHUNK = 1 << 18
"""The number of elements of a parameter that are converted at a time."""
_FEWEST_ROWS = 128
_PICKS = ("embedding", "index", "index_select", "select", "slice")
_PRODUCTS = ("addmm", "baddbmm", "bmm", "conv", "matmul", "mm", "scaled_dot_product_attention")


class CastView(torch_internals.TorchDispatchMode):
    """A private copy of a module with its floats in `dtype`. With None, all keep the types that they have."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.sources: dict[int, Tensor] = {}
        """The real parameter, by the id of each stand-in."""
        self._addresses = {torch_internals.storage_address(each) for each in model.parameters()} - {0}
        substitutes: dict[int, Any] = {id(each): each for each in model.parameters()}
        with torch.inference_mode():
            for each in (each for each in model.parameters() if dtype and each.dtype in FLOATS):
                # A NaN shows in the outputs if a stand-in is ever read past this mode.
                nothing = torch.full((), torch.nan, dtype=dtype, device=each.device).expand(each.shape)
                stand_in = substitutes[id(each)] = nn.Parameter(nothing, requires_grad=False)
                self.sources[id(stand_in)] = each.detach()
            for buffer in (each for each in model.buffers() if dtype and each.dtype in FLOATS):
                substitutes[id(buffer)] = buffer.to(dtype, copy=True)
            self.module = own_copy(model, substitutes)
        self._stand_ins = substitutes  # They must outlive their ids in `sources`.
        forward.uninstall(self.module)

    def run(self, use: Use) -> Any:
        """Run `use` on the cast module. Autograd is off, so that operators like `layer_norm` arrive whole."""
        with probing.neutral_modes(), torch.inference_mode(), self:
            return use(self.module)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = torch_internals.operator_name(op), kwargs or {}
        for tensor in written(op, args, kwargs):
            if id(tensor) in self.sources or torch_internals.storage_address(tensor) in self._addresses:
                raise NormfuseError("it writes to its own parameters")
        if name in _PICKS and id(args[0]) in self.sources:
            return op(self.sources[id(args[0])], *args[1:], **kwargs).to(args[0].dtype)
        if name == "linear" and _has_one_type(args) and args[1].dim() == 2:
            return self._linear(*args, **kwargs)
        args, kwargs = torch_internals.pytree.tree_map_only(Tensor, self._real, (args, kwargs))
        if not (name.startswith(_PRODUCTS) and _has_one_type((*args, *kwargs.values())) and args[0].is_cpu):
            return op(*args, **kwargs)
        # Sums are taken in float32, as on a GPU. Most processors are also many times faster that way.
        float32_args, float32_kwargs = torch_internals.pytree.tree_map_only(Tensor, _widened, (args, kwargs))
        return op(*float32_args, **float32_kwargs).to(args[0].dtype)

    def _real(self, tensor: Tensor) -> Tensor:
        return self.sources[id(tensor)].to(tensor.dtype) if id(tensor) in self.sources else tensor

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute a linear layer in chunks of its weight's rows, since a head can be most of a model."""
        source, precise, y = (
            self.sources.get(id(weight), weight),
            x.float(),
            x.new_empty(*x.shape[:-1], len(weight)),
        )
        biases = None if bias is None else self._real(bias).float().expand(len(weight))
        for start in range(0, len(weight), step := max(CHUNK // max(weight.shape[1], 1), _FEWEST_ROWS)):
            rows = slice(start, start + step)
            y[..., rows] = F.linear(
                precise, source[rows].to(x.dtype).float(), None if biases is None else biases[rows]
            )
        return y


def written(op: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    """The tensors that an operator overwrites."""
    schema = torch_internals.schema(op)
    for position, argument in enumerate(schema.arguments) if schema.is_mutable else ():
        if argument.alias_info and argument.alias_info.is_write:
            yield from tensors_in(args[position] if position < len(args) else kwargs.get(argument.name))


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in torch_internals.pytree.tree_leaves(tree) if isinstance(each, Tensor)]


def _has_one_type(args: Any) -> bool:
    """Whether all tensors but boolean ones share one float type. Mixed types are left for torch to refuse."""
    types = {each.dtype for each in args if isinstance(each, Tensor) and each.dtype != torch.bool}
    return len(types) == 1 and types <= set(FLOATS)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor

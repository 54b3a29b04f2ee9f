"""The plans by which a module's own layers can hold float16, and the one function that applies them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.errors import NormfuseError
from normfuse.modules import notes
from normfuse.modules.plain.checkpoints import refuse_saving
from normfuse.modules.rescaled import epsilons
from normfuse.modules.rescaled.adapter import RESULT, Adapter
from normfuse.modules.rescaled.recording import Recorder
from normfuse.modules.rescaled.stand_ins import CHUNK, FLOATS, Use
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value
from normfuse.passes.precision.findings import RangeFindings
from normfuse.passes.precision.in_weights import SMALLEST_HEADROOM, Freedom, final_readers, solve
from normfuse.passes.precision.laws import is_lookup, is_matmul, is_move, is_norm
from normfuse.passes.precision.windows import LEAST_HEADROOM
from normfuse.passes.rounding import LARGEST

NO_CHECKPOINT = (
    "A config cannot say what this model needs in float16, and from_pretrained would load another function, "
    "so save it with torch.save or torch.export."
)


@dataclass(frozen=True)
class LayerPlan:
    """The changes that make a module's layers fit a 16-bit type. Equal plans give the same model."""

    weights: Mapping[str, tuple[int, float]] = field(default_factory=dict)
    """The exponent and the offset of each parameter or buffer that is rescaled, by name."""
    epsilons: Mapping[str, float] = field(default_factory=dict)
    """The new value of each epsilon that changes, by path."""
    adapters: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """For each layer that gets an `Adapter`, its `steps`. Each runs in float32, except the model itself."""
    kept: frozenset[str] = frozenset()
    """The buffers that keep their type, as the code reads them only in float32."""
    arguments: frozenset[str] | None = field(default=None, compare=False)
    """The model's arguments that may hold floats, because the recording covered them. None allows all."""
    is_checkpoint: bool = field(default=True, compare=False)
    """Whether the whole plan can be saved as a config and weights."""
    norms: Mapping[str, tuple[float, bool]] = field(default_factory=dict, compare=False)
    """For each layer with an epsilon: the exponent of its statistic, and whether the epsilon has it too."""
    is_exact: bool = field(default=True, compare=False)
    unseen: tuple[str, ...] = field(default=(), compare=False)
    """The parameters that no call has read."""
    findings: RangeFindings = field(default=RangeFindings(), compare=False)
    obstacle: str | None = field(default=None, compare=False)
    """Why some value does not fit, as a clause."""


class Planner:
    """Records a model's calls once, and offers plans in order from the least invasive."""

    def __init__(
        self, model: nn.Module, uses: Sequence[Use], probes: Sequence[Use] = (), **adapters: Any
    ) -> None:
        """Record the calls in `uses`, and then `probes`, which only add to the ranges and may fail.

        `adapters` are passed on to the `Recorder`.
        """
        self._model, self._uses, self._probes = model, uses, probes
        self._recorder = recorder = Recorder(model, **adapters)
        for use in uses:
            recorder.record(use)
        for probe in probes:
            with suppress(RuntimeError, IndexError, ValueError):
                recorder.record(probe)
        self._observed = observed = recorder.observed()
        self._values = values = observed.graph.values
        self._stored = {name: values[node] for name, node in recorder.stored.items() if values[node].is_float}
        self._epsilons, self._parts = epsilons.find(model), epsilons.checkpoints_in(model)
        floats = (name for name, each in model.named_parameters() if each.is_floating_point())
        self._unseen = tuple(name for name in floats if name not in self._stored)
        self._kept = frozenset(
            name for name, _ in model.named_buffers() if name in self._stored and self._is_widened(name)
        )

    def cast(self) -> LayerPlan:
        """A plan that only casts, for a type such as bfloat16 that has the range of float32."""
        plan = self._plan(Freedom((), {}))
        return replace(plan, findings=replace(plan.findings, peaks=()), obstacle=None)

    def for_checkpoint(self, *, is_exact: bool) -> Iterator[LayerPlan]:
        """Yield plans that change only what a checkpoint stores: its weights and its config.

        Later plans give up exact sums, and then headroom, to work around epsilons that cannot change.
        """
        settings = {
            path: path for path in self._epsilons if not any(notes.within(path, p) for p in self._parts)
        }
        for part in self._parts:
            settings.update(epsilons.configured(self._recorder.module, self._recorder.tags, part))
        saved = self._model.state_dict()
        weights = [value for name, value in self._stored.items() if name in saved]
        pinned = self._beside_unseen()
        for part in filter(None, self._parts):
            pinned |= self._pins(self._recorder.ports.get(part, ()), f"an argument or a result of {part}")
        freedom = Freedom(weights, self._all_seen(settings), pinned=pinned, is_exact=is_exact)
        yield self._plan(freedom)
        for headroom in (LEAST_HEADROOM, SMALLEST_HEADROOM):
            yield self._plan(replace(freedom, headroom=headroom, frees_addends=True))

    def for_module(self, *, is_exact: bool) -> Iterator[Iterable[LayerPlan]]:
        """Yield groups of plans for a live module, each more invasive than the last.

        After a checkpoint's plans, any epsilon may change. Then arguments and results may be multiplied, and
        last, whole layers may run in float32.
        """
        if self._parts:
            yield self.for_checkpoint(is_exact=is_exact)
        yield self._free_plans(is_exact, has_steps=False)
        yield self._free_plans(is_exact, has_steps=True)
        if layers := self._layers_for_float32():
            again = Planner(self._model, self._uses, self._probes, adapts=True, in_float32=layers)
            yield again._free_plans(is_exact, has_steps=True)

    def _free_plans(self, is_exact: bool, *, has_steps: bool) -> Iterator[LayerPlan]:
        settings = self._all_seen({path: path for path in self._epsilons})
        keys, nodes = self._recorder.steps, self._observed.graph.original
        steps = {node: keys[node.origin] for node in nodes if has_steps and node.origin in keys}
        freedom = Freedom(
            list(self._stored.values()), settings, steps, self._beside_unseen(), is_exact=is_exact
        )
        for frees_addends in (False, True):
            yield replace(self._plan(replace(freedom, frees_addends=frees_addends)), is_checkpoint=False)

    def _plan(self, freedom: Freedom) -> LayerPlan:
        found = solve(self._observed, freedom)
        weights = {name: found.weights.get(value, (0, 0.0)) for name, value in self._stored.items()}
        exponents = {path: found.settings[setting] for path, setting in freedom.settings.items()}
        # A model that takes no floats needs no adapter, unless a result is too large.
        ports = self._recorder.steps.values()
        adapters = {layer: dict[str, int]() for layer, key in ports if not key.startswith(RESULT)}
        for (layer, key), exponent in found.steps.items():  # type: ignore[misc]
            adapters.setdefault(layer, {})[key] = exponent  # type: ignore[has-type]
        moved = {name: move for name, move in weights.items() if move[0]}
        # `generate` hands the model's own values back to it, such as an encoder's results, at their scale.
        is_guarded = bool(moved) and not hasattr(self._model, "generate")
        return LayerPlan(
            moved,
            {path: self._epsilons[path] * 2.0**exponent for path, exponent in exponents.items() if exponent},
            adapters,
            self._kept,
            frozenset(key for layer, key in ports if not layer) if is_guarded else None,
            norms=found.norms,
            is_exact=found.is_exact,
            unseen=self._unseen,
            findings=found.findings,
            obstacle=found.obstacle,
        )

    def _beside_unseen(self) -> dict[Value, str]:
        """The values that must keep their scale because a layer that did not run may use them, with causes.

        Such a layer may read or add to any value that its caller handles.
        """
        callers: dict[str, str] = {}
        for name in self._unseen:
            caller = name
            while caller and caller not in self._recorder.ports:
                caller = caller.rpartition(".")[0]
            callers.setdefault(caller, name)
        pinned: dict[Value, str] = {}
        for caller, name in callers.items():
            cause = f"a value that may meet {name}, which none of the inputs uses"
            pinned |= self._pins(self._recorder.seen_by[caller], cause)
        return pinned

    def _all_seen(self, settings: Mapping[str, str]) -> dict[str, str]:
        """`settings` without those that a layer which did not run uses, since its input scale is unknown."""
        idle = {name for name, _ in self._model.named_modules() if name and name not in self._recorder.ports}
        read = {path for each in self._observed.attributes.values() for path in each.values()}
        fixed = {
            name for path, name in settings.items() if path.rpartition(".")[0] in idle and path not in read
        }
        return {path: name for path, name in settings.items() if name not in fixed}

    def _pins(self, nodes: Any, cause: str) -> dict[Value, str]:
        return {self._values[node]: cause for node in nodes if node in self._values}

    def _is_widened(self, name: str) -> bool:
        readers = list(final_readers(self._observed.graph, self._stored[name]))
        return bool(readers) and all(operand not in self._observed.half for _, operand in readers)

    def _layers_for_float32(self) -> list[str]:
        """The layers without children or matrix products, such as activations, that hold a large value."""
        large, heavy = dict[str, None](), set[str]()
        for node in self._observed.graph.original:
            if is_matmul(node) or is_norm(node) or is_lookup(node):
                heavy.add(node.name)
            elif not (is_move(node) or isinstance(node.op, ops.Sum)):
                half = (each for each in (*node.operands, *node.outputs) if each in self._observed.half)
                peaks = (self._observed.ranges[each.name].whole.peak for each in half)
                if max(peaks, default=0) * LEAST_HEADROOM > LARGEST["float16"]:
                    large[node.name] = None
        leaves = {name for name, layer in self._model.named_modules() if name and not list(layer.children())}
        return [name for name in large if name in leaves and name not in heavy]


@torch.no_grad()
def apply(plan: LayerPlan, model: nn.Module, dtype: torch.dtype | None, *, owns_memory: bool = False) -> None:
    """Apply a plan in place, and convert the model's tensors to `dtype`. With None they keep their types.

    With `owns_memory`, the new data overwrites the old.
    """
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    addresses = Counter(each.data_ptr() for each in tensors.values()) if owns_memory else Counter[int]()
    for name, tensor in tensors.items():
        if tensor.dtype in FLOATS:
            new_type = tensor.dtype if dtype is None or name in plan.kept else dtype
            is_reused = owns_memory and addresses[tensor.data_ptr()] == 1
            tensor.requires_grad_(False)
            tensor.data = _converted(name, tensor, new_type, *plan.weights.get(name, (0, 0.0)), is_reused)
    for path, number in plan.epsilons.items():
        epsilons.assign(model, path, number)
    for name, steps in plan.adapters.items():
        arguments = None if name else plan.arguments
        Adapter.install(model.get_submodule(name), steps, in_float32=bool(name), arguments=arguments)
    for part in map(model.get_submodule, epsilons.checkpoints_in(model)) if dtype else ():
        _declare_type(part, dtype)
    if not plan.is_checkpoint:
        refuse_saving(model, NO_CHECKPOINT)


def _declare_type(part: Any, dtype: torch.dtype | None) -> None:
    if not isinstance(part.config, Mapping):
        part.config.dtype = dtype
    elif part.config.get("force_upcast") and dtype == torch.float16:
        part.register_to_config(force_upcast=False)  # Or a pipeline would run it in float32 all the same.


def _converted(
    name: str, tensor: Tensor, dtype: torch.dtype, exponent: int, offset: float, is_reused: bool
) -> Tensor:
    """A tensor rescaled and converted to `dtype`.

    It goes chunk by chunk from the start, so that with `is_reused` it overwrites only what it has read.
    """
    old = tensor.detach().reshape(-1)
    new = old.view(dtype)[: len(old)] if is_reused else torch.empty_like(old, dtype=dtype)
    for source, target in zip(old.split(CHUNK), new.split(CHUNK), strict=True):
        exact = (
            (source.double() + offset) * 2.0**exponent - offset if offset else source.float() * 2.0**exponent
        )
        target.copy_(exact)
        if isinstance(tensor, nn.Parameter) and target.isinf().any() and not exact.isinf().any():
            raise NormfuseError(
                f"{name} holds {float(exact.abs().max()):,.0f}, which no rescaling has reached"
            )
    new = new.view(tensor.shape)
    return new if tensor.is_contiguous() else torch.empty_like(tensor, dtype=dtype).copy_(new)

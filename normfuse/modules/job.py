"""The pipeline's job for an `nn.Module`: it copies the module, traces the example and rewrites the graphs."""

import gc
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.job import (
    Attempt,
    Calibration,
    Change,
    Compile,
    Coverage,
    GraphOptimizer,
    GraphRecord,
    Job,
)
from normfuse.frontends.torch import files, probing, trees
from normfuse.frontends.torch.accepting import accept_module, as_call
from normfuse.frontends.torch.copying import is_ours, own_copy, private_copy, sharing_copy
from normfuse.frontends.torch.job import ProgramJob
from normfuse.frontends.torch.rewriting import KERNEL_DEVICES
from normfuse.modules import boundary, forward, notes
from normfuse.modules.boundary import Boundary
from normfuse.modules.calibrating import calibrations
from normfuse.modules.graphs import GraphCache
from normfuse.modules.later import GraphJob
from normfuse.modules.traced import Rewriting, TracedGraph
from normfuse.passes.precision.laws import FLOAT32
from normfuse.passes.remarks import Remark
from normfuse.support import threads

_ONE_OPERATOR = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_FEWEST_ELEMENTS = 1 << 14
_WORTH_COLLECTING = 64 << 20
"""The bytes of weights above which garbage is collected after a check, whose copies are in cycles."""


def open_job(
    model: Any, inputs: Any, target: str | None, optimizer: GraphOptimizer, samples: Iterable[Any]
) -> Job:
    """Makes the job for a module, an exported program or a .pt2 path. A module is traced on `samples` too."""
    if isinstance(model, str | os.PathLike):
        model = files.load(model)
    if isinstance(model, ExportedProgram):
        return ProgramJob(model, inputs, target)
    return ModuleJob(accept_module(model), inputs, target, optimizer, samples)


class UsingModule(nn.Module):
    """A function that uses a model, as a module with no inputs."""

    def __init__(self, model: nn.Module, function: Callable[[nn.Module], Any]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.use = lambda model: function(model)  # A copy shares a plain function, and what that holds.

    def forward(self) -> Any:
        with probing.untouched_generators():  # This makes sampling give the same result each time.
            return trees.clone(self.use(self.model))


class ModuleJob:
    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        target: str | None,
        optimizer: GraphOptimizer,
        samples: Iterable[Any] = (),
    ) -> None:
        if converted := forward.half_types(model):
            raise NormfuseError(
                f"The model is converted to {min(converted)} already, so call float() on it first, "
                "or optimize the original."
            )
        if optimizer.is_for_half:
            model = boundary.in_float32(model)
            inputs, samples = boundary.to_float32((inputs, list(samples)))
        self.original: Any = model
        self._first_weight = [(weight.device, weight.dtype) for weight in islice(model.parameters(), 1)]
        self._function = inputs if callable(inputs) else None
        self._call = ((), {}) if self._function else as_call(inputs)
        tensors = (v for v in (*model.parameters(), *trees.items(self._call)) if isinstance(v, torch.Tensor))
        device = next((tensor.device.type for tensor in tensors), "cpu")
        self.target = target or (device if device in KERNEL_DEVICES else "portable")
        with probing.neutral_modes(), threads.turn():
            self._model = _unoptimized_copy(model)
            probing.check_fit(self._scratch(sharing_copy), self._call, is_function=self._function is not None)
            further = list(map(as_call, samples)) if optimizer.is_for_half else []
            for call in further:
                probing.check_fit(self._scratch(sharing_copy), call)
            # Most examples write no parameter, and then one more copy of the weights is saved.
            pairs = zip(self._model.parameters(), model.parameters(), strict=False)
            is_intact = all(_same_values(*pair) for pair in pairs)
            if not is_intact:
                self._model = _unoptimized_copy(model)
            if optimizer.is_for_half:  # A call outside `no_grad` would otherwise run in float32.
                self._model.requires_grad_(False)
            self._graphs = GraphCache(
                optimizer, self.target, Boundary(None) if optimizer.is_for_half else None
            )
            self._is_too_small = not optimizer.is_for_half and _is_too_small(model, self._call)
            if not self._is_too_small:
                forward.install(self._model, self._graphs)
            copy = sharing_copy if is_intact else private_copy
            self._runs = [_record(self._scratch(copy), call, self._graphs) for call in (self._call, *further)]
            if not optimizer.is_for_half and not self._is_too_small:
                self._runs += self._warm_up(samples)
        firsts: dict[TracedGraph, tuple[str, Rewriting]] = {}
        for name, rewriting in chain(*self._runs):
            firsts.setdefault(rewriting.traced, (name, rewriting))
        self._recorded = list(firsts.values())
        self._obstacles = {
            name: next(iter(calls.unoptimized))
            for name, calls in self._graphs.calls.items()
            if calls.unoptimized
        }
        self._graphs.start_check()

    def _warm_up(self, samples: Iterable[Any]) -> Iterator[list[tuple[str, Rewriting]]]:
        """Traces the kinds of call that only the samples make, so that none of them stalls later."""
        scratch = None
        for sample in samples:
            scratch = private_copy(self._model) if scratch is None else scratch
            try:
                yield _record(scratch, as_call(sample), self._graphs)
            except Exception as error:  # The check says what is wrong with a sample.
                if is_ours(error):
                    raise

    def attempt(self, compile_: Compile) -> Attempt:
        """Rewrites every recorded graph. All attempts share one model, which runs the latest rewrites."""
        remarks, said, changes = list[Remark](), list[str](), list[Change]()
        if self._is_too_small:
            return Attempt(self._model, list(notes.too_small(self._model)), [], [])
        records = defaultdict(list)
        for name, rewriting in self._recorded:
            attempt = rewriting.attempt(self.target, compile_)
            rewriting.traced.start_with(rewriting.assemble(attempt.changes))
            records[name].append(GraphRecord(tuple(attempt.remarks), None))
            known = {(remark.name, remark.kind) for remark in remarks}
            remarks += [remark for remark in attempt.remarks if (remark.name, remark.kind) not in known]
            said += attempt.notes if attempt.remarks or self._holds_norms(name) else ()
            changes += attempt.changes
        self._graphs.journal.records = records
        traced = [(name, rewriting.traced) for name, rewriting in self._recorded]
        remarks += notes.untraced_norms(self._model, traced, self._obstacles)
        said += notes.on_obstacles(self._obstacles)
        return Attempt(self._model, remarks, list(dict.fromkeys(said)), changes)

    def start_conversion(self, attempt: Attempt, dtype: str, samples: Sequence[Any]) -> list[Calibration]:
        calls = {rewriting.traced: {rewriting: None} for _, rewriting in self._recorded}
        for _, rewriting in chain(*self._runs[: 1 + len(samples)]):
            calls[rewriting.traced][rewriting] = None
        if dtype != FLOAT32:
            self._graphs.boundary = Boundary(getattr(torch, dtype))
        return list(calibrations(list(map(list, calls.values())), attempt.changes))

    def _holds_norms(self, name: str) -> bool:
        """True if the named module holds a norm. Otherwise a graph's guards would cost more than it saves."""
        return any(map(notes.norms_in, self._model.get_submodule(name).modules()))

    def pair(self, model: Any, example_inputs: Any) -> tuple[Any, Any, Any]:
        if self._graphs.boundary:
            example_inputs = boundary.to_float32(example_inputs)
        if self._function is None:
            return self.original, model, example_inputs
        return UsingModule(self.original, self._function), UsingModule(model, self._function), ()

    def finish(self, verdict: Any) -> Callable[[], list[Coverage]]:
        edge = self._graphs.boundary
        if edge and edge.dtype and not edge.fits:  # An export cannot find out which results fit.
            with probing.neutral_modes():
                _record(self._scratch(private_copy), self._call, self._graphs)
        self._graphs.end_check()
        for name, records in self._graphs.journal.records.items():
            records[:] = [replace(record, verdict=record.verdict or verdict) for record in records]
            is_idle = not self._graphs.boundary and not any(record.remarks for record in records)
            if is_idle and not self._holds_norms(name):
                for other in self._graphs.calls.values():
                    other.has_norms &= not notes.within(other.name, name)
        if not self._graphs.calls_of("").has_norms:
            forward.uninstall(self._model)
        for _, rewriting in self._recorded:
            rewriting.traced.forget_copies()
        self._recorded, self._runs = [], []
        if (
            sum(weight.nbytes for weight in self._model.parameters() if not weight.is_sparse)
            > _WORTH_COLLECTING
        ):
            gc.collect()
        return self._graphs.coverage

    def release(self) -> None:
        self.original = None

    def deliver(self, model: Any) -> Any:
        return model

    def save(self, model: Any, path: Path) -> list[Path]:
        if self._function is not None:
            raise NormfuseError(
                "A .pt2 file holds one call, not an example function, so use torch.save or torch.export."
            )
        with probing.neutral_modes(), threads.turn():
            scratch = private_copy(model)
            forward.uninstall(scratch)
            call = self._call_for(model)
            result = probing.stateless_result(scratch, call)
            graphs = next(iter(forward.graphs_in(model)), self._graphs)
            if graphs.boundary and graphs.boundary.dtype:
                call = boundary.to_half(call, graphs.boundary.dtype)
            return files.save(model, path, call, result)

    def plain_source(self) -> tuple[nn.Module, Any]:
        """A copy of the model as it is now with no optimization, and the example call or function for it."""
        with probing.neutral_modes():
            model = own_copy(self._model)
        forward.uninstall(model)
        return model, self._function or self._call_for(model)

    def _call_for(self, model: nn.Module) -> trees.ModuleCall:
        """The example call, moved to the device and dtype that the model has been moved to since."""
        tensors, template = trees.flatten(self._call)
        for (device, dtype), weight in zip(self._first_weight, model.parameters(), strict=False):
            tensors = [t.to(weight.device) if t.device == device else t for t in tensors]
            tensors = [t.to(weight.dtype) if t.dtype == dtype else t for t in tensors]
        return trees.unflatten(tensors, template)

    def _scratch(self, copy: Callable[[nn.Module], nn.Module]) -> nn.Module:
        """A copy to run the example on, as a call may change buffers and a function may change anything."""
        if self._function is None:
            return copy(self._model)
        return UsingModule(private_copy(self._model), self._function)


def _is_too_small(model: nn.Module, call: trees.ModuleCall) -> bool:
    """Whether it is a single operator, on so few elements that guards would cost as much as it does."""
    tensors = trees.flatten(call)[0]
    is_lone = type(model) in _ONE_OPERATOR and not torch_internals.forward_pre_hooks(model)
    return is_lone and bool(tensors) and all(t.is_cpu and t.numel() < _FEWEST_ELEMENTS for t in tensors)


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """True if two tensors are equal, counting NaN as equal to NaN. False if torch cannot compare them."""
    with suppress(RuntimeError):
        return torch.equal(a, b) or (a.shape == b.shape and bool((a.eq(b) | a.isnan() & b.isnan()).all()))
    return False


def _unoptimized_copy(model: nn.Module) -> nn.Module:
    duplicate = own_copy(model)
    forward.uninstall(duplicate)
    return duplicate


def graphs_of(model: nn.Module, inputs: Any) -> Iterator[tuple[str, fx.GraphModule, tuple[Any, ...]]]:
    """The flat graphs that a call runs, each with the name of its module and its inputs."""
    with probing.neutral_modes(), threads.turn():
        scratch, call = private_copy(model), as_call(inputs)
        optimized = forward.graphs_in(scratch)
        forward.uninstall(scratch)
        probing.check_fit(private_copy(scratch), call)
        forward.install(scratch, graphs := GraphCache(None, None))
        for name, rewriting in _record(scratch, call, graphs):
            flats = rewriting.flats
            for each in optimized[:1]:
                attempt, _ = each.journal.optimizer(GraphJob(rewriting, each.journal.target))  # type: ignore[misc]
                flats = [change.after for change in attempt.changes]
            for flat, example in zip(flats, rewriting.inputs, strict=True):
                yield name, flat, example


def _record(model: nn.Module, call: Any, graphs: GraphCache) -> list[tuple[str, Rewriting]]:
    args, kwargs = trees.clone(call)
    with graphs.recording() as recorded, torch.no_grad():
        model(*args, **kwargs)
    return recorded

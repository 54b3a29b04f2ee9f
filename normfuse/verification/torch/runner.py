"""A module or an exported program in eager PyTorch."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import normfuse.runtime.torch  # noqa: F401  (registers the operators that an optimized model calls)
from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import exported, files, trees
from normfuse.frontends.torch.accepting import accept_module
from normfuse.frontends.torch.trees import ModuleCall
from normfuse.modules import forward
from normfuse.modules.capture import capture
from normfuse.support import threads
from normfuse.verification.arrays import Arrays, converted, digest
from normfuse.verification.inputs.signature import Inputs, InputSpec, Signature, as_declared, converted_inputs
from normfuse.verification.running.dataflow import CannotRun, Dataflow
from normfuse.verification.running.effects import CHANGED_BUFFER, OVERWRITTEN_INPUT, SECOND_CALL
from normfuse.verification.running.rounding import Perturbation
from normfuse.verification.running.runner import NamedWeight, Run, Runner
from normfuse.verification.running.thresholds import Thresholds
from normfuse.verification.torch import state
from normfuse.verification.torch.calls import (
    CallPattern,
    declared_signature,
    guessed_signature,
    leaves_by_path,
    nested,
)
from normfuse.verification.torch.copies import Copies, Guard
from normfuse.verification.torch.dataflow import FxDataflow, torch_errors
from normfuse.verification.torch.gpu import CheckedIndices, without_tf32
from normfuse.verification.torch.origins import OriginMode
from normfuse.verification.torch.perturbed import PerturbedMode
from normfuse.verification.torch.tensors import storage_of, to_array, to_tensor
from normfuse.verification.torch.thresholds import ThresholdMode

_SAME_VALUE = 1e-2

Mode = Callable[[list[torch.Tensor]], AbstractContextManager[Any]]
"""A function from the inputs and weights of one call to the context that the call runs in."""


class TorchRunner(Runner):
    """Runs a fresh copy of the model each time.

    The example's tensors are inputs, and other arguments stay.
    """

    def __init__(self, model: Any) -> None:
        self._model = files.load(model) if isinstance(model, str | PathLike) else model
        self._program = self._model if isinstance(self._model, ExportedProgram) else None
        self._module = self._program.module() if self._program else accept_module(self._model)
        self._copies = Copies(self._module)
        self._is_optimized = bool(forward.graphs_in(self._module))
        self._original: TorchRunner | None = None
        self._parameters = inspect.signature(self._module.forward)
        weights = [*self._module.parameters(), *self._module.buffers()]
        self._has_weights = bool(weights)
        self._device = weights[0].device if weights else torch.device("cpu")
        self.on_gpu = self._device.type == "cuda"
        self.is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights)
        self._converted_to = forward.half_types(self._module)
        self.formats = state.read_formats(self._module) | self._converted_to
        floats = (weight for weight in weights if weight.is_floating_point())
        self._float_type = next((to_array(torch.empty(0, dtype=w.dtype)).dtype for w in floats), None)
        self.declares_inputs = self._program is not None
        self.signature = ()
        self._patterns: dict[tuple[str, ...], CallPattern] = {}
        """The form of the call for each tuple of input names."""

    def follow(self, original: Runner) -> None:
        self._original = original if isinstance(original, TorchRunner) else None
        self.is_bound_to_example = self._is_optimized

    def default_example(self) -> Any:
        if self._program is None:
            raise NormfuseError("A module does not declare its inputs, so give example inputs.")
        args, kwargs = exported.example_call(self._program)
        return self._parameters.bind(*args, **kwargs).arguments

    def signature_for_text(self) -> Signature:
        if self._program is not None:
            self.accept(self.default_example())
            return self.signature
        # The models of transformers give every argument a default.
        wanted = {"input_ids", "attention_mask"}
        if getattr(getattr(self._module, "config", None), "is_encoder_decoder", False):
            wanted.add("decoder_input_ids")
        return tuple(
            InputSpec(name, np.dtype(np.int64), ("batch", "length"))
            for name, p in self._parameters.parameters.items()
            if name in wanted or (p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        )

    def input_conversions(self, inputs: Inputs) -> list[Inputs]:
        if self._program is not None:
            return [converted_inputs(declared_signature(self._program, inputs), inputs)]
        return [{name: converted(array, self._float_type) for name, array in inputs.items()}, inputs]

    def drop_unused_formats(self, inputs: Inputs) -> None:
        self._check_indices(inputs)

        def used_formats(module: torch.nn.Module, guard: Guard) -> frozenset[Hashable]:
            mode, (args, kwargs) = OriginMode(), self._call(inputs)
            for weight in (*module.parameters(), *module.buffers()):
                mode.mark(weight, state.formats_of(weight))
            for layer in filter(state.formats_of, module.modules()):
                layer.register_forward_hook(lambda layer, *_: mode.escaped.update(state.formats_of(layer)))
            with torch_errors(), guard, mode:
                result = module(*args, **kwargs)
            return mode.origins(result) | mode.escaped

        self.formats &= self._copies.run(used_formats) | self._converted_to
        self.is_half &= not self.formats.isdisjoint({"float16", "bfloat16"})

    def unchanged_buffers(self, changed: Arrays) -> Arrays:
        """The buffers that match the other model's changed ones. One of another shape is a cache."""
        return {
            key: to_array(buffer)
            for name, buffer in self._module.named_buffers()
            if (key := CHANGED_BUFFER + name) in changed and changed[key].shape == buffer.shape
        }

    def split(self, example_inputs: Any) -> Iterator[Any]:
        """Yield the example with float64 arrays in the model's type, less those that are no argument."""

        def to_half(array: np.ndarray) -> np.ndarray:
            return as_declared(array, self._float_type) if array.dtype == np.float64 else array

        parameters = self._parameters.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if isinstance(example_inputs, Mapping) and not takes_any:
            example_inputs = {
                name: value
                for name, value in example_inputs.items()
                if str(name).partition("/")[0] in parameters or not isinstance(value, np.ndarray)
            }
        if any(isinstance(leaf, np.ndarray) for leaf in torch_internals.pytree.tree_leaves(example_inputs)):
            example_inputs = torch_internals.pytree.tree_map_only(np.ndarray, to_half, example_inputs)
        yield example_inputs

    def accept(self, example_inputs: Any) -> Inputs:
        if not isinstance(example_inputs, Mapping):
            is_many = isinstance(example_inputs, tuple | list)
            return self._adopt((tuple(example_inputs) if is_many else (example_inputs,), {}))
        arguments = nested(example_inputs)
        if self._program is not None:
            # An .npz file holds only the tensors.
            arguments = {
                k: v for k, v in self.default_example().items() if not trees.flatten(v)[0]
            } | arguments
        gathers = [p.name for p in self._parameters.parameters.values() if p.kind is p.VAR_POSITIONAL]
        return self._adopt((tuple(arguments.pop(gathers[0], ())) if gathers else (), arguments))

    def translate(self, other: Runner, inputs: Inputs) -> Inputs:
        try:
            if isinstance(other, TorchRunner):
                call = other._call(
                    inputs,
                    by_position=list(other._parameters.parameters) != list(self._parameters.parameters),
                )
                if other._device != self._device and self._has_weights:
                    call = torch_internals.pytree.tree_map_only(
                        torch.Tensor, lambda tensor: tensor.to(self._device), call
                    )
                return self._adopt(call)
            is_named = inputs.keys() <= self._parameters.parameters.keys()
            return self.accept(inputs if is_named else tuple(inputs.values()))
        except NormfuseError as refusal:
            raise CannotRun(f"it takes the arguments {list(self._parameters.parameters)}") from refusal

    def loaded(self) -> AbstractContextManager[Run]:
        def run(inputs: Inputs) -> Arrays:
            self._check_indices(inputs)
            return self._run(inputs)

        return nullcontext(run)

    def run_perturbed(self, inputs: Inputs, perturbation: Perturbation) -> Arrays:
        # Python code that checks types, as nn.LSTM does, refuses float64 beside a weight that is not.
        # Torch's warnings about that mixture are no news to the user.
        with suppress(CannotRun), threads.silenced():
            if perturbation.widens:
                return self._run(inputs, partial(PerturbedMode, perturbation=perturbation, widens=True))
        return self._run(inputs, partial(PerturbedMode, perturbation=perturbation, widens=False))

    def dataflows(self, inputs: Inputs) -> dict[str, tuple[Dataflow, Inputs]]:
        self._check_indices(inputs)
        args, kwargs = self._call(inputs)
        example = dict(zip(self._parameters.parameters, args, strict=False)) | kwargs if kwargs else args
        flows = [(part, FxDataflow(part.graph)) for part in capture(self._model, example).parts]
        return {part.name: (flow, flow.feeds(part.inputs)) for part, flow in flows}

    def returned_values(self, inputs: Inputs, flow: Dataflow, feeds: Inputs) -> dict[str, str]:
        """Match the module's outputs with the graph's by their values, since tracing may reorder them."""
        assert isinstance(flow, FxDataflow)
        with flow.seeded():
            values = flow.call(feeds)
        with flow.seeded():
            outputs = self._run(inputs)
        returned = {}
        for path, array in outputs.items():
            gaps = {name: _gap(array, value) for name, value in values.items()}
            if min(gaps.values(), default=np.inf) <= _SAME_VALUE:
                returned[path] = min(gaps, key=gaps.__getitem__)
        return returned

    def thresholds(self, inputs: Inputs) -> Thresholds:
        return self._watched(inputs, {})[0].found

    def paths_around(self, inputs: Inputs, bound: float) -> set[Hashable]:
        runs = (self._watched(inputs, {bound: bound + step}) for step in (-1, 0, 1))
        return {tuple(mode.operators) if has_finished else None for mode, has_finished in runs}

    def _watched(self, inputs: Inputs, overrides: Mapping[float, float]) -> tuple[ThresholdMode, bool]:
        """The mode that has watched one call, and whether that call ended without an error."""
        modes: list[ThresholdMode] = []

        def watch(module: torch.nn.Module, guard: Guard) -> None:
            modes.append(mode := ThresholdMode(overrides))
            tensors = self._tensors(inputs)
            for name, tensor in zip(inputs, tensors, strict=True):
                mode.mark(tensor, frozenset([name]))
            args, kwargs = self._call(inputs, tensors)
            with torch_errors(), self._index_checks(), guard, mode:
                module(*args, **kwargs)

        with suppress(CannotRun):
            self._copies.run(watch)
            return modes[-1], True
        return modes[-1], False

    def weights(self) -> Iterator[NamedWeight]:
        embeddings = {
            layer.weight for layer in self._module.modules() if isinstance(layer, torch.nn.Embedding)
        }
        for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers()):
            if storage_of(tensor) is not None:
                yield NamedWeight(name, to_array(tensor), tensor in embeddings)

    def epsilons(self) -> dict[str, float]:
        return {
            path: float(value)
            for path, layer in self._module.named_modules()
            for name, value in vars(layer).items()
            if name in ("eps", "epsilon", "variance_epsilon") and isinstance(value, int | float)
        }

    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        module, (args, kwargs) = self._unguarded_copy(inputs), self._call(inputs)

        def call() -> None:
            with torch_errors():
                module(*args, **kwargs)
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)

        return call

    @property
    def _uses_gpu(self) -> bool:
        devices = (device for pattern in self._patterns.values() for device in pattern.devices)
        return self.on_gpu or any(device.type == "cuda" for device in devices)

    def _check_indices(self, inputs: Inputs) -> None:
        """On a GPU, check the indices in a run of its own, because no kernel runs under a dispatch mode."""
        if self._uses_gpu:
            self._run(inputs, nullcontext)

    def _adopt(self, call: ModuleCall) -> Inputs:
        """Makes `call` the pattern of later calls with the same inputs."""
        call = torch_internals.pytree.tree_map_only(np.ndarray, partial(to_tensor, device=self._device), call)
        pattern = CallPattern(self._parameters, call)
        self._patterns[tuple(inputs := pattern.example)] = pattern
        self.signature = (
            declared_signature(self._program, inputs) if self._program else guessed_signature(inputs)
        )
        return inputs

    def _index_checks(self) -> AbstractContextManager[Any]:
        return CheckedIndices() if self._uses_gpu else nullcontext()

    def _unguarded_copy(self, inputs: Inputs) -> torch.nn.Module:
        """A copy that runs its kernels, which the write guard would prevent.

        The Python code runs first, and shows whether the copy may share its parameters.
        """
        if self._original is None:
            self._run(inputs, nullcontext)
        return self._copies.unguarded(is_read_only=not (self._original or self)._copies.writes_parameters)

    def _tensors(self, inputs: Inputs) -> list[torch.Tensor]:
        return self._patterns[tuple(inputs)].tensors(inputs)

    def _call(
        self, inputs: Inputs, tensors: list[torch.Tensor] | None = None, *, by_position: bool = False
    ) -> ModuleCall:
        pattern = self._patterns[tuple(inputs)]
        call = pattern.call(
            tensors or pattern.tensors(inputs), by_position=by_position or bool(self._program)
        )
        return exported.arrange(self._program, call) if self._program else call

    def _run(self, inputs: Inputs, mode: Mode | None = None) -> Arrays:
        """Run once, starting from the state in which the model was given."""
        if self._is_optimized and mode is None:
            return self._run_copy(inputs, mode, self._unguarded_copy(inputs), nullcontext())
        return self._copies.run(partial(self._run_copy, inputs, mode))

    def _run_copy(self, inputs: Inputs, mode: Mode | None, module: torch.nn.Module, guard: Guard) -> Arrays:
        """Run a copy of the module, and return its outputs together with its side effects."""
        tensors = self._tensors(inputs)

        def call(tensors: list[torch.Tensor]) -> Arrays:
            args, kwargs = self._call(inputs, tensors)
            with torch_errors(), without_tf32(), ExitStack() as modes:
                if mode is not None:
                    modes.enter_context(self._index_checks())
                    modes.enter_context(mode([*tensors, *module.parameters(), *module.buffers()]))
                modes.enter_context(guard)  # Last, so that it sees the model's operators and not the mode's.
                result = module(*args, **kwargs)
            kinds = (torch.Tensor, np.ndarray, int, float, str)
            leaves = leaves_by_path("output", result)
            return {name: np.array(to_array(leaf)) for name, leaf in leaves if isinstance(leaf, kinds)}

        outputs = call(tensors)
        effects = {
            f"{OVERWRITTEN_INPUT}{position}": to_array(tensor)
            for position, (tensor, given) in enumerate(zip(tensors, inputs.values(), strict=True))
            if digest(to_array(tensor)) != digest(given)
        }
        if state.has_changed(module, self._module):
            before = dict(self._module.named_buffers())
            changed = (each for each in module.named_buffers() if state.differs(each[1], before.get(each[0])))
            effects |= {CHANGED_BUFFER + name: np.array(to_array(buffer)) for name, buffer in changed}
            once = state.snapshot(module) if mode is None else {}
            with suppress(CannotRun):  # A full cache may refuse the same input twice.
                again = call(self._tensors(inputs)).items()
                twice = state.snapshot(module) if once else {}
                self.updated_state |= {k for k, v in once.items() if state.differs(v, twice.get(k))}
                effects |= {SECOND_CALL + k: v for k, v in again if digest(v) != digest(outputs.get(k))}
        return outputs | effects


def _gap(array: np.ndarray, other: Any) -> float:
    """The largest difference relative to the largest element, or infinity if shape or type differ."""
    if not isinstance(other, np.ndarray) or (array.shape, array.dtype) != (other.shape, other.dtype):
        return np.inf
    a, b = (np.nan_to_num(np.abs(x) if np.iscomplexobj(x) else x.astype(np.float64)) for x in (array, other))
    return float(np.abs(a - b).max(initial=0) / np.abs(a).max(initial=np.finfo(np.float32).tiny))

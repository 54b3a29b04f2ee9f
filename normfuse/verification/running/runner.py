"""One interface for running torch and ONNX models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import chain, starmap
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.verification.arrays import Arrays
from normfuse.verification.inputs.cases import CannotGuess, Case, advice, example_case, guesses
from normfuse.verification.inputs.samples import Sample, each_sample, load_inputs
from normfuse.verification.inputs.signature import Inputs, Shapes, Signature, with_shapes
from normfuse.verification.inputs.texts import TextEncoder, TokenizerName, is_text_file
from normfuse.verification.running.dataflow import CannotRun, Dataflow, Unsupported
from normfuse.verification.running.rounding import Perturbation
from normfuse.verification.running.thresholds import Thresholds

Run = Callable[[Inputs], Arrays]
Graphs = dict[str, tuple[Dataflow, Inputs]]


class NamedWeight(NamedTuple):
    name: str
    array: np.ndarray
    is_embedding: bool = False
    """True if the model looks up single rows of it."""


class Runner(ABC):
    """Runs a model on arrays by name. A failure in the framework is raised as `CannotRun`."""

    signature: Signature
    is_half: bool
    """True if the model holds float16 or bfloat16 values."""
    declares_inputs: bool
    """True if the model declares its signature, and False if that is guessed from an example."""
    on_gpu: bool
    formats: frozenset[str]
    """Which of "float16", "bfloat16", "float8", "int8" and "int4" the model computes with."""
    updated_state: frozenset[str] = frozenset()
    """The buffers and attributes that change on every call, unlike a cache. A run fills this in."""
    is_random = False
    """True if the model has random operators, which draw the same numbers in any model that is run strictly.
    """
    is_bound_to_example = False
    """True if only the example's sizes are to be compared, as in `optimize`'s check of a module."""
    samples_per_load = 1
    """How many samples to run before the other model takes its turn."""

    @abstractmethod
    def accept(self, example_inputs: Any) -> Inputs:
        """Turn the user's tensor, tuple or dict into arrays by the names of the signature."""

    @abstractmethod
    def translate(self, other: "Runner", inputs: Inputs) -> Inputs:
        """Turn the inputs of another runner into the form that this one takes."""

    @abstractmethod
    def loaded(self) -> AbstractContextManager[Run]:
        """Load the model with the framework's graph optimizations off, and give a function that runs it."""

    def loaded_strictly(self) -> AbstractContextManager[Run]:
        """Like `loaded`, with every value rounded to its declared type. Eager PyTorch does that anyway."""
        return self.loaded()

    @abstractmethod
    def run_perturbed(self, inputs: Inputs, perturbation: Perturbation) -> Arrays:
        """The outputs of a run whose inputs and weights are perturbed."""

    @abstractmethod
    def dataflows(self, inputs: Inputs) -> Graphs:
        """The model's graphs by the name of the part, each with what it is fed for `inputs`."""

    @abstractmethod
    def returned_values(self, inputs: Inputs, flow: Dataflow, feeds: Inputs) -> dict[str, str]:
        """For each output's path, the name of its value in `flow`, which is the whole model's graph."""

    @abstractmethod
    def thresholds(self, inputs: Inputs) -> Thresholds:
        """The thresholds that a run on `inputs` meets, up to where it fails if it does."""

    @abstractmethod
    def weights(self) -> Iterator[NamedWeight]:
        """Yield all stored tensors, without a copy where the framework allows it."""

    @abstractmethod
    def epsilons(self) -> dict[str, float]:
        """The epsilon of each norm that holds one as an attribute, by layer name."""

    @abstractmethod
    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        """A function that runs one inference as it is deployed, with its inputs converted beforehand."""

    def paths_around(self, inputs: Inputs, bound: float) -> set[Hashable]:
        """The operators that run if Python code is told that a number is below, at and above `bound`.

        None stands for a run that fails.
        """
        return set()

    def input_conversions(self, inputs: Inputs) -> list[Inputs]:
        """Another model's inputs in the float types that this one may want, the likeliest first."""
        return [inputs]

    def drop_unused_formats(self, inputs: Inputs) -> None:  # noqa: B027
        """Keep only the `formats` that reach the outputs, for a model in which only a run shows that."""

    def unchanged_buffers(self, changed: Arrays) -> Arrays:
        """This model's buffers that have the name and shape of those that another model changed."""
        return {}

    def split(self, example_inputs: Any) -> Iterator[Any]:
        """Yield the example, in several parts if it has more rows than the model's fixed batch."""
        yield example_inputs

    def identical_outputs(self, other: "Runner") -> tuple[str, ...]:
        """The outputs' names if both models are known to have the same graph and weights, or else ()."""
        return ()

    def join(self, other: "Runner") -> None:  # noqa: B027
        """Adopt what this runner needs from the other of a pair, such as its device."""

    def follow(self, original: "Runner") -> None:  # noqa: B027
        """Note that `optimize` is making this model from `original`, which runs every input first."""

    def without_kernels(self) -> "Runner | None":
        """The model as it runs where its kernels are not loaded, if it has kernels and runs without them."""
        return None

    def signature_for_text(self) -> Signature:
        """The inputs that a text has to fill."""
        return self.signature

    def default_example(self) -> Any:
        """The example that the model carries, or None if inputs can be generated instead."""
        return None

    def candidates(self, example_inputs: Any, shapes: Shapes | None, seed: int) -> tuple[list[Case], bool]:
        """The cases to try in turn as the first input, and whether they were generated."""
        if isinstance(example_inputs, str | PathLike):
            example_inputs = load_inputs(example_inputs)
        example = self.default_example() if example_inputs is None else example_inputs
        if example is not None:
            case = example_case(self.accept(next(self.split(example))))
            if example_inputs is not None or not shapes:
                return [case], False
        self.signature = with_shapes(self.signature, shapes)
        return guesses(self.signature, seed), True


def first_run(runner: Runner, run: Run, candidates: list[Case], generated: bool) -> tuple[Case, Arrays]:
    """The first of the candidates that the model takes, and its outputs."""
    failures = []
    for case in candidates:
        try:
            return case, run(case.inputs)
        except Unsupported:
            raise
        except CannotRun as failure:
            failures.append(failure)
    if generated:
        raise CannotGuess(
            f"No generated input fits the model ({failures[0]}), so {advice(runner.signature)}."
        )
    raise NormfuseError(f"The example inputs do not fit the model ({failures[0]}), so give inputs that do.")


@contextmanager
def open_pair(a: Any, b: Any, *, as_shipped: bool = False) -> Iterator[tuple[Runner, Runner]]:
    """Open two models on one device where possible, so that errors and times do not compare devices."""
    with open_runner(a, as_shipped=as_shipped) as first, open_runner(b, as_shipped=as_shipped) as second:
        first.join(second)
        second.join(first)
        yield first, second


@contextmanager
def open_runner(model: Any, *, as_shipped: bool = False) -> Iterator[Runner]:
    """Open a runner for a torch or ONNX model. Using it changes neither the model nor a random generator.

    With `as_shipped`, an ONNX file runs with the operator library that lies beside it, not with a fresh one.
    """
    if is_torch(model):
        try:
            from normfuse.frontends.torch.probing import neutral_modes
            from normfuse.verification.torch.runner import TorchRunner
        except ModuleNotFoundError as error:
            raise NormfuseError(f"Reading {model} needs PyTorch, so install normfuse[torch].") from error
        with neutral_modes():
            yield TorchRunner(model)
    else:
        from normfuse.verification.onnx.runner import OnnxRunner

        yield OnnxRunner(model, as_shipped=as_shipped)


def with_texts_encoded(
    example_inputs: Any, samples: Iterable[Any] | None, models: Sequence[Any], tokenizer: TokenizerName
) -> tuple[Any, Iterator[Any] | None]:
    """The example and the samples, with a `Sample` for each line of a text file, made for the first model."""

    @cache
    def encoder() -> TextEncoder:
        with open_runner(models[0]) as runner:
            return TextEncoder(runner.signature_for_text(), tokenizer, models)

    def encoded(given: Iterable[Any]) -> Iterator[Any]:
        for each in given:
            yield from starmap(Sample, encoder().samples(Path(each))) if is_text_file(each) else [each]

    if is_text_file(example_inputs):
        return None, encoded(chain([example_inputs], each_sample(samples)))
    return example_inputs, None if samples is None else encoded(each_sample(samples))


def is_torch(model: Any) -> bool:
    if isinstance(model, str | PathLike):
        return Path(model).suffix == ".pt2"
    return any(kind.__module__.partition(".")[0] == "torch" for kind in type(model).__mro__)


def by_name_or_position(names: list[str], inputs: Mapping[str, Any]) -> Inputs:
    if inputs.keys() >= set(names):
        return {name: inputs[name] for name in names}
    if len(inputs) != len(names):
        raise CannotRun(f"it takes the inputs {names}, not {list(inputs)}")
    return dict(zip(names, inputs.values(), strict=True))

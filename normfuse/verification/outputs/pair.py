"""Two models side by side: the limits that judge them, and how their inputs and outputs correspond."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace

from normfuse.verification.arrays import FLOAT_FORMATS, Arrays, converted
from normfuse.verification.inputs.signature import Inputs, InputSpec, Signature, with_shapes
from normfuse.verification.judging.gates import Gates
from normfuse.verification.running.dataflow import CannotRun, NoDevice, Unsupported
from normfuse.verification.running.runner import Run, Runner

_QUANTIZED = ("int4", "float8", "int8")


@dataclass
class ModelPair:
    first: Runner
    second: Runner
    gates: Gates = field(default_factory=Gates)
    is_rewrite: bool = False
    """True if `optimize` made the second model by exact rewrites, so it must load wherever the first does."""
    precision: str | None = None
    """The number format by which a lossy pair is judged. By default, one that only one of the models has."""

    def __post_init__(self) -> None:
        self._finds_precision = not self.is_rewrite and self.precision is None
        if self._finds_precision:
            self.precision = _lossy_format(self.first, self.second)
        self._valid: list[Runner] = []
        self._conversion = 0
        self._has_second_run = False

    @property
    def is_lossy(self) -> bool:
        return self.precision is not None or self.gates.allows_loss

    @property
    def shares_a_framework(self) -> bool:
        return type(self.first) is type(self.second)

    @property
    def declares_inputs(self) -> bool:
        """True if both models declare their inputs, in the same framework."""
        return self.shares_a_framework and self.first.declares_inputs and self.second.declares_inputs

    @property
    def is_second_free(self) -> bool:
        """True if the second model must take every size that the first takes. A module's export need not."""
        return not self.second.declares_inputs or self.declares_inputs

    def common_signature(self, example: Inputs) -> Signature:
        """The signature along which inputs are varied: the first model's.

        A module declares none, so its axes are taken to be dynamic where the second model's are.
        """
        signature = self.first.signature
        if self.second.is_bound_to_example:
            return with_shapes(signature, {name: each.shape for name, each in example.items()})
        if self.first.declares_inputs or not self.second.declares_inputs:
            return signature
        with suppress(CannotRun):
            self.second_inputs(example)  # A program learns its signature from that.
        shapes = {spec.name: spec.shape for spec in self.second.signature}
        if shapes.keys() != example.keys():
            shapes = dict(zip(example, shapes.values(), strict=False))

        def declared(spec: InputSpec) -> InputSpec:
            shape, sizes = shapes.get(spec.name), example[spec.name].shape
            if shape is None or len(shape) != len(sizes):
                return spec
            dims = (dim if isinstance(dim, str) else size for dim, size in zip(shape, sizes, strict=True))
            return replace(spec, shape=tuple(dims))

        return tuple(map(declared, signature))

    def detect_precision(self, inputs: Inputs) -> None:
        """Decide `precision` from the formats that reach an output on these inputs.

        An unused format loses nothing, and must not turn off the check of the regions.
        """
        if not self._finds_precision:
            return
        if self.first.formats:
            with suppress(CannotRun):
                self.first.drop_unused_formats(inputs)
        for each in self.second.input_conversions(inputs) if self.second.formats else ():
            with suppress(CannotRun):
                self.second.drop_unused_formats(self.second.translate(self.first, each))
                break
        self.precision = _lossy_format(self.first, self.second)

    def excuses(self, failure: CannotRun) -> bool:
        """True if this failure of the second model is due to the machine or the runtime."""
        return isinstance(failure, NoDevice if self.is_rewrite else Unsupported)

    def loaded(self, runner: Runner) -> AbstractContextManager[Run]:
        if not self.is_lossy or (runner.formats.isdisjoint(FLOAT_FORMATS) and not runner.is_random):
            return runner.loaded()
        # Node by node it may run where the whole does not, but it has to be a valid model.
        if runner not in self._valid:
            if (failure := load_failure(runner)) is not None and type(failure) is not Unsupported:
                raise failure
            self._valid.append(runner)
        return runner.loaded_strictly()

    def second_inputs(self, inputs: Inputs) -> Inputs:
        if self.precision is not None:
            inputs = self.second.input_conversions(inputs)[self._conversion]
        return self.second.translate(self.first, inputs)

    def run_second(self, run: Run, inputs: Inputs) -> Arrays:
        """Run the second model.

        A converted module does not declare its input type, so the first run finds it.
        """
        try:
            outputs = run(self.second_inputs(inputs))
        except CannotRun:
            is_type_known = self._has_second_run or self.precision is None
            if is_type_known or self._conversion + 1 == len(self.second.input_conversions(inputs)):
                raise
            self._conversion += 1
            outputs = run(self.second_inputs(inputs))
        self._has_second_run = True
        return outputs

    def matched(self, outputs: Arrays, expected: Arrays) -> Arrays:
        """The second model's outputs under the first's names, and for a lossy pair in its float types."""
        if not self.shares_a_framework and len(outputs) == len(expected):
            # An exporter names the outputs as it likes, but keeps their order.
            names = {name.removeprefix("output/"): name for name in (*outputs, *expected)}
            keys = [names[name.removeprefix("output/")] for name in outputs]
            outputs = dict(
                zip(keys if set(keys) == set(expected) else expected, outputs.values(), strict=True)
            )
        if self.precision is None:
            return outputs
        return {k: converted(v, expected[k].dtype) if k in expected else v for k, v in outputs.items()}


def _lossy_format(first: Runner, second: Runner) -> str | None:
    """The coarsest number format that only one of the models has."""
    changed = first.formats ^ second.formats
    return next((name for name in (*_QUANTIZED, *FLOAT_FORMATS) if name in changed), None)


def load_failure(runner: Runner) -> CannotRun | None:
    try:
        with runner.loaded():
            return None
    except CannotRun as failure:
        return failure

"""Tracing with Dynamo: its settings, and the frame that it is in the middle of."""

import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals


def compile_whole(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function` as one graph, and leaves the argument checks of `torch.distributions` alone.

    The first `torch.compile` of a process would otherwise switch them off.
    """
    validates = torch.distributions.Distribution._validate_args
    try:
        return torch.compile(function, backend=backend, fullgraph=True)
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)


@contextmanager
def settings(most_graphs: int, free_sources: str) -> Iterator[None]:
    """Configures Dynamo for one trace. Inputs whose source matches `free_sources` get dynamic sizes."""
    with (
        torch_internals.dynamo_config.patch(
            skip_nnmodule_hook_guards=False,  # A hook that is added later must fire.
            specialize_float=False,  # With the next setting, a float is constant until it changes.
            assume_static_by_default=True,
            # Earlier versions then miss `.half()`, and whatever else replaces a parameter's data.
            skip_tensor_guards_with_matching_dict_tags=torch.__version__ >= "2.14",
            use_recursive_dict_tags_for_guards=False,  # It misses a layer whose class has changed.
            record_runtime_overhead=False,
            allow_rnn=True,
            recompile_limit=most_graphs,
            suppress_errors=False,
        ),
        torch_internals.inductor_config.patch(freezing=False),  # Dynamo would otherwise bake in the weights.
        torch.compiler.config.patch(dynamic_sources=free_sources),  # type: ignore[attr-defined]
    ):
        yield


@contextmanager
def beside_threads() -> Iterator[None]:
    """Keeps a trace from rewinding the generators, and from telling other threads that they are compiled."""
    with (
        _replaced(random, "setstate", lambda *_: None),
        _replaced(torch.random, "set_rng_state", lambda *_: None),
        _replaced(torch.cuda, "set_rng_state", lambda *_: None),
        _replaced(torch.compiler, "_compile_session_context", lambda _: nullcontext()),
    ):
        yield


def _replaced(holder: Any, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replaces a function for this thread alone. `replacement` gets the original before the arguments."""
    original: Any = getattr(holder, name, None)
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return replacement(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    return nullcontext() if original is None else torch_internals.patched(holder, name, call)


class TracedFrame:
    """A function that Dynamo is in the middle of."""

    def __init__(self, translator: Any) -> None:
        self._translator = translator
        self.code: CodeType = translator.f_code
        self.module_name = str(translator.f_globals.get("__name__"))
        self.graph: fx.Graph = translator.output.graph
        self.root_locals: dict[str, Any] = translator.output.local_scope

    @property
    def instruction(self) -> Any:
        """The bytecode instruction that is traced next, with its `opname` and its `exn_tab_entry`."""
        return self._translator.instructions[self._translator.instruction_pointer]

    def caller(self) -> "TracedFrame":
        return TracedFrame(self._translator.parent)

    def tensor_on_top(self) -> fx.Node | None:
        top = self._translator.stack[-1].realize()
        return top.as_proxy().node if type(top).__name__ == "TensorVariable" else None

    def replace_top(self, constant: Any) -> None:
        self._translator.stack[-1] = torch_internals.torch_variables.ConstantVariable.create(constant)

    def source_of_size(self, size: Any) -> str:
        """An expression that computes a symbolic size from the inputs, in the form of `source_of`."""
        sources = {
            str(symbol): each[0].name for symbol, each in size.node.shape_env.var_to_sources.items() if each
        }
        return re.sub(r"\b[a-z]+\d+\b", lambda symbol: sources.get(symbol[0], symbol[0]), str(size.node.expr))


@contextmanager
def watching_dynamo(watcher: Any) -> Iterator[None]:
    """Routes each instruction of this thread's trace through `watcher.step`.

    `is_compiling()` and the like answer False in the frames for which `watcher.denies_compiling` is true.
    """

    def answers(original: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
        denies = watcher.denies_compiling(TracedFrame(traced_frame().output.current_tx))
        return {question: answer and not denies for question, answer in original().items()}

    def step(original: Callable[[Any], bool], translator: Any) -> bool:
        if translator.instruction_pointer is None:
            return original(translator)
        return watcher.step(TracedFrame(translator), partial(original, translator))

    with (
        _replaced(torch_internals.torch_variables, "tracing_state_functions", answers),
        _replaced(torch_internals.TranslatorBase, "step", step),
    ):
        yield


def source_of(placeholder: fx.Node) -> str:
    """The expression that Dynamo reads an input from, such as "L['args'][0]"."""
    return placeholder.meta["grapharg"].source.name


def is_number(placeholder: fx.Node) -> bool:
    """True for a Python float that Dynamo wraps in a new tensor in each call."""
    return placeholder.meta["grapharg"].pass_arg_as_tensor


def fake_input(placeholder: fx.Node, value: Any) -> Any:
    """A fake tensor for an input, with Dynamo's symbolic sizes, so that assumptions on them are guarded."""
    context = torch_internals.TracingContext.get()
    if not isinstance(value, Tensor):
        return value
    symbolic = context.tensor_to_context.get(value)
    return context.fake_mode.from_tensor(
        value, symbolic_context=symbolic, source=placeholder.meta["grapharg"].source
    )


def traced_frame() -> Any:
    """The frame that Dynamo is compiling: `f_locals`, and `output` with its `compiler_fn` and `export`."""
    return torch_internals.InstructionTranslator.current_tx()


def draws_python_randoms() -> bool:
    """Whether the frame uses Python's `random`. Dynamo freezes the state of a generator of the user's."""
    output = traced_frame().output
    return bool(output.random_calls) or any(
        isinstance(each, random.Random) for each in output.side_effects.keepalive
    )


def traced_code() -> set[CodeType]:
    """The code objects of all the functions that Dynamo has traced for the current graph."""
    return set(torch_internals.TracingContext.get().traced_code)


def traced_modules() -> list[nn.Module]:
    """All modules that the current trace has met, including unregistered ones, such as one in a list."""
    return [each for each in traced_frame().output.side_effects.keepalive if isinstance(each, nn.Module)]


def traced_local(context: Any, name: str) -> Any:
    """The object in a local variable of the function that called `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


def compile_by_inductor(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Inductor's code for a function of tensors, with no guards before it. A backend may call this too."""
    with torch_internals.tracing(None):
        graph = torch_internals.make_fx(function, tracing_mode="fake")(*inputs)
        return torch_internals.inductor_compile(graph, list(inputs), {"freezing": False})

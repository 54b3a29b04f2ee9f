"""The only door to private and experimental torch. Each use stands here, with its reason.

Names are looked up on first use, as `torch_internals.NAME`. So a rename in torch costs the feature that needs
the name, and never the import of normfuse or the loading of a saved model.
"""

import copy
import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from pkgutil import resolve_name
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad, profiler
from torch.nn.modules import module as modules

from normfuse.errors import NormfuseError


class UnsupportedTorch(NormfuseError):
    """This version of torch lacks something private that normfuse uses."""


_GRAPHS = {
    # The types of the operators in a graph have no public name.
    "OpOverload": "torch._ops:OpOverload",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    # Exported programs describe their arguments with it, and transformers registers its outputs there.
    "pytree": "torch.utils._pytree",
    # The Python bindings of operators that `torch.nn.functional` wraps. The wrappers cost a microsecond each.
    "nn_bindings": "torch._C:_nn",
    # Autocast can be asked about, and switched off, only for one device type at a time otherwise.
    "any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "autocast_disabled": "torch._C:_DisableAutocast",
    # A convolution whose weight is in oneDNN's layout already. Inductor's freezing uses the same two.
    "pack_conv_weight": "torch:ops.mkldnn._reorder_convolution_weight.default",
    "conv_with_packed_weight": "torch:ops.mkldnn._convolution_pointwise.default",
    # The documented way to intercept operators lives in a private module.
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
}
_LIVE = {
    # What `torch.compile(module)` returns, which is unwrapped.
    "CompiledModule": "torch._dynamo:OptimizedModule",
    # The ATen graph of a Dynamo graph, with composite operators such as `batch_norm` left whole.
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    "TracingContext": "torch._guards:TracingContext",
    "has_unbacked_symbols": "torch.fx.experimental.symbolic_shapes:has_free_unbacked_symbols",
    # A function's graphs with their guards. Calling these directly compiles nothing on a miss, and halves
    # the time of a tiny model.
    "cache_entries": "torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
    # Whether Dynamo intercepts Python's calls now. Asking costs a tenth of what switching that off does.
    "frame_callback": "torch._C._dynamo.eval_frame:get_eval_frame_callback",
    # A dict's version grows with each change to it, so a snapshot need not compare the items.
    "dict_version": "torch._C._dynamo.guards:dict_version",
    # Adds a guard of normfuse's own to a graph.
    "GuardManagerType": "torch._dynamo.guards:GuardManagerType",
    "GlobalStateSource": "torch._dynamo.source:GlobalStateSource",
    # Frees a function's graphs, which Dynamo would keep for the life of the process.
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    # These settings are patched only while normfuse traces.
    "dynamo_config": "torch._dynamo.config",
    "inductor_config": "torch._inductor.config",
    # Compiles a graph with no guards before it, apart from any trace that is under way.
    "inductor_compile": "torch._inductor:compile",
    "tracing": "torch._guards:tracing",
    # Runs a function while an outer `torch.compile` traces, to put the rewrite before its backend.
    "comptime": "torch._dynamo.comptime:comptime",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    # Dynamo tells all code that it is being compiled, and has no hook between two instructions.
    "torch_variables": "torch._dynamo.variables.torch",
    "TranslatorBase": "torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    # The tracer of an outer `torch.export`, and a way to compute on real weights while it is active.
    "get_proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "dispatch_modes_disabled": "torch.utils._python_dispatch:_disable_current_modes",
    "function_modes_disabled": "torch._C:DisableTorchFunction",
    # Copy-on-write marks show every write to a weight. Version counters miss those through `.data`.
    "lazy_clone": "torch:_lazy_clone",
    "is_copy_on_write": "torch._C:_is_cow_tensor",
    "storage_address": "torch._C:_data_address",
    # Whether a dispatch mode or a functorch transform watches the operators.
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "functorch_is_active": "torch._C:_are_functorch_transforms_active",
}
_EXPORT = {
    # Symbolic sizes: exporting with sizes of 1 left free, and reasoning about sizes without fixing them.
    "shape_config": "torch.fx.experimental._config",
    "symbolic_shapes": "torch.fx.experimental.symbolic_shapes",
    "proxy_tensor": "torch.fx.experimental.proxy_tensor",
    "sympy_functions": "torch.utils._sympy.functions",
    "is_contiguous_or_false": "torch._prims_common:is_contiguous_or_false",
    "assume": "torch:_check",
    # New nodes of an exported program need fake values.
    "FakeTensor": "torch._subclasses:FakeTensor",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
}
_KERNELS = {
    # One native call checks all the operands of a kernel. In Python that takes longer than a small norm.
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    # A kernel reads raw memory, so it must know that nothing wraps or records a tensor.
    "dispatch_keys": "torch._C:_dispatch_keys",
    "thread_dispatch_keys": "torch._C:_dispatch_tls_local_include_set",
    "dispatch_key": "torch._C:_dispatch_key_parse",
    "has_storage": "torch._C:_has_storage",
    # Whether autocast widens `rms_norm` differs between versions of torch.
    "has_kernel_for_dispatch_key": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    # The library that holds torch's thread pool.
    "extension_file": "torch._C:__file__",
    # Allocation without the dispatcher, and the stream and the device without Python objects. A kernel must
    # beat torch's own norm from end to end, and a small one takes a few microseconds in all.
    "empty_strided_cpu": "torch._C._dynamo.guards:_empty_strided_cpu",
    "empty_strided_cuda": "torch._C._dynamo.guards:_empty_strided_cuda",
    "current_cuda_device": "torch._C:_cuda_getDevice",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
}
_PATHS = _GRAPHS | _LIVE | _EXPORT | _KERNELS


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(name)
    try:
        value = globals()[name] = resolve_name(_PATHS[name])
    except (ImportError, AttributeError) as error:
        raise UnsupportedTorch(
            f"torch {torch.__version__} lacks {_PATHS[name].replace(':', '.')}, which normfuse uses, "
            "so update normfuse or install an earlier torch."
        ) from error
    return value


def require_live() -> None:
    """Looks up all that an optimized module needs, so that nothing goes missing in the middle of a call."""
    for name in (*_GRAPHS, *_LIVE, "TensorGuards", "dispatch_keys", "has_storage"):
        if name not in globals():
            __getattr__(name)


def _get(name: str) -> Any:
    return globals()[name] if name in globals() else __getattr__(name)


# Operators. Their schemas say what they write and alias, and have no public accessor.


def schema(op: Any) -> Any:
    """The schema of a torch operator, or None for any other callable."""
    return getattr(op, "_schema", None)


def operator_name(op: Any) -> str:
    """An operator's name without namespace or overload, such as "add" for `aten.add.Tensor`."""
    return op._opname


def replace_operator_call(op: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Patches one of our own operators: the dispatcher's way back into Python is slower than a small norm."""
    if hasattr(op, "_op"):
        op._op = wrap(op._op)


def is_profiling() -> bool:
    return getattr(profiler, "_is_profiler_enabled", True)


def in_forward_ad() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def has_aliases(tensor: Tensor) -> bool:
    """True if more than this tensor and the storage's Python object hold its storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def is_erased(node: fx.Node) -> bool:
    return node._erased


# Modules. `nn.Module` has no public way to list hooks, or to take over a call without changing the class.


WEIGHTS, LAYERS = ("_parameters", "_buffers"), "_modules"
MODULE_TABLES = (
    *(*WEIGHTS, LAYERS, "_backward_hooks", "_backward_pre_hooks"),
    *("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
)
"""The dicts that a call of a module reads."""


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def has_global_hooks() -> bool:
    """True if a forward hook is registered for all modules. Dynamo has no guard for such hooks."""
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def load_state_dict_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._load_state_dict_pre_hooks


def tables(module: nn.Module) -> dict[str, dict[str, Any]]:
    """A module's dicts of parameters, buffers and children, by attribute name.

    Reading these skips `Module.__getattr__`, which takes a microsecond a level.
    """
    return {name: vars(module)[name] for name in (*WEIGHTS, LAYERS)}


def call_override(module: nn.Module) -> Any:
    """The callable that replaces the module's call, as `Module.compile` sets one, or None.

    Dynamo looks past it, and neither a copy nor a pickle keeps it.
    """
    return vars(module).get("_compiled_call_impl")


write_count: Callable[[Tensor], int] = attrgetter("_version")


CONVERTING_METHOD = "_apply"
"""The method that `Module.to`, `half` and the like call on a module and on each of its children."""


def override_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls a module with its hooks, as `module(...)` does, but ignores any `call_override`."""
    return module._call_impl(*args, **kwargs)


def uncompiled(module: Any) -> Any:
    return module._orig_mod if isinstance(module, _get("CompiledModule")) else module


# Exported programs. Their parts can be read in public, but not replaced.


def with_weights(program: Any, state_dict: dict[str, Any], constants: dict[str, Any]) -> None:
    program._state_dict, program._constants = state_dict, constants


def copy_guards(source: Any, program: Any) -> None:
    program._guards_code = list(source._guards_code)


def forget_tracer(module: nn.Module) -> None:
    """Drops the tracer class of an exported graph, as unpickling would call that tracer and fail."""
    vars(module)["_tracer_cls"] = None


@contextmanager
def patched(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of the block, where export or Dynamo offers no hook."""
    own = vars(holder).get(name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        delattr(holder, name) if own is None else setattr(holder, name, own)


def real_tensors(fake_mode: Any) -> dict[int, Tensor]:
    """The real tensor behind each fake one, by the fake's id. Export hides the weights while it traces."""
    converter = fake_mode.fake_tensor_converter
    known = converter.meta_converter.describer.lookup_tensor.items()
    return {id(fake): real for real, key in known if (fake := converter.tensor_memo.get(key)) is not None}


def when_traced(tracer: Any, edit: Callable[[], None]) -> None:
    """Calls `edit` once an export's graph is complete, which is when `make_fx` first prunes it."""
    graph = tracer.graph

    def prune(*args: Any, **kwargs: Any) -> Any:
        del graph.eliminate_dead_code
        with _get("dispatch_modes_disabled")(), _get("function_modes_disabled")():
            edit()
        return graph.eliminate_dead_code(*args, **kwargs)

    graph.eliminate_dead_code = prune


def before_program(edit: Callable[[fx.GraphModule, Any, dict[str, Any]], bool]) -> None:
    """Shows `edit` the graph, signature and weights of each new exported program, until it returns True.

    Export takes the last two from the module after it has traced, and offers no hook there.
    """
    kind: Any = torch.export.ExportedProgram
    original = getattr(kind.__init__, "_before_normfuse", kind.__init__)

    def init(self: Any, *args: Any, **parts: Any) -> None:
        if not args and edit(parts["root"], parts["graph_signature"], parts["state_dict"]):
            kind.__init__ = original
        original(self, *args, **parts)

    vars(init)["_before_normfuse"] = original
    kind.__init__ = init


# Dynamo.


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
def dynamo_settings(most_graphs: int, free_sources: str) -> Iterator[None]:
    """Configures Dynamo for one trace. Inputs whose source matches `free_sources` get dynamic sizes."""
    with (
        _get("dynamo_config").patch(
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
        _get("inductor_config").patch(freezing=False),  # Dynamo would otherwise bake in the weights.
        torch.compiler.config.patch(dynamic_sources=free_sources),  # type: ignore[attr-defined]
    ):
        yield


@contextmanager
def dynamo_beside_threads() -> Iterator[None]:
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

    return nullcontext() if original is None else patched(holder, name, call)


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
        self._translator.stack[-1] = _get("torch_variables").ConstantVariable.create(constant)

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
        _replaced(_get("torch_variables"), "tracing_state_functions", answers),
        _replaced(_get("TranslatorBase"), "step", step),
    ):
        yield


def forget_graphs(code: CodeType) -> None:
    _get("reset_code")(code)


def guarded_code(code: CodeType, arguments: dict[str, Any]) -> tuple[CodeType, Any] | None:
    """What Dynamo has compiled `code` into, and its guards, if those hold for these arguments."""
    for entry in _get("cache_entries")(code):
        if (compiled := entry.code) is not None and entry.guard_manager.root.check(arguments):
            return compiled, entry.guard_manager
    return None


def graphs_called_by(compiled: CodeType) -> list[str]:
    """The globals in which Dynamo's code finds what the backend returned."""
    return [name for name in compiled.co_names if name.startswith("__compiled_fn")]


# Guards form a tree. Each node has a value that it reaches from its parent's, and tests of that value.

NO_ALIASING, NO_ATTRIBUTE = "NO_TENSOR_ALIASING", "NO_HASATTR"
SHALLOW_GUARDS = frozenset({
    *("TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH", "DICT_LENGTH"),
    *("DICT_CONTAINS", "TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD", NO_ALIASING),
})  # fmt: skip
"""Guards that test only their own value: its identity, its keys, or a tensor's type, sizes and device."""
VALUE_GUARDS = frozenset({"EQUALS_MATCH", "LENGTH_CHECK"})


class GuardStep(Enum):
    """How a node of the guard tree gets its value from its parent's."""

    ATTRIBUTES = auto()
    CLASS = auto()
    CLASS_ATTRIBUTES = auto()
    ITEM = auto()
    OTHER = auto()


_STEPS = {
    "GetGenericDictGuardAccessor": GuardStep.ATTRIBUTES,
    "TypeGuardAccessor": GuardStep.CLASS,
    "TypeDictGuardAccessor": GuardStep.CLASS_ATTRIBUTES,
    "DictGetItemGuardAccessor": GuardStep.ITEM,
    "TupleGetItemGuardAccessor": GuardStep.ITEM,
}


class GuardNode:
    def __init__(self, manager: Any, step: GuardStep = GuardStep.OTHER) -> None:
        self._manager, self.step = manager, step
        self.source: str = manager.get_source()
        self.kind: Any = manager.get_type_of_guarded_value()
        self.guards = {type(guard).__name__ for guard in manager.get_leaf_guards()}

    def children(self) -> list["GuardNode"]:
        manager = self._manager
        if hasattr(manager, "get_key_value_managers"):  # A dict whose order is guarded.
            entries = manager.get_key_value_managers().values()
            return [
                GuardNode(child, GuardStep.ITEM) for entry in entries for child in entry if child is not None
            ]
        steps = (_STEPS.get(type(accessor).__name__, GuardStep.OTHER) for accessor in manager.get_accessors())
        return list(map(GuardNode, manager.get_child_managers(), steps))

    def add(self, test: Callable[[Any], bool]) -> None:
        self._manager.add_lambda_guard(test, [test.__name__], None)


class GuardTree(GuardNode):
    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.check: Callable[[dict[str, Any]], bool] = root.check
        """Runs all the guards on the locals of a frame."""

    def only(self, sources: set[str]) -> "GuardTree":
        """A copy of the tree that keeps only the nodes with these sources, and the guards on sizes."""
        return GuardTree(self._manager.clone_manager(lambda node: node.get_source() in sources))


def guard_tree(guards: Any) -> GuardTree:
    return GuardTree(guards.root)


def are_in_use(guards: Any, code: CodeType) -> bool:
    """True if these guards still belong to a graph of `code`.

    Dynamo drops them at `torch.compiler.reset`, and when an object whose identity they test is freed.
    """
    return guards in map(_guards_of, _get("cache_entries")(code))


_guards_of = attrgetter("guard_manager")


def add_guard(test: Callable[[Any], bool], source: str) -> None:
    """Adds `test` to the guards of the graph being compiled, in a new node. Call it in a backend."""

    def add(guards: Any) -> None:
        kind = _get("GuardManagerType").GUARD_MANAGER
        GuardNode(guards.root.globals_dict_manager({source: None}, source, None, kind)).add(test)

    _when_guarded(add)


def add_last_guard(test: Callable[[dict[str, Any]], bool]) -> None:
    """Adds a guard on the frame's locals, which runs only after those on types and ranks have passed."""
    _when_guarded(lambda guards: guards.root.add_epilogue_lambda_guard(test, [test.__name__], None))


def _when_guarded(edit: Callable[[Any], None]) -> None:
    def normfuse_guard(builder: Any, _: Any) -> None:
        edit(builder.guard_manager)

    traced_frame().output.guards.add(_get("GlobalStateSource")().make_guard(normfuse_guard))


def reader_at(*sources: str) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    """A function from a frame's locals to the values of these sources."""
    return eval(f"lambda L: ({''.join(f'{source},' for source in sources)})", {})


def forget_copied_identities() -> None:
    """Drops the identity guards that come from `copy.deepcopy` using `id` for its memo. Call it in a backend.

    With them, the graph of a model that copies its configuration would serve no copy of that model.
    """
    output = traced_frame().output
    for guard in [guard for guard in output.guards if guard.create_fn_name() == "ID_MATCH"]:
        is_plain = guard.name.startswith("L[") and "___" not in guard.name  # Dynamo's helpers start so.
        if is_plain and guard.user_stack and guard.user_stack[-1].filename == copy.__file__:
            value = eval(guard.name, {"L": output.local_scope, "G": output.global_scope})
            # A number, an enum or a function is its own copy, and may have no other guard.
            is_record = getattr(value, "__dict__", None) and not (isinstance(value, Enum) or callable(value))
            if is_record or isinstance(value, dict | list | set):
                output.guards.inner.remove(guard)


def source_of(placeholder: fx.Node) -> str:
    """Where Dynamo reads an input from, such as "L['args'][0]"."""
    return placeholder.meta["grapharg"].source.name


def is_number(placeholder: fx.Node) -> bool:
    """True for a Python float that Dynamo wraps in a new tensor in each call."""
    return placeholder.meta["grapharg"].pass_arg_as_tensor


def fake_input(placeholder: fx.Node, value: Any) -> Any:
    """A fake tensor for an input, with Dynamo's symbolic sizes, so that assumptions on them are guarded."""
    context = _get("TracingContext").get()
    if not isinstance(value, Tensor):
        return value
    symbolic = context.tensor_to_context.get(value)
    return context.fake_mode.from_tensor(
        value, symbolic_context=symbolic, source=placeholder.meta["grapharg"].source
    )


def traced_frame() -> Any:
    """The frame that Dynamo is compiling: `f_locals`, and `output` with its `compiler_fn` and `export`."""
    return _get("InstructionTranslator").current_tx()


def draws_python_randoms() -> bool:
    """Whether the frame uses Python's `random`. Dynamo freezes the state of a generator of the user's."""
    output = traced_frame().output
    return bool(output.random_calls) or any(
        isinstance(each, random.Random) for each in output.side_effects.keepalive
    )


def traced_code() -> set[CodeType]:
    """The code objects of all the functions that Dynamo has traced for the current graph."""
    return set(_get("TracingContext").get().traced_code)


def traced_modules() -> list[nn.Module]:
    """All modules that the current trace has met, including unregistered ones, such as one in a list."""
    return [each for each in traced_frame().output.side_effects.keepalive if isinstance(each, nn.Module)]


def traced_local(context: Any, name: str) -> Any:
    """The object in a local variable of the function that called `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


def compile_by_inductor(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Inductor's code for a function of tensors, with no guards before it. A backend may call this too."""
    with _get("tracing")(None):
        graph = _get("make_fx")(function, tracing_mode="fake")(*inputs)
        return _get("inductor_compile")(graph, list(inputs), {"freezing": False})

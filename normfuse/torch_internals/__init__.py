"""The only door to private and experimental torch. Each use stands in this package, with its reason.

Names are looked up on first use, as `torch_internals.NAME`. So a rename in torch costs the feature that needs
the name, and never the import of normfuse or the loading of a saved model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pkgutil import resolve_name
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

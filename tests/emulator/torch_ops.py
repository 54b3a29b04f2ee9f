"""Torch's CUDA kernels, computed by its CPU kernels on the same memory.

All above the kernels is torch's own CUDA path: the allocator, streams, autocast, and the composite operators
that choose layouts and backends. As on a GPU, devices must not be mixed, float32 products round to TF32 where
torch's flags allow it, and an index out of range ends the process's use of the device.
"""

import os
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_NO_KERNEL = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned"}
_TAKE_HOST_TENSORS = {"copy_", "index", "_index_put_impl_"}
_PRODUCTS = {"convolution": (0, 1), "mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_context = {"lost": False}


def adapt(_):
    if os.environ.get("EMULATOR_DRY"):  # For timing the host's work, which the stand-ins below would replace.
        return
    # Attention has no CPU kernel that goes by these backends' names.
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
    torch.cuda._device_count_nvml = lambda: -1
    names = [
        name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA") if name[:6] == "aten::"
    ]
    with warnings.catch_warnings(action="ignore"):
        for name in (*names, "aten::copy_", "aten::convolution"):
            packet, _, overload = name[6:].partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            if packet not in _NO_KERNEL and not operator.is_view:
                _library.impl(operator, partial(_run, operator), "CUDA")


def _run(operator, *args, **kwargs):
    if _context["lost"]:
        raise RuntimeError("CUDA error: device-side assert triggered")
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        name, tensors = (
            operator._opname,
            [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)],
        )
        devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()}
        if len(devices) > 1 and name not in _TAKE_HOST_TENSORS:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), kwargs.get("device"))
        host_args, host_kwargs = tree_map_only(torch.Tensor, _on_host, (list(args), kwargs))
        outs = [argument.name for argument in operator._schema.arguments if argument.is_out]
        host_kwargs |= {out: torch.empty(0, dtype=kwargs[out].dtype) for out in outs}
        if "device" in kwargs:
            host_kwargs["device"] = "cpu"
        for index in _PRODUCTS[name] if name in _PRODUCTS and _allows_tf32(name) else ():
            host_args[index] = _rounded_to_tf32(host_args[index])
        try:
            result = _ON_THE_CPU.get(name, operator)(*host_args, **host_kwargs)
        except (IndexError, RuntimeError) as error:
            if "Dimension" not in str(error) and any(
                s in str(error) for s in ("out of range", "out of bounds")
            ):
                _context["lost"] = True
            raise
        for out in outs:
            _on_host(kwargs[out].resize_(host_kwargs[out].shape)).copy_(host_kwargs[out])
        if outs:
            return kwargs[outs[0]] if len(outs) == 1 else tuple(kwargs[out] for out in outs)
        if name.endswith("_") and result is not None:
            return args[0]
        return tree_map_only(torch.Tensor, partial(_on_device, device=device), result)


def _on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype).set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _on_device(tensor, device):
    result = torch.empty_like(tensor, device=device)
    _on_host(result).copy_(tensor)
    return result


def _allows_tf32(name):
    setting = torch.backends.cudnn.conv if name == "convolution" else torch.backends.cuda.matmul
    return setting.fp32_precision == "tf32"


def _rounded_to_tf32(tensor):
    """To ten bits of mantissa."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _rms_norm(x, shape, weight, eps):
    return torch.rms_norm(x, shape, weight, eps), torch.empty(0)


def _group_norm(x, *args):
    """On a GPU its result is contiguous, whatever the layout of its input."""
    return aten.native_group_norm(x.contiguous(), *args)


def _convolution_add_relu(x, weight, z, alpha, bias, *settings):
    """cuDNN broadcasts no addend, and takes one format for all: channels-last if x or the weight has it."""
    is_last = any(torch._prims_common.suggest_memory_format(t) == torch.channels_last for t in (x, weight))
    if _allows_tf32("convolution"):
        x, weight = _rounded_to_tf32(x), _rounded_to_tf32(weight)
    y = torch.conv2d(x.float(), weight.float(), bias.float(), *settings)
    if z is not None:
        assert (z.shape, z.dtype) == (y.shape, x.dtype)
        y = y + alpha * z.float()
    return (
        y.relu()
        .to(x.dtype)
        .contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)
    )


_ON_THE_CPU = {
    "cudnn_convolution_add_relu": _convolution_add_relu,
    "cudnn_convolution_relu": lambda x, weight, *rest: _convolution_add_relu(x, weight, None, 0, *rest),
    "native_group_norm": _group_norm,
    "cudnn_batch_norm": _batch_norm,
    "_fused_rms_norm": _rms_norm,
}

"""Types and shapes of an ONNX node's outputs, with run-time sizes followed through reshapes.

They are derived from the model's inputs. What a model declares about its inner values goes stale when
somebody edits it, so that is believed only where nothing can be derived, and only if none of it is stale.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfuse.frontends.onnx import runtime_inference
from normfuse.frontends.onnx.read_contents import constant_tensor
from normfuse.frontends.onnx.read_node import DTYPE_NAMES, DTYPES, LARGEST_SHAPE_TENSOR, OnnxNode, positions
from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import Dim, Shape, Size, align, divide, elements, product

Type = tuple[str | None, Sequence[Any] | None]
"""A dtype and a shape, in which anything but an int or a `Size` is an unknown size."""

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Mod")
_CONTRIB_LIKE_INPUT = (
    "Gelu FastGelu BiasGelu QuickGelu GroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
_LIKE_INPUT = (
    *"Relu Identity Sqrt Sigmoid Erf Tanh Softmax GroupNormalization MeanVarianceNormalization".split(),  # noqa: SIM905
    *(f"com.microsoft.{name}" for name in _CONTRIB_LIKE_INPUT.split()),
    "ai.onnx.ml.Imputer",
    "BatchNormalization",
    # Experimental operators of early opsets, for some of which the runtime infers nothing.
    *"Affine ImageScaler ParametricSoftplus Scale ScaledTanh ThresholdedRelu".split(),  # noqa: SIM905
)
# What tf2onnx writes for the end of an axis. Other exporters write more.
_TO_THE_END = 10**9
_POOLS = ("MaxPool", "AveragePool", "LpPool")
# Before it, ONNX counts a `ceil_mode` window that starts in the padding, and runtimes do not.
_POOLS_MENDED_IN = 22


class Shapes:
    def __init__(self, model: ir.Model, trusting: bool) -> None:
        self._trusting = trusting
        self._free: set[Dim] = set()
        self._versions = model.opset_imports
        self._serial = count()
        self._broadcasts: dict[frozenset[Dim], Size] = {}
        self._members: dict[Dim, frozenset[Dim]] = {}
        self._inferred: dict[tuple, list[Type]] = {}

    def unknown(self) -> Size:
        return Size((f"?{next(self._serial)}",))

    def value(self, origin: ir.Value, derived: Type = (None, None)) -> Value:
        dtype, shape = derived
        if isinstance(origin.type, ir.TensorType):
            dtype = dtype or DTYPE_NAMES.get(origin.type.dtype)
            if shape is None and origin.shape is not None and (self._trusting or origin.producer() is None):
                shape = origin.shape.dims
        dims = None if shape is None else tuple(dim if _is_size(dim) else self.unknown() for dim in shape)
        return Value(origin.name or "", dtype, dims, origin=origin)

    def model_input(self, origin: ir.Value) -> Value:
        """The value of a graph input.

        Sizes of one name count as equal only on the same axis, since some models give all sizes one name.
        """
        dims = [
            Size((f"{dim.value}@{axis}",))
            if isinstance(dim, ir.SymbolicDim) and str(dim.value).isidentifier() and dim.value
            else dim
            for axis, dim in enumerate(origin.shape or ())
        ]
        value = self.value(origin, (None, None if origin.shape is None else dims))
        self._free.update(dim for dim in value.shape or () if isinstance(dim, Size))
        return value

    def is_stale(self, value: Value) -> bool:
        """Whether the model declares another shape, or fixes a size that is dynamic."""
        pairs = zip(value.origin.shape or (), value.shape or (), strict=False)
        fixes = any(_is_size(declared) and dim in self._free for declared, dim in pairs)
        return fixes or contradicts(value.origin.shape, value.shape)

    def infer(self, call: OnnxNode) -> list[Type]:
        """The types of a node's first outputs."""
        if call.operator == "Constant":
            tensor = constant_tensor(call.node)
            return [] if tensor is None else [(DTYPE_NAMES[tensor.dtype], tensor.shape.numpy())]
        if call.input(0) is None:
            return []
        if call.operator in _LIKE_INPUT:
            return [(call.x.dtype, call.x.shape)]
        if call.operator in ("ai.onnx.ml.Scaler", "ai.onnx.ml.Normalizer"):
            return [("float32", call.x.shape)]
        if call.operator in ("LayerNormalization", "SimplifiedLayerNormalization"):
            # In ONNX Runtime's forms of these, the weight may have another type, and the result has that one.
            return [((call.input(1) or call.x).dtype or call.x.dtype, call.x.shape)]
        if call.operator == "Crop":
            return [(call.x.dtype, _crop(call))]
        if call.operator in _ARITHMETIC and call.opset >= 7:
            return [(call.x.dtype, self.broadcast_inputs(call))]
        if call.operator == "com.microsoft.FusedMatMul":
            return [(call.x.dtype, _fused_matmul(self, call))]
        types = self._ask_onnx(_without_activation(call))
        if _has_disputed_windows(call):
            return [(dtype, shape and [shape[0], *[None] * (len(shape) - 1)]) for dtype, shape in types]
        if rule := _BETTER_SHAPES.get(call.operator):
            dtype, shape = types[0] if types else (None, None)
            better = rule(self, call)
            return [(dtype, shape if better is None else better)]
        return types

    def broadcast_inputs(self, call: OnnxNode) -> Shape | None:
        return self.broadcast([value.shape for value in call.inputs if value])

    def broadcast(self, shapes: list[Shape | None]) -> Shape | None:
        known = [shape for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return None
        rank = max(map(len, known))
        return tuple(self._widest(set(dims)) for dims in zip(*(align(s, rank) for s in known), strict=True))

    def _widest(self, dims: set[Dim]) -> Dim:
        dims = dims - {1} or dims
        if len(dims) == 1 or any(isinstance(dim, int) for dim in dims):
            return min(dims, key=lambda dim: isinstance(dim, Size))
        # Either may be 1, so the result is a size of its own: the same one wherever the same sizes meet.
        members = frozenset[Dim]().union(*(self._members.get(dim, {dim}) for dim in dims))
        if len(members) > 8:
            members = frozenset(dims)
        size = self._broadcasts.setdefault(members, self.unknown())
        self._members[size] = members
        return size

    def _ask_onnx(self, call: OnnxNode) -> list[Type]:
        """Infer output types by the operator's schema, once for nodes that differ only in dynamic sizes."""
        node = call.node
        dims = (dim for value in call.inputs if value for dim in value.shape or ())
        sizes = list({dim: None for dim in dims if isinstance(dim, Size)})

        def numbered(value: Value) -> tuple:
            shape = [str(sizes.index(dim)) if isinstance(dim, Size) else dim for dim in value.shape or ()]
            return value.dtype, None if value.shape is None else tuple(shape)

        types = tuple(numbered(value) if value else None for value in call.inputs)
        data = {index: _small_constant(call, index) for index in range(len(call.inputs))}
        attributes = tuple(
            ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values()
        )
        held = tuple(None if array is None else array.tobytes() for array in data.values())
        key = node.domain, node.op_type, attributes, types, held, tuple(not v.name for v in node.outputs)
        if key not in self._inferred:
            self._inferred[key] = self._run_inference(node, attributes, types, data)
        return [
            (dtype, shape and [sizes[int(dim)] if isinstance(dim, str) else dim for dim in shape])
            for dtype, shape in self._inferred[key]
        ]

    def _run_inference(self, node: ir.Node, attributes: tuple, types: tuple, data: dict) -> list[Type]:
        if any(given and given[0] is None for given in types):
            return []
        names = [f"x{index}" if given else "" for index, given in enumerate(types)]
        outputs = [f"y{index}" for index in range(len(node.outputs))]
        proto = onnx.helper.make_node(node.op_type, names, outputs, domain=node.domain)
        proto.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
        pairs = zip(names, types, strict=True)
        inputs = {name: onnx.helper.make_tensor_type_proto(DTYPES[t[0]], t[1]) for name, t in pairs if t}
        constants = ((names[index], array) for index, array in data.items() if array is not None)
        tensors = {name: onnx.numpy_helper.from_array(array, name) for name, array in constants}
        version = self._versions.get(node.domain, 1)
        try:
            if onnx.defs.has(node.op_type, version, node.domain):
                found = self._infer_standard(proto, version, inputs, tensors)
            elif (node.domain, node.op_type) in runtime_inference.operators():
                proto.output[:] = [
                    name if v.name else "" for name, v in zip(outputs, node.outputs, strict=True)
                ]
                found = runtime_inference.infer_node_outputs(proto, inputs, tensors, self._versions)
            else:
                return []
        except (
            runtime_inference.Refused,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            ValueError,
        ):
            return []
        return [_from_proto(found.get(name, onnx.TypeProto()).tensor_type) for name in outputs]

    def _infer_standard(self, node: onnx.NodeProto, version: int, inputs: dict, tensors: dict) -> dict:
        version = max(version, _POOLS_MENDED_IN) if node.op_type in _POOLS else version
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, version, node.domain),
            node,
            {"": onnx.TypeProto(), **inputs},
            tensors,
            opset_imports=[onnx.helper.make_opsetid(*entry) for entry in self._versions.items()],
        )


def contradicts(a: Any, b: Any) -> bool:
    """Whether two shapes, of the model or of the passes, cannot both be true."""
    if a is None or b is None:
        return False
    pairs = (pair for pair in zip(a, b, strict=False) if all(isinstance(n, int) and n >= 0 for n in pair))
    return len(a) != len(b) or any(left != right for left, right in pairs)


def _has_disputed_windows(call: OnnxNode) -> bool:
    """True for a pool whose output ONNX Runtime may compute with other sizes than it infers."""
    if call.operator not in _POOLS:
        return bool(call.attribute("ceil_mode"))
    dilated = any(step != 1 for step in call.attribute("dilations", ()))
    return dilated and call.attribute("auto_pad", "").startswith("SAME")


def _without_activation(call: OnnxNode) -> OnnxNode:
    """Replace FusedConv or FusedGemm by the standard operator, which gives the same shape."""
    if call.operator not in ("com.microsoft.FusedConv", "com.microsoft.FusedGemm"):
        return call
    attributes = [value for name, value in call.node.attributes.items() if not name.startswith("activation")]
    node = ir.Node("", call.node.op_type.removeprefix("Fused"), (), attributes)
    return replace(call, node=node, inputs=call.inputs[:3])


def _is_size(dim: Any) -> bool:
    return isinstance(dim, Size) or (isinstance(dim, int) and dim >= 0)


def _small_constant(call: OnnxNode, index: int) -> np.ndarray | None:
    """The contents of an input that is a small constant and may decide a shape, or None."""
    value = call.inputs[index]
    if (
        not value
        or not value.load
        or (value.is_float and call.operator not in ("Resize", "Upsample", "Range"))
    ):
        return None
    size = elements(value.shape)
    small = size is not None and size <= LARGEST_SHAPE_TENSOR and value.dtype != "string"
    return np.asarray(value.load()) if small else None


def _from_proto(tensor: onnx.TypeProto.Tensor) -> Type:
    dims = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param if dim.dim_param.isdigit() else None
        for dim in tensor.shape.dim
    ]
    return DTYPE_NAMES.get(ir.DataType(tensor.elem_type)), dims if tensor.HasField("shape") else None


def _sizes(call: OnnxNode, index: int) -> list | None:
    content = call.content(index)
    return None if content is None else content.ravel().tolist()


def _reshape(shapes: Shapes, call: OnnxNode) -> list | None:
    dims, old = _sizes(call, 1), call.x.shape
    if dims is None:
        return None
    if not call.attribute("allowzero"):
        dims = [
            (old[axis] if old and axis < len(old) else None) if dim == 0 else dim
            for axis, dim in enumerate(dims)
        ]
    open_axes = [axis for axis, dim in enumerate(dims) if not _is_size(dim)]
    if len(open_axes) == 1 and old is not None:
        dims[open_axes[0]] = divide(product(old), product(filter(_is_size, dims)))
    return dims


def _flatten(shapes: Shapes, call: OnnxNode) -> list | None:
    old, axis = call.x.shape, call.attribute("axis", 1)
    return None if old is None else [product(old[:axis]), product(old[axis:])]


def _expand(shapes: Shapes, call: OnnxNode) -> Shape | None:
    dims = _sizes(call, 1)
    wanted = None if dims is None else tuple(dim if _is_size(dim) else shapes.unknown() for dim in dims)
    return shapes.broadcast([call.x.shape, wanted])


def _slice(shapes: Shapes, call: OnnxNode) -> list | None:
    if call.x.shape is None or (cuts := call.slices()) is None:
        return None
    dims: list[Any] = list(call.x.shape)
    for axis, cut in cuts.items():
        whole = cut and cut.start == 0 and cut.stop >= _TO_THE_END and cut.step == 1
        if not whole:
            dims[axis] = len(positions(cut, dims[axis])) if cut and isinstance(dims[axis], int) else None
    return dims


def _resize(shapes: Shapes, call: OnnxNode) -> list | None:
    plain = (
        call.attribute("axes") is None and call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    )
    if plain and call.x.shape and (scales := call.numbers(2 if call.opset > 10 else 1)):
        return [
            dim * int(scale)
            if scale == int(scale)
            else int(np.float32(scale) * dim)
            if isinstance(dim, int)
            else None
            for dim, scale in zip(call.x.shape, scales, strict=False)
        ]
    return _sizes(call, 3) if plain else None


def _crop(call: OnnxNode) -> tuple | None:
    if not call.x.shape or call.rank != 4:
        return None
    left, top, right, bottom = call.attribute("border")
    cuts = zip(call.x.shape[2:], (top + bottom, left + right), strict=True)
    inside = [size - cut if isinstance(size, int) else None for size, cut in cuts]
    return (*call.x.shape[:2], *(call.attribute("scale") or inside))


def _fused_matmul(shapes: Shapes, call: OnnxNode) -> tuple | None:
    a, b = (value.shape or () for value in call.inputs if value)
    if min(len(a), len(b)) < 2 or call.attribute("transBatchA") or call.attribute("transBatchB"):
        return None
    rows, columns = a[-1 if call.attribute("transA") else -2], b[-2 if call.attribute("transB") else -1]
    return (*(shapes.broadcast([a[:-2], b[:-2]]) or ()), rows, columns)


_BETTER_SHAPES: dict[str, Callable[[Shapes, OnnxNode], Sequence[Any] | None]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Expand": _expand,
    "Slice": _slice,
    "Resize": _resize,
    "ConstantOfShape": lambda _, call: _sizes(call, 0),
    "Where": Shapes.broadcast_inputs,
}

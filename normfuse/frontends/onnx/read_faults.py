"""Finding why an ONNX node cannot run. The reader and the passes assume that every node can."""

import functools
import math
from itertools import chain, cycle

import onnx

from normfuse.frontends.onnx.read_node import OnnxNode
from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import Dim, align, elements

_PER_CHANNEL = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")
_OVER_LAST_AXES = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_SKIP_NORMS = ("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Where")
_WITH_AXIS = (*_OVER_LAST_AXES, "Concat", "Split", "Gather", "LpNormalization")
_POOLS = ("MaxPool", "AveragePool")
_GEMM_OF_ANY_RANK = 29
_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single


def fault(call: OnnxNode, version: int) -> str | None:
    """Why a node cannot run, as a clause, or None.

    An unknown type or size is no fault. `version` is the opset of the node's domain.
    """
    if found := _against_schema(call, version):
        return found
    if call.input(0) is None or not call.x.shape:
        return None
    if not _axes_fit(call):
        return f"names axes that do not fit its input of {call.rank} axes"
    if not _shapes_fit(call):
        shapes = (_describe(value) for value in call.inputs if value)
        return f"has inputs or attributes that do not fit together ({', '.join(shapes)})"
    return None


@functools.cache
def _schema(domain: str, name: str, version: int) -> onnx.defs.OpSchema | None:
    known = version <= onnx.defs.onnx_opset_version() and onnx.defs.has(name, version, domain)
    return onnx.defs.get_schema(name, version, domain) if known else None


def _against_schema(call: OnnxNode, version: int) -> str | None:
    node = call.node
    if (schema := _schema(node.domain, node.op_type, version)) is None:
        return None
    if not schema.min_input <= len(call.inputs) <= schema.max_input:
        return f"has {len(call.inputs)} inputs, which is not a number that it takes"
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        return f"has {len(node.outputs)} outputs, which is not a number that it gives"
    dtypes: dict[str, str] = {}
    # The last formal input may stand for many.
    for formal, value in zip(chain(schema.inputs, cycle(schema.inputs[-1:])), call.inputs, strict=False):
        if value is None and formal.option == _REQUIRED:
            return f"lacks its input {formal.name}"
        dtype = value.dtype if value and formal.is_homogeneous else None
        if dtype and (first := dtypes.setdefault(formal.type_str, dtype)) != dtype:
            return f"mixes {first} and {dtype}"
    for name, wanted in schema.attributes.items():
        given = node.attributes.get(name)
        if given is None and wanted.required:
            return f"lacks its attribute {name}"
        if given is not None and given.type != wanted.type.value:  # type: ignore[attr-defined]
            return f"has an attribute {name} of the wrong type"
    if node.op_type == "Constant" and len(node.attributes) != 1:
        return "does not have exactly one value"
    return None


def _axes_fit(call: OnnxNode) -> bool:
    operator, rank = call.operator, call.rank
    if operator == "Transpose":
        return sorted(call.attribute("perm", range(rank))) == list(range(rank))
    axes = [call.attribute("axis", 0)] if operator in _WITH_AXIS else []
    if operator.startswith("Reduce") or operator == "MeanVarianceNormalization":
        axes = call.numbers(1, "axes") or []
    return all(-rank <= axis < rank for axis in axes)


def _shapes_fit(call: OnnxNode) -> bool:
    operator, x = call.operator, call.x.dims
    others = [value.shape for value in call.inputs[1:] if value and value.shape is not None]
    if operator in _BROADCASTING and call.opset >= 7:
        return _broadcast(x, *others)
    if operator in _OVER_LAST_AXES:
        return all(
            _broadcast(x, other) or _same(elements(x[call.axis(-1) :]), elements(other)) for other in others
        )
    if operator in _SKIP_NORMS:
        return all(other and _same(x[-1], other[-1]) for other in others)
    if operator in _PER_CHANNEL:
        return _channels_fit(call, others)
    if operator in ("Conv", "ConvTranspose", *_POOLS):
        return _window_fits(call) and (operator in _POOLS or _conv_fits(call))
    if operator in ("MatMul", "Gemm"):
        return _product_fits(call)
    if operator == "Concat" and not any(0 in shape for shape in (x, *others)):
        rest = [axis for axis in range(len(x)) if axis != call.axis(0)]
        return all(len(other) == len(x) and all(_same(x[a], other[a]) for a in rest) for other in others)
    if operator == "Reshape" and (sizes := call.numbers(1)) and (total := elements(x)) and 0 not in sizes:
        fixed = math.prod(size for size in sizes if size != -1)
        return min(sizes) >= -1 and (total % fixed == 0 if -1 in sizes else total == fixed)
    if operator == "ai.onnx.ml.Scaler" and len(x) <= 2:
        counts = {len(call.attribute(name, [0])) for name in ("offset", "scale")} - {1}
        return len(counts) <= 1 and all(_same(x[-1], count) for count in counts)
    return True


def _channels_fit(call: OnnxNode, parameters: list) -> bool:
    x, groups = call.x.dims, call.attribute("num_groups", 1)
    channels = x[1] if call.rank > 1 else 1
    if not _divides(groups, channels):
        return False
    if call.operator == "GroupNormalization" and call.opset < 21:
        channels = groups
    wanted = (channels,) if call.attribute("spatial", 1) else x[1:]
    return len({elements(p) for p in parameters} - {None}) <= 1 and all(
        len(p) == len(wanted) and all(map(_same, p, wanted)) for p in parameters
    )


def _window_fits(call: OnnxNode) -> bool:
    axes = call.rank - 2
    steps = [call.attribute(name) or [1] * axes for name in ("kernel_shape", "strides", "dilations")]
    pads = call.attribute("pads") or [0] * 2 * axes
    return len(pads) == 2 * axes and all(len(each) == axes and min(each, default=0) > 0 for each in steps)


def _conv_fits(call: OnnxNode) -> bool:
    weight, bias, groups = call.input(1), call.input(2), call.attribute("group", 1)
    if weight is None or (w := weight.shape) is None:
        return True
    if len(w) != call.rank or not _divides(groups, w[0]):
        return False
    reads, gives = (w[1] * groups, w[0]) if call.operator == "Conv" else (w[0], w[1] * groups)
    return _same(call.x.dims[1], reads) and _same(bias and elements(bias.shape), gives)


def _product_fits(call: OnnxNode) -> bool:
    x, weight, bias = call.x.dims, call.input(1), call.input(2)
    if weight is None or not (w := weight.shape):
        return True
    if call.operator == "MatMul":
        return _same(x[-1], w[-2:][0]) and _broadcast(x[:-2], w[:-2])
    if len(x) != 2 or len(w) != 2:
        # ONNX Runtime has always taken a vector.
        return len(w) == 2 and (len(x) == 1 or call.opset >= _GEMM_OF_ANY_RANK)
    a, b = (s[:: -1 if call.attribute(t) else 1] for s, t in ((x, "transA"), (w, "transB")))
    c = align(bias.shape or () if bias else (), 2)
    return (
        _same(a[1], b[0])
        and len(c) == 2
        and all(n == 1 or _same(n, m) for n, m in zip(c, (a[0], b[1]), strict=True))
    )


def _same(a: object, b: object) -> bool:
    return a == b or not (isinstance(a, int) and isinstance(b, int))


def _divides(groups: int, size: Dim) -> bool:
    return groups > 0 and not (isinstance(size, int) and size % groups)


def _broadcast(*shapes: tuple[Dim, ...]) -> bool:
    columns = zip(*(align(shape, max(map(len, shapes))) for shape in shapes), strict=True)
    return all(len({dim for dim in column if isinstance(dim, int)} - {1}) <= 1 for column in columns)


def _describe(value: Value) -> str:
    sizes = (str(dim) if isinstance(dim, int) else "?" for dim in value.shape or ())
    return value.name if value.shape is None else f"{value.name} is [{', '.join(sizes)}]"

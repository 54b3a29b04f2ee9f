"""Small ONNX models from text, with seeded weights."""

import numpy as np
import onnx
import onnx.parser


def model(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "ai.onnx.ml" : 1, "acme" : 1]>'
    proto = onnx.parser.parse_model(f"{header}\n{text}")
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return proto


def respelled(proto):
    """The same function in another graph, so that a check has to run it."""
    other = onnx.ModelProto.FromString(proto.SerializeToString())
    last = other.graph.node[-1]
    name, last.output[0] = last.output[0], "respelled"
    other.graph.node.append(onnx.helper.make_node("Identity", ["respelled"], [name]))
    return other


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def conv_and_norm(dtype=np.float32, mean=0.0, op="Conv", group=1):
    """The weights of a convolution and a batch norm, and those of the two folded in float64."""
    apart = {
        "w": normal(8, 8 // group, 3, 3),
        "b": normal(8) + mean,
        "weight": normal(8, seed=1),
        "bias": normal(8, seed=2),
        "mean": normal(8, seed=3) + mean,
        "var": np.exp(normal(8, seed=4)),
    }
    apart = {name: array.astype(dtype) for name, array in apart.items()}
    w, b, weight, bias, mean, var = (array.astype(np.float64) for array in apart.values())
    scale = weight / np.sqrt(var + 1e-5)
    if op == "Conv":
        w = w * scale.reshape(8, 1, 1, 1)
    else:
        w = (w.reshape(group, 8 // group, 8 // group, 3, 3) * scale.reshape(group, 1, -1, 1, 1)).reshape(
            w.shape
        )
    return apart, {"w": w.astype(dtype), "b": ((b - mean) * scale + bias).astype(dtype)}


def fold_pair(dtype=np.float32, mean=0.0, op="Conv", group=1, opset=18, spoil=lambda weights: None):
    """A convolution, batch norm and ReLU, before and after folding. `y` is the norm's output."""
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    head = f"g ({kind}[N,8,6,6] x) => ({kind}[N,8,6,6] z)"
    conv = f"{op}<pads=[1,1,1,1], group={group}>(x, w, b)"
    apart, folded = conv_and_norm(dtype, mean, op, group)
    spoil(folded)
    norm = "y = BatchNormalization(c, weight, bias, mean, var)"
    return (
        model(f"{head} {{ c = {conv} {norm} z = Relu(y) }}", opset, **apart),
        model(f"{head} {{ y = {conv} z = Relu(y) }}", opset, **folded),
    )

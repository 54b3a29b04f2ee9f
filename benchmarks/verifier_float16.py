"""The float16 tables of benchmarks.verifier: real models, converted correctly and then with one fault."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from polygraphy.comparator import CompareFunc, IterationResult

import normfuse
from benchmarks import verifier_models
from benchmarks.figures import percent, record
from normfuse.verification.arrays import converted

Samples = list[dict[str, np.ndarray]]
Fault = Callable[[ir.Graph], None]
"""Plants itself in a float16 graph. Raises `StopIteration` if the graph has no place for it."""

# DETR's boxes miss the default budget under any plain conversion, and a fault must not be caught by that.
BUDGETS = {"DETR": {"pred_boxes": 0.05}}
# distilgpt2 is the slowest to check, so it gets only the faults that MiniLM is too short for.
_ONLY_FOR_A_LONG_CONTEXT = ("attention window of 512",)
_PEERS = ("Polygraphy", "Polygraphy at 1e-2")
_VOCABULARY, _POSITIONS = range(30_000, 60_000), (512, 1024)


def _weights(graph: ir.Graph, op: str, position: int) -> Iterator[ir.Value]:
    """From the last layer to the first."""
    operands = (
        node.inputs[position] for node in reversed(graph) if node.op_type == op and node.inputs[position:]
    )
    return (each for each in operands if each.const_value is not None and each.dtype == ir.DataType.FLOAT16)


def _table(graph: ir.Graph, rows: Any) -> ir.Value:
    return next(each for each in _weights(graph, "Gather", 0) if each.shape[0] in rows)


def _layers(graph: ir.Graph) -> Iterator[ir.Value]:
    for op in ("Gemm", "MatMul", "Conv"):
        yield from _weights(graph, op, 1)


def _last_layer(graph: ir.Graph) -> ir.Value:
    order = {node: position for position, node in enumerate(graph)}
    return max(_layers(graph), key=lambda weight: max(order[node] for node, _ in weight.uses()))


def _middle(graph: ir.Graph, *ops: str) -> ir.Node:
    nodes = [node for node in graph if node.op_type in ops]
    return next(iter(nodes[len(nodes) // 2 :]))


def _editing(pick: Callable[[ir.Graph], ir.Value], where: Any, change: Callable[[Any], Any]) -> Fault:
    def plant(graph: ir.Graph) -> None:
        array = (weight := pick(graph)).const_value.numpy().copy()
        array[where] = change(array[where])
        weight.const_value = ir.tensor(array, name=weight.name)

    return plant


def _insert(graph: ir.Graph, value: ir.Value, build: Callable[..., ir.Value]) -> None:
    """Puts `build(op, value)` in the place of `value`. `op(type, *inputs, **attributes)` adds a node."""
    tape, readers, name = ir.tape.Tape(), list(value.uses()), value.name

    def op(kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [
            each
            if isinstance(each, ir.Value)
            else tape.op("Constant", [], {"value": ir.tensor(np.asarray(each))})
            for each in inputs
        ]
        return tape.op(kind, values, attributes)

    result = build(op, value)
    graph.insert_after(value.producer(), tape.nodes)
    for node, position in readers:
        node.replace_input_with(position, result)
    if value in graph.outputs:
        graph.outputs[graph.outputs.index(value)] = result
        value.name, result.name, result.type, result.shape = f"{name} before", name, value.type, value.shape


def _at_output(build: Callable[..., ir.Value], name: str | None = None) -> Fault:
    return lambda graph: _insert(graph, next(v for v in graph.outputs if name in (None, v.name)), build)


def _freezing(axis: int, size: int) -> Fault:
    def plant(graph: ir.Graph) -> None:
        next(
            each
            for each in graph.inputs
            if each.shape[1:][: axis + 1] and not isinstance(each.shape[axis], int)
        )
        for each in graph.inputs:
            each.shape = ir.Shape([size if i == axis else dim for i, dim in enumerate(each.shape)])

    return plant


def _retype_ids(graph: ir.Graph) -> None:
    ids = next(each for each in graph.inputs if each.name == "input_ids")
    readers, ids.dtype = list(ids.uses()), ir.DataType.INT32
    graph.insert_before(graph[0], cast := ir.node("Cast", [ids], {"to": ir.DataType.INT64}))
    for node, position in readers:
        node.replace_input_with(position, cast.outputs[0])


def _cut_positions(graph: ir.Graph) -> None:
    table = _table(graph, _POSITIONS)
    table.const_value = ir.tensor(table.const_value.numpy()[:256], name=table.name)
    table.shape = table.const_value.shape


def _window(graph: ir.Graph) -> None:
    """Of 512 tokens, as a mask, in a model that takes 1,024."""
    _table(graph, [1024])

    def masked(op: Callable[..., ir.Value], scores: ir.Value) -> ir.Value:
        at = op("Range", 0, op("Gather", op("Shape", scores), -1), 1)
        is_far = op("Greater", op("Sub", op("Unsqueeze", at, [1]), at), 512)
        return op("Where", is_far, np.float16(-65504), scores)

    for node in [node for node in graph if node.op_type == "Softmax"]:
        _insert(graph, node.inputs[0], masked)


def _setting(ops: tuple[str, ...], attribute: ir.Attr) -> Fault:
    return lambda graph: _middle(graph, *ops).attributes.add(attribute)


def _drop_a_residual(graph: ir.Graph) -> None:
    sums = (node for node in graph if node.op_type == "Add" and node.outputs[0].dtype == ir.DataType.FLOAT16)
    joins = [
        n for n in sums if all(v.producer() for v in n.inputs) and n.inputs[0].shape == n.inputs[1].shape
    ]
    node = next(iter(joins[len(joins) // 2 :]))
    _insert(graph, node.outputs[0], lambda op, _: op("Identity", node.inputs[0]))


def _ignore_the_mask(graph: ir.Graph) -> None:
    mask = next(each for each in graph.inputs if each.name == "attention_mask")
    readers = list(mask.uses())
    same = ir.node("Equal", [mask, mask])
    ones = ir.node("Cast", same.outputs, {"to": ir.DataType.INT64})
    graph.insert_before(graph[0], [same, ones])
    for node, position in readers:
        node.replace_input_with(position, ones.outputs[0])


def _mix_the_batch(op: Callable[..., ir.Value], y: ir.Value) -> ir.Value:
    return op("Add", y, op("Mul", op("Sub", op("ReduceMean", y, [0]), y), np.float32(0.1)))


def _square(graph: ir.Graph) -> ir.Value:
    return next(each for each in _layers(graph) if each.shape[0] == each.shape[1])


def _three_bits(array: np.ndarray) -> np.ndarray:
    return (array.view(np.uint16) & 0xFF80).view(np.float16)


def _vocabulary(graph: ir.Graph) -> ir.Value:
    return _table(graph, _VOCABULARY)


FAULTS: dict[str, Fault] = {
    "boxes moved by 0.1": _at_output(lambda op, y: op("Add", y, np.float32([0.1, 0.1, 0, 0])), "pred_boxes"),
    "last layer 10% too large": _editing(_last_layer, ..., lambda w: w * 1.1),
    "embedding row 102 off by 24%": _editing(_vocabulary, 102, lambda w: w * 1.24),
    "positions zeroed from 128 on": _editing(lambda g: _table(g, _POSITIONS), np.s_[128:], lambda w: 0),
    "batch frozen": _freezing(0, 1),
    "length frozen": _freezing(1, 16),
    "ids retyped": _retype_ids,
    "position table cut to 256": _cut_positions,
    "attention window of 512": _window,
    "a rare token's row zeroed": _editing(_vocabulary, 29_000, lambda w: 0),
    "two rare tokens swapped": _editing(_vocabulary, [20_000, 20_001], lambda w: w[::-1]),
    "one weight off by 5%": _editing(
        lambda g: next(_weights(g, "LayerNormalization", 1)), 3, lambda w: w * 1.05
    ),
    "a norm's bias lost": _editing(lambda g: next(_weights(g, "LayerNormalization", 2)), ..., lambda w: 0),
    "one row of a layer negated": _editing(_last_layer, 1, lambda w: -w),
    "a square weight transposed": _editing(_square, ..., lambda w: w.swapaxes(0, 1).copy()),
    "a layer cut to 3 bits": _editing(_last_layer, ..., _three_bits),
    "epsilon of 0.1": _setting(("LayerNormalization",), ir.AttrFloat32("epsilon", 0.1)),
    "softmax on another axis": _setting(("Softmax",), ir.AttrInt64("axis", -2)),
    "a residual dropped": _drop_a_residual,
    "attention mask ignored": _ignore_the_mask,
    "rows of a batch mixed": _at_output(_mix_the_batch),
}


def by_runtime(path: Path, *, keep_io_types: bool = True) -> onnx.ModelProto:
    model = convert_float_to_float16(onnx.load(path), keep_io_types=keep_io_types)
    OnnxModel(model).topological_sort()
    return model


def _attention(window: int = -1, rows: int = 2048) -> onnx.ModelProto:
    """One GroupQueryAttention with rotary tables, as ONNX Runtime's model builder writes it."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        g (float[1,L,64] x) => (float[1,L,64] y) <int64[1] one = {{1}}, int64 axis = {{1}}> {{
        shape = Shape(x) n = Gather(shape, axis) total = Cast<to=6>(n)
        last = Sub(n, one) ends = Cast<to=6>(last)
        q = MatMul(x, w) y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, do_rotary=1,
            local_window_size={window}>(q, x, x, "", "", ends, total, cos, sin) }}""")
    angles = np.arange(rows)[:, None] * 1e4 ** -np.linspace(0, 1, 16)
    arrays = {
        "w": np.random.default_rng(0).normal(0, 1 / 8, (64, 64)),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v.astype("f"), k) for k, v in arrays.items())
    return model


def faulty_pairs(names: list[str]) -> Iterator[tuple[str, str, Any, onnx.ModelProto, Samples]]:
    """Faults go only into a conversion that passes without them."""
    for name in names:
        path, samples = verifier_models.exported(name)
        kinds = _ONLY_FOR_A_LONG_CONTEXT if name == "distilgpt2" else FAULTS
        if name == "pythia-70m":
            unchecked = normfuse.optimize(path, samples=samples, dtype="float16", verify=False, max_error=1)
            yield "top tokens changed by rounding", name, path, unchecked.model, samples
            continue
        clean = by_runtime(path)
        assert normfuse.verify(path, clean, samples=samples, max_error=BUDGETS.get(name))
        for kind in kinds:
            model = ir.from_proto(copy.deepcopy(clean))
            try:
                FAULTS[kind](model.graph)
            except StopIteration:
                continue
            yield kind, name, path, ir.to_proto(model), samples
    samples = [{"x": np.random.default_rng(1).standard_normal((1, 24, 64), np.float32)}]
    for kind, change in (
        ("attention window of 512", {"window": 512}),
        ("rotary table cut to 512", {"rows": 512}),
    ):
        yield kind, "attention", _attention(), convert_float_to_float16(_attention(**change)), samples


def polygraphy_differs(a: Any, b: onnx.ModelProto, samples: Samples) -> list[bool]:
    """With its default tolerances of 1e-5, and with 1e-2. A model that refuses a sample differs."""
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = (
        ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        4,
    )
    results = []
    for model in (a, b):
        session = ort.InferenceSession(
            model if isinstance(model, Path) else model.SerializeToString(), options
        )
        types = {each.name: np.dtype("e" if "16" in each.type else "f") for each in session.get_inputs()}
        try:
            runs = [session.run(None, {k: converted(v, types[k]) for k, v in x.items()}) for x in samples]
        except Exception:
            return [True, True]
        results.append([IterationResult({str(i): y.astype("f") for i, y in enumerate(run)}) for run in runs])
    comparisons = CompareFunc.simple(), CompareFunc.simple(rtol=1e-2, atol=1e-2)
    return [not all(all(each(y, x).values()) for x, y in zip(*results, strict=True)) for each in comparisons]


def faults_table(names: list[str]) -> None:
    rows: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4, int))
    for kind, name, a, b, samples in faulty_pairs(names):
        verdict = normfuse.verify(a, b, samples=samples, max_error=BUDGETS.get(name))
        rows[kind] += [1, verdict.status == "different", *polygraphy_differs(a, b, samples)]
        print(f"{kind}, {name}: {verdict}"[:260], flush=True)
    for kind, row in rows.items():
        figures = dict(zip(("models", "verify", *_PEERS), row, strict=True))
        record("verifier-float16-faults", {"fault": kind}, figures)


def conversions_table(names: list[str]) -> None:
    for name in names:
        path, samples = verifier_models.exported(name)
        options: Any = {"samples": samples, "verify": False, "max_error": 1}
        converters = {
            "ONNX Runtime": lambda path=path: by_runtime(path),
            "normfuse": lambda path=path, options=options: (
                normfuse.optimize(path, dtype="float16", **options).model
            ),
        }
        for converter, convert in converters.items():
            model, start = convert(), time.process_time()
            verdict = normfuse.verify(path, model, samples=samples)
            seconds, error = time.process_time() - start, max(each.relative_error for each in verdict.outputs)
            peers = ("different" if each else "equal" for each in polygraphy_differs(path, model, samples))
            figures = {"error": percent(error), "verdict": verdict.status}
            figures |= dict(zip(_PEERS, peers, strict=True)) | {"CPU seconds": f"{seconds:.1f}"}
            record("verifier-float16", {"model": name, "converted by": converter}, figures)
            if not verdict and error <= 0.01:
                print(f"A false alarm: {verdict}")

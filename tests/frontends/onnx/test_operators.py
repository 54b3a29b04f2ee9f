"""What only ONNX can say: attributes, opsets, bodies and functions. Verification is off."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import normfuse
from tests.passes.frontends import assert_close, optimize_onnx, parse

RANDOM = np.random.default_rng(0)
IMAGES = "g (float[n,4,4,4] x) => (float[n,4,?,?] y)"
MATRICES = "g (float[4,4] x) => (float[4,4] y)"


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def weights(dtype=np.float32, statistics=(4,), **shapes):
    arrays = {name: normal(*statistics, dtype=dtype) for name in ("g", "b", "mu")}
    arrays["var"] = RANDOM.uniform(0.5, 2, statistics).astype(dtype)
    return arrays | {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}


def bn(x):
    return f"BatchNormalization({x}, g, b, mu, var)"


def conv_bn(opset=17, ir_version=10, dtype=np.float32, header=IMAGES):
    text = f"{header} {{ c = Conv(x, w)  y = {bn('c')} }}"
    return parse(text, opset, ir_version, **weights(dtype, w=(4, 4, 3, 3)))


@pytest.mark.parametrize("opset", [7, 9, 11, 14, 15, 21, 24])
def test_opsets(opset):
    assert dict(optimize_onnx(conv_bn(opset)).operators) == {"Conv": 1}


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("double", np.float64)])
def test_dtypes_that_the_runtime_lacks(name, dtype):
    text = f"g ({name}[4,4] x) => ({name}[4,4] y) {{ c = MatMul(x, w)  y = {bn('c')} }}"
    arrays, x = weights(dtype, w=(4, 4)), normal(4, 4, dtype=dtype)
    after = normfuse.optimize(parse(text, 22, **arrays), verify=False).model
    onnx.checker.check_model(after, full_check=True)
    w, g, b, mu, var = (arrays[key].astype(float) for key in ("w", "g", "b", "mu", "var"))
    expected = (x.astype(float) @ w - mu) / np.sqrt(var + np.float32(1e-5)) * g + b
    (actual,) = ReferenceEvaluator(after).run(None, {"x": x})
    assert [node.op_type for node in after.graph.node] == ["Gemm"]
    tolerance = 8 * float(ml_dtypes.finfo(dtype).eps) * np.abs(expected).max()
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("bias", [(), (4,), (1, 4), (4, 1), (4, 4)])
@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm(bias, a, b):
    gemm = f"Gemm <alpha = 0.5, beta = -2.0, transA = {a}, transB = {b}>"
    arrays = weights(w=(4, 4), c=bias)
    assert optimize_onnx(parse(f"{MATRICES} {{ m = {gemm} (x, w, c)  y = {bn('m')} }}", **arrays)).fates == [
        "folded"
    ]
    forward = optimize_onnx(parse(f"{MATRICES} {{ m = {bn('x')}  y = {gemm} (m, w, c) }}", **arrays))
    assert forward.fates == ["other-axis" if a else "folded"]


@pytest.mark.parametrize(
    ("mode", "kernel", "fate"),
    [
        ("SAME_UPPER", 3, "zero-padding"),
        ("SAME_LOWER", 2, "zero-padding"),
        ("SAME_UPPER", 1, "folded"),
        ("VALID", 3, "folded"),
    ],
)
def test_auto_pad(mode, kernel, fate):
    text = f'{IMAGES} {{ c = {bn("x")}  y = Conv <auto_pad = "{mode}"> (c, w) }}'
    assert optimize_onnx(parse(text, **weights(w=(4, 4, kernel, kernel)))).fates == [fate]


@pytest.mark.parametrize(
    ("between", "fate"),
    [
        ('p = Constant <value_ints = [0,0,1,1,0,0,1,1]> ()  r = Pad <mode = "wrap"> (c, p)', "folded"),
        ('p = Constant <value_ints = [0,1,0,0,0,-1,0,0]> ()  r = Pad <mode = "edge"> (c, p)', "other-axis"),
        ("s = Constant <value_floats = [1., 1.2, 2., 2.]> ()  r = Resize(c, , s)", "other-axis"),
        (
            "s = Constant <value_floats = [1., 1., 2., 2.]> ()  "
            "roi = Constant <value_floats = [0., 0., -1., -1., 1., 1., 2., 2.]> ()  "
            'r = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize"> (c, roi, s)',
            "no-absorber",
        ),
        ("r, mask = Dropout(c)", "folded"),
        ("s = SpaceToDepth <blocksize = 2> (c)  r = DepthToSpace <blocksize = 2> (s)", "folded"),
        (
            's = SpaceToDepth <blocksize = 2> (c)  r = DepthToSpace <blocksize = 2, mode = "CRD"> (s)',
            "other-axis",
        ),
        (
            "k = Constant <value_float = 0.1> ()  q = QuantizeLinear(c, k)  r = DequantizeLinear(q, k)",
            "quantized",
        ),
    ],
)
def test_between_layer_and_norm(between, fate):
    text = f"{IMAGES} {{ c = Conv(x, w)  {between}  y = {bn('r')} }}"
    assert optimize_onnx(parse(text, 19, **weights(w=(4, 4, 1, 1)))).fates == [fate]


@pytest.mark.parametrize(
    ("opset", "norm"),
    [
        (6, f"y = {bn('c')}"),
        (9, f"y, m1, v1, m2, v2 = {bn('c')}"),
        (15, "y, m1, v1 = BatchNormalization <training_mode = 1> (c, g, b, mu, var)"),
    ],
)
def test_training_mode_stays(opset, norm):
    model = parse(f"{IMAGES} {{ c = Conv(x, w)  {norm} }}", opset, **weights(w=(4, 4, 1, 1)))
    result = normfuse.optimize(model, verify=False)
    assert [remark.reason for remark in result.report.remarks] == ["batch-statistics"]
    assert onnx.printer.to_text(result.model.graph).count("BatchNormalization") == 1


def test_statistics_per_position_stay():
    text = f"{IMAGES} {{ c = Conv(x, w)  y = BatchNormalization <spatial = 0> (c, g, b, mu, var) }}"
    assert optimize_onnx(parse(text, 7, **weights(statistics=(4, 4, 4), w=(4, 4, 1, 1)))).fates == [
        "other-axis"
    ]


@pytest.mark.parametrize(("ir_version", "fate"), [(3, "folded"), (4, "not-constant")])
def test_initializer_listed_as_an_input(ir_version, fate):
    header = IMAGES.replace("] x", "] x, float[4,4,3,3] w, float[4] g, float[4] b, float[4] mu, float[4] var")
    assert optimize_onnx(conv_bn(8, ir_version, header=header)).fates == [fate]


def test_constants_arrive_through_operators():
    text = """g (float[n,4,4,4] x) => (float[n,4,?,?] y) {
        w1 = Cast <to = 1> (half)  w2 = Transpose(w1)  axes = Constant <value_ints = [2, 3]> ()
        w3 = Unsqueeze(w2, axes)  w = Identity(w3)
        size = Shape <end = 1> (w)  zero = Constant <value_float = 0.0> ()  like = CastLike(zero, x)
        bias = Expand(like, size)  var = ConstantOfShape <value = float[1] {2.0}> (size)
        c = Conv(x, w, bias)  y = BatchNormalization(c, g, b, mu, var) }"""
    arrays = {"half": normal(4, 4, dtype=np.float16), "g": normal(4), "b": normal(4), "mu": normal(4)}
    result = optimize_onnx(parse(text, **arrays))
    assert (dict(result.operators), len(result.model.graph.initializer)) == ({"Conv": 1}, 2)


def test_stale_declared_shapes_are_not_believed():
    text = f"g (float[4,4,4] x) => (float[4,4,4] y) <float[4,4] m> {{ m = MatMul(x, w)  y = {bn('m')} }}"
    report = normfuse.inspect(parse(text, **weights(w=(4, 4))))
    assert [remark.reason for remark in report.remarks] == ["other-axis"]


def test_new_names_do_not_collide():
    text = f"""{IMAGES} {{ [conv] "conv.bias" = Conv(x, w)  "y.Conv" = {bn('"conv.bias"')}
        "normfuse.constant" = Conv("y.Conv", w)  "w_1" = Relu("normfuse.constant")  y = Conv("w_1", w) }}"""
    assert optimize_onnx(parse(text, **weights(w=(4, 4, 1, 1)))).fates == ["folded"]


BODY = f"c = Conv(v, w)  o = {bn('c')}"
BODIES = {
    "If": f"""v = Relu(x)  total = ReduceSum <keepdims = 0> (x)  test = Cast <to = 9> (total)
        y = If <then_branch = t () => (float[n,4,4,4] o) {{ {BODY} }},
                else_branch = e () => (float[n,4,4,4] o) {{ {BODY} }}> (test)""",
    "Loop": f"""trips = Constant <value_int = 3> ()
        y = Loop <body = l (int64 i, bool go, v) => (bool again, o) {{ again = Identity(go)  {BODY} }}>
            (trips, , x)""",
    "Scan": f"""axes = Constant <value_ints = [0]> ()  xs = Unsqueeze(x, axes)
        ys = Scan <num_scan_inputs = 1, body = s (v) => (o) {{ {BODY} }}> (xs)  y = Squeeze(ys, axes)""",
}


@pytest.mark.parametrize("name", BODIES)
def test_inside_bodies(name):
    model = parse(f"{IMAGES} {{ {BODIES[name]} }}", **weights(w=(4, 4, 1, 1)))
    result = optimize_onnx(model, verify=True)
    assert set(result.fates) == {"folded"}
    assert result.count("batch_norm") == 0
    assert not {"g", "mu"} & {tensor.name for tensor in result.model.graph.initializer}


def test_value_read_inside_a_body_is_not_changed():
    text = f"""{IMAGES} {{ c = Conv(x, w)  n = {bn("c")}  test = Constant <value = bool {{1}}> ()
        y = If <then_branch = t () => (float[n,4,4,4] o) {{ o = Add(c, n) }},
                else_branch = e () => (float[n,4,4,4] p) {{ p = Neg(n) }}> (test) }}"""
    assert optimize_onnx(parse(text, **weights(w=(4, 4, 1, 1)))).fates == ["read-elsewhere"]


def test_local_functions():
    head = '<domain: "local", opset_import: ["" : 17]>'
    text = f"""{IMAGES} {{ h = local.block(x, w, g, b, mu, var)  r = local.act(h)
            y = local.block(r, w2, b, g, mu, var) }}
        {head} block (v, w, g, b, mu, var) => (o) {{ {BODY} }}
        {head} act (v) => (o) {{ o = Relu(v) }}"""
    result = optimize_onnx(parse(text, **weights(w=(4, 4, 1, 1), w2=(4, 4, 1, 1))))
    assert (result.fates, [f.name for f in result.model.functions]) == (["folded"] * 2, ["act"])


@pytest.mark.parametrize(
    ("norm", "opset", "kind"),
    [
        ("y = GroupNormalization <num_groups = 2> (x, g, b)", 21, "group norm"),
        ("y = InstanceNormalization(x, g, b)", 13, "instance norm"),
        ("y = RMSNormalization <axis = 2> (x, g)", 23, "RMS norm"),
        ("y = SimplifiedLayerNormalization <axis = -1> (x, g)", 17, "RMS norm"),
        ("y = LpNormalization <axis = 1> (x)", 17, "L2 norm"),
        ("y = MeanVarianceNormalization <axes = [2]> (x)", 17, "layer norm"),
        ("r = Sin(x)  y = com.microsoft.SkipLayerNormalization(x, r, g, b, mu)", 17, "layer norm"),
        (
            "r = Sin(x)  n, , , s = com.microsoft.SkipSimplifiedLayerNormalization(x, r, g)  y = Mul(n, s)",
            17,
            "RMS norm",
        ),
    ],
)
def test_native_norms_become_kernels(norm, opset, kind):
    model = parse(f"g (float[n,4,4] x) => (float[n,4,4] y) {{ {norm} }}", opset, **weights())
    feeds = {"x": normal(3, 4, 4) * np.float32([1, 0 if "Lp" in norm else 1, 1])[:, None, None]}
    result = optimize_onnx(model, feeds, target="cpu")
    assert (result.kinds, result.count("kernel")) == ([kind], 1)


def test_group_norm_of_opset_18_has_its_weight_per_group(tmp_path):
    text = "g (float[1,4,4] x) => (float[1,4,4] y) { y = GroupNormalization <num_groups = 2> (x, g, b) }"
    model = parse(text, 18, g=normal(2), b=normal(2))
    result = normfuse.optimize(model, target="cpu")
    assert ([r.outcome for r in result.report.remarks], bool(result.report.verdict)) == (["fused"], True)
    with pytest.raises(normfuse.NormfuseError, match="another weight"):
        normfuse.optimize(model, opset=21)


def test_opset_upgrade_keeps_the_model_whole():
    model = conv_bn(9, 4)
    onnx.helper.set_model_props(model, {"author": "someone"})
    after = optimize_onnx(model, opset=23).model
    assert (after.opset_import[0].version, after.ir_version) == (23, 11)
    assert (after.metadata_props, after.graph.output) == (model.metadata_props, model.graph.output)


def test_opset_goes_down_only_so_far():
    assert normfuse.optimize(conv_bn(), opset=13).report.verdict
    with pytest.raises(normfuse.NormfuseError, match="from opset 17 to 12"):
        normfuse.optimize(conv_bn(), opset=12)


def test_a_scaler_of_a_feature_map_is_left_to_the_runtime():
    scaler = "ai.onnx.ml.Scaler<offset=[1.,2.,3.,4.], scale=[1.,2.,3.,4.]>(x)"
    model = parse(f"{IMAGES} {{ s = {scaler}  y = Conv(s, w) }}", w=normal(4, 4, 1, 1))
    assert optimize_onnx(model).fates == ["no-kernel"]


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_that_is_negative_does_not_merge(mode):
    branches = f'a = Conv<strides=[4,4]>(x, v)  c = Conv<strides=[4,4], auto_pad="{mode}">(x, w)'
    text = f"{IMAGES} {{ {branches}  y = Add(a, c) }}"
    assert optimize_onnx(parse(text, v=normal(4, 4, 1, 1), w=normal(4, 4, 1, 1))).count("conv") == 2


SPELLED_RMS = "q = Pow(h, two)  m = ReduceMean<axes=[-1]>(q)  e = Add(m, eps)  r = Sqrt(e)  y = Div(h, r)"
SPELLED_L2 = "n = ReduceL2<axes=[-1]>(h)  f = Max(n, eps)  y = Div(h, f)"
SCALARS = {"two": np.float32(2)[...], "eps": np.float32(1e-5)[...]}


@pytest.mark.parametrize("norm", [SPELLED_RMS, SPELLED_L2])
def test_a_spelled_norm_of_unknown_rank_is_reported(norm):
    model = parse(f"g (float[n,1,4] x) => (float[] y) {{ h = Squeeze(x)  {norm} }}", **SCALARS)
    assert [remark.reason for remark in normfuse.inspect(model).remarks] == ["unknown-shape"]


@pytest.mark.parametrize(
    ("shape", "layer", "weight"),
    [
        ("n,3", "FusedMatMul<transB=1>", (4, 3)),
        ("n,3", 'FusedGemm<activation="Relu">', (3, 4)),
        ("n,3,4", 'FusedConv<activation="Relu">', (2, 3, 1)),
    ],
)
def test_shapes_are_followed_through_the_runtimes_fused_layers(shape, layer, weight):
    result = ",".join("?" * len(weight))
    text = f"g (float[{shape}] x) => (float[{result}] y) {{ h = com.microsoft.{layer}(x, w)  {SPELLED_RMS} }}"
    assert optimize_onnx(parse(text, w=normal(*weight), **SCALARS), target="cpu").fates == ["fused"]


def test_no_map_crosses_a_squeeze_that_may_drop_a_free_axis():
    head = "g (float[4,4,n] x) => (float[] y) <float[4,4,n] s>"
    text = f"{head} {{ c = Conv(x, w)  s = Squeeze(c)  y = Mul(s, g) }}"
    model, feeds = parse(text, w=normal(4, 4, 1), g=normal(4, 1)), {"x": normal(4, 4, 1)}
    after = normfuse.optimize(model, verify=False).model
    assert_close(*(ReferenceEvaluator(each).run(None, feeds) for each in (after, model)))


def test_a_constant_on_the_left_of_a_matmul_is_not_called_an_input():
    model = parse(f"{MATRICES} {{ h = MatMul(w, x)  y = {bn('h')} }}", **weights(w=(4, 4)))
    assert optimize_onnx(model).fates == ["other-axis"]


@pytest.mark.parametrize("shape", ["0, 4", "2, 0", "0, 0"])
@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMax<axes = [1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceMean<axes = [1]>(e) y = Sub(d, s)",
        "q = Mul(x, x) m = ReduceMean<axes = [1]>(q) r = Sqrt(m) y = Div(x, r)",
    ],
    ids=["log softmax", "RMS norm"],
)
def test_a_reduction_of_an_empty_tensor_ends(shape, body):
    model = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}")
    after = normfuse.optimize(model, verify=False).model
    assert [node.op_type for node in after.graph.node] == [node.op_type for node in model.graph.node]

"""A float16 model that is written holds up: on other inputs, within its budget, and on the real runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normfuse
from normfuse.driver.mixed_precision import fewest_kept
from normfuse.frontends.onnx import runtime_kernels
from normfuse.passes.precision.findings import LossyOperator
from normfuse.verification import run_strictly
from tests.passes.frontends import Net, export, parse
from tests.passes.test_rescale import TOKENS, WIDTH, dense, draw, error, exported, findings, reasons, rms  # noqa: F401

RANDOM = np.random.default_rng(0)


def normal(*shape, size=1.0):
    return (RANDOM.normal(size=shape) * size).astype("f")


def types_of(model, operator):
    """The type of the first input of each such node."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.input)}
    types |= {each.name: each.data_type for each in graph.initializer}
    names = (node.input[0] for node in graph.node if node.op_type == operator)
    return [onnx.helper.tensor_dtype_to_np_dtype(types[name]).name for name in names]


def text_model(loud_token, loudness):
    """Only one token drives the stream high."""
    table, down = normal(30000, 8), normal(8, 8, size=20)
    table[:, 0], table[loud_token, 0], down[0] = 0, loudness, 3e5 / loudness
    return parse(
        """g (int64[b,s] input_ids) => (float[b,s,8] y) {
            x = Gather(table, input_ids)
            r = Relu(x)
            d = MatMul(r, down)
            t = Add(x, d)
            y = LayerNormalization(t, weight) }""",
        table=table,
        down=down * np.array([1, -1] * 4, "f"),
        weight=np.ones(8, "f"),
    )


@pytest.mark.parametrize(("token", "loudness"), [(29999, 2), (17321, 30)], ids=["special", "outlying"])
def test_without_inputs_the_peak_is_searched_for(monkeypatch, token, loudness):
    monkeypatch.setattr("normfuse.verification.inputs.extremes._MOST_WORK", 0)
    result = normfuse.optimize(model := text_model(token, loudness), dtype="float16", verify=False)
    assert error(result.model, model, {"input_ids": np.array([[5, token, 7]])}) < 5e-3


def test_a_small_model_is_run_on_all_of_its_vocabulary():
    result = normfuse.optimize(model := text_model(17321, 2), dtype="float16", verify=False)
    assert error(result.model, model, {"input_ids": np.array([[5, 17321, 7]])}) < 5e-3


@pytest.mark.parametrize("option", ["dtype", "ready_for"])
def test_generated_ranges_earn_no_pass(option):
    model = export(nn.Sequential(dense(), nn.LayerNorm(WIDTH)).eval(), x := draw([TOKENS]))
    guessed, measured = (normfuse.optimize(model, each, **{option: "float16"}).report for each in (None, x))
    assert guessed.verdict.status == "inconclusive" and "would not overflow" not in str(guessed)
    assert measured.verdict and "would not overflow" in str(measured)


def test_a_region_that_moves_gets_the_headroom_that_is_free(exported):  # noqa: F811
    x = draw([TOKENS])
    original = exported(nn.Sequential(dense(1e6), nn.LayerNorm(WIDTH)), x)
    result = normfuse.optimize(original, x, dtype="float16", verify=False)
    assert error(result.model, original, (x[0] * 1000,)) < 2e-3 > error(result.model, original, x)


def test_a_half_model_that_overflows_is_refused():
    model = Net(lambda m, x: rms(m.a(x.half())).float(), a=dense(2000).half()).eval()
    with pytest.raises(normfuse.NormfuseError, match=r"float16 already.*Pow.*overflows"):
        normfuse.inspect(export(model, x := draw([TOKENS])), x, ready_for="float16")


def offset_scores():
    """All scores share a large offset, as in Pythia, which leaves few bits for their differences."""

    def forward(m, x):
        q, k, v = m.qkv(x).chunk(3, -1)
        return m.head((q @ k.transpose(1, 2)).softmax(-1) @ v)

    qkv = dense(2, outputs=3 * WIDTH)
    qkv.weight.data[[0, WIDTH]], qkv.bias.data[[0, WIDTH]] = 0, 64
    return Net(forward, qkv=qkv, head=dense()).eval()


@pytest.mark.parametrize("kind", ["onnx", "pt2", "module"])
def test_the_operators_that_break_the_budget_stay_float32(kind):
    torch.manual_seed(0)
    model, seen, unseen = offset_scores().requires_grad_(False), draw([TOKENS]), draw([TOKENS])
    original = {"onnx": export, "pt2": torch.export.export}.get(kind, lambda m, _: m)(model, seen)
    assert (
        error(normfuse.optimize(original, seen, dtype="float16", verify=False).model, original, unseen) > 0.02
    )
    result = normfuse.optimize(original, seen, dtype="float16", target="portable")
    kept = [each for each in findings(result).wide if each.reason == "budget"]
    assert result.report.verdict and error(result.model, original, unseen) < 0.01
    assert len(kept) <= 3 and sum(each.is_matmul for each in kept) == 1
    assert 0 < result.report.to_dict()["narrowing"]["float32_share_of_matrix_work"] < 0.15


def test_a_model_with_nothing_left_to_convert_is_refused_by_name(exported):  # noqa: F811
    original = exported(Net(lambda m, x: m.pitch(x).sin(), pitch=dense(1e3)), x := draw([TOKENS]))
    with pytest.raises(normfuse.NormfuseError, match=r"too sensitive for it: /?pitch"):
        normfuse.optimize(original, x, dtype="float16")


def test_a_model_that_float32_rewrites_upset_is_refused_with_a_way_out():
    def forward(m, x):
        y = m.a(x)
        centred = y - y.mean(-1, keepdim=True)
        return m.head((centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * 3e6).sin())

    original = export(Net(forward, a=dense(), head=dense()).eval(), x := draw([TOKENS]))
    with pytest.raises(normfuse.NormfuseError, match=r"too sensitive to be judged.*/Sin"):
        normfuse.optimize(original, x, dtype="float16")
    assert normfuse.optimize(original, x, dtype="float16", skip=["fold", "fuse"]).report.verdict


def test_a_model_that_draws_random_numbers_is_judged_on_the_same_ones():
    model = parse(
        """g (float[4,8] x) => (float[4,8] y) {
            h = MatMul(x, w)
            noise = RandomNormalLike(x)
            y = Add(h, noise) }""",
        w=normal(8, 8),
    )
    assert normfuse.optimize(model, {"x": normal(4, 8)}, dtype="float16").report.verdict


def test_the_search_finds_a_role_in_every_block_in_few_trials():
    choices = [
        LossyOperator(f"{n}/{i}", f"layers.{n}.part{i}", "MatMul", 1.0) for n in range(24) for i in range(40)
    ]
    needed = {each.key for each in choices if each.name.endswith(("part17", "part18"))}
    assert {each.key for each in fewest_kept(choices, needed.issubset, 32)} == needed
    assert needed < {each.key for each in fewest_kept(choices, needed.issubset, 3)}


def test_a_sum_over_a_free_axis_takes_a_far_longer_input():
    model = parse(
        """g (float[n,8] x) => (float[n,8] y) {
            h = MatMul(x, w)
            weights = Sigmoid(h)
            weighted = Mul(h, weights)
            total = ReduceSum(weighted, axis)
            count = ReduceSum(weights, axis)
            mean = Div(total, count)
            centred = Sub(h, mean)
            y = MatMul(centred, w) }""",
        w=normal(8, 8),
        axis=np.array([0]),
    )
    result = normfuse.optimize(model, {"x": normal(20, 8)}, dtype="float16", verify=False)
    assert reasons(result) == {"sum"} and len(findings(result).wide) == 3
    assert error(result.model, model, {"x": normal(200000, 8)}) < 3e-3


SENSITIVE = {
    "running sum": ("sum", lambda y: y.cumsum(1)),
    "sine": ("position", lambda y: (y * 300).sin()),
    "cosine": ("position", lambda y: (y * 300).cos()),
    "floor": ("position", lambda y: (y * 300).floor()),
    "index": ("position", lambda y: (y * 300).long()),
    "coordinates": (
        "position",
        lambda y: F.grid_sample(torch.eye(4).expand(2, 1, 4, 4), y.view(2, 6, -1, 2) / 2, align_corners=True),
    ),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_what_stays_float32_by_rule(exported, name):  # noqa: F811
    reason, function = SENSITIVE[name]
    original = exported(Net(lambda m, x: function(m.a(x)), a=dense()), x := draw([TOKENS]))
    found = normfuse.inspect(original, x, dtype="float16").narrowing.findings
    assert reason in {each.reason for each in found.wide} and not found.float32_work


def test_a_small_angle_is_converted(exported):  # noqa: F811
    original = exported(Net(lambda m, x: m.a(x).sin(), a=dense()), x := draw([TOKENS]))
    assert not normfuse.inspect(original, x, dtype="float16").narrowing.findings.wide


def test_no_rounding_changes_a_length():
    model = parse(
        """g (float[1,8] x) => (float[n,8] y) {
            h = MatMul(x, w)
            durations = Abs(h)
            total = ReduceMax<keepdims = 0>(durations)
            length = Cast<to = 7>(total)
            frames = Range(zero, length, one)
            rows = Gather(table, frames)
            y = MatMul(rows, w) }""",
        w=normal(8, 8, size=5),
        table=normal(200, 8),
        zero=np.array(0),
        one=np.array(1),
    )
    wide = normfuse.inspect(model, {"x": normal(1, 8)}, dtype="float16").narrowing.findings.wide
    assert [(each.name, each.reason) for each in wide if each.is_matmul] == [("h", "size")]


def instance_norm(batch, size, epsilon):
    return parse(
        f"""g (float[{batch},4,6] x) => (float[{batch},4,6] y) {{
            h = Conv(x, w)
            y = InstanceNormalization<epsilon = {epsilon}>(h, weight, bias) }}""",
        w=normal(4, 4, 1, size=size),
        weight=np.ones(4, "f"),
        bias=np.zeros(4, "f"),
    )


@pytest.mark.parametrize(
    ("batch", "size", "dtype"), [(2, 100, "float16"), (2, 1e5, "float32"), (1, 1e5, "float16")]
)
def test_an_instance_norm_has_room_for_its_variance_and_epsilon(batch, size, dtype):
    x = {"x": normal(batch, 4, 6)}
    half = normfuse.optimize(instance_norm(batch, size, 1e-3), x, dtype="float16").model
    assert types_of(half, "InstanceNormalization") == [dtype]
    if (batch, dtype) == (2, "float16"):
        (norm,) = (node for node in half.graph.node if node.op_type == "InstanceNormalization")
        (peak,) = (each.peak for each in run_strictly(half, x).ranges if each.name == norm.input[0])
        assert (4 * peak) ** 2 < 65504 and np.float16(norm.attribute[0].f) > 0


@pytest.mark.parametrize("norm", [rms, nn.LayerNorm(WIDTH, 1e-6)], ids=["spelled", "native"])
@pytest.mark.parametrize(("weight", "fits"), [(30, True), (1e6, False)])
def test_ready_for_keeps_every_epsilon_or_names_the_operator(norm, weight, fits):
    model = Net(
        lambda m, x: norm(m.a(x)), a=dense(weight), norm=norm if isinstance(norm, nn.Module) else dense()
    )
    result = normfuse.optimize(export(model.eval(), x := draw([TOKENS])), x, ready_for="float16")
    graph = result.model.graph
    stored = [onnx.numpy_helper.to_array(each) for each in graph.initializer]
    epsilons = [each.item() for each in stored if each.size == 1 and 0 < each < 1e-4]
    epsilons += [each.f for node in graph.node for each in node.attribute if each.name == "epsilon"]
    assert reasons(result) == (set() if fits else {"statistics"})
    assert not fits or np.all(np.array(epsilons, np.float16) > 0)


def scatter(reduction):
    return parse(
        f"""g (float[6,4] x) => (float[3,4] y) {{
            h = MatMul(x, w)
            y = ScatterElements<reduction = "{reduction}">(start, targets, h) }}""",
        w=normal(4, 4),
        start=np.ones((3, 4), "f"),
        targets=np.arange(24).reshape(6, 4) // 8,
    )


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_a_scatter_with_a_reduction_runs(reduction):
    half = normfuse.optimize(scatter(reduction), x := {"x": normal(6, 4)}, dtype="float16").model
    assert np.isfinite(onnxruntime.InferenceSession(half.SerializeToString()).run(None, x)[0]).all()


def test_the_check_sees_an_operator_that_fails_in_float16(monkeypatch):
    monkeypatch.setattr(runtime_kernels, "has_kernel", lambda *_: True)
    half = normfuse.optimize(scatter("mul"), x := {"x": normal(6, 4)}, dtype="float16", verify=False).model
    assert not normfuse.verify(scatter("mul"), half, x)


def test_bfloat16_is_used_only_where_a_kernel_takes_it():
    model = Net(
        lambda m, x: m.b(F.interpolate(F.elu(m.a(x)), scale_factor=2.0)), a=dense(), b=dense(inputs=32)
    )
    half = normfuse.optimize(export(model.eval(), draw([TOKENS])), opset=22, dtype="bfloat16").model
    assert types_of(half, "Resize") == types_of(half, "Elu") == ["float32"]
    assert types_of(half, "MatMul") == ["bfloat16"] * 2


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_quantized_weights_are_dequantized_to_float16(dtype):
    model = parse(
        """g (float[4,8] x) => (float[4,8] y) {
            w = DequantizeLinear(codes, scales)
            y = MatMul(x, w) }""",
        opset=21,
        codes=RANDOM.integers(-8, 8, (8, 8)).astype(dtype),
        scales=np.full(8, 0.03, "f"),
    )
    result = normfuse.optimize(model, {"x": normal(4, 8)}, dtype="float16")
    assert result.report.verdict and not findings(result).wide


def test_the_runtimes_attention_takes_a_mask():
    model = parse(
        """g (float[2,6,16] x) => (float[2,6,16] y) {
            q = MatMul(x, w)
            y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, q, q, "", "", causal) }""",
        w=normal(16, 16, size=0.25),
        causal=np.triu(np.full((1, 1, 6, 6), np.finfo("f").min, "f"), 1),
    )
    result = normfuse.optimize(model, {"x": normal(2, 6, 16)}, dtype="float16")
    assert result.report.verdict and not findings(result).wide


def test_the_scales_of_a_quantized_cache_stay_float32():
    model = parse(
        """g (float[1,2,32] x, int8[1,2,4,16] keys, int8[1,2,4,16] values) => (float[1,2,32] y) {
            q = MatMul(x, w)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2,
                kv_cache_bit_width = 8, k_quant_type = "PER_TENSOR", v_quant_type = "PER_TENSOR">(
                q, q, q, keys, values, last, total, "", "", "", "", "", scale, scale) }""",
        w=normal(32, 32, size=0.1),
        last=np.array([1], np.int32),
        total=np.array(2, np.int32),
        scale=np.array([0.02], "f"),
    )
    half = normfuse.optimize(model, dtype="float16", verify=False).model
    (attention,) = (node for node in half.graph.node if node.op_type == "GroupQueryAttention")
    assert attention.input[12:] == ["scale"] * 2 and attention.output[0] != "y"

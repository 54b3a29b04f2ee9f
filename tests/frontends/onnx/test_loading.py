"""What is written loads and computes the same, whatever the model declares. Verification is off."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import normfuse
from normfuse.frontends.onnx import files
from normfuse.kernels.ort_library import library_for
from tests.frontends.onnx.test_operators import SCALARS, SPELLED_RMS, bn, conv_bn, normal, weights
from tests.passes.frontends import all_nodes, assert_close, optimize_onnx, parse, random_feeds, run_onnx


def same_after(model, feeds=None, **options):
    """For models that ONNX Runtime runs and `onnx.checker` refuses."""
    result, feeds = normfuse.optimize(model, **{"verify": False} | options), feeds or random_feeds(model)
    assert_close(run_onnx(result.model, feeds, library_for(files.load(result.model))), run_onnx(model, feeds))
    return result


def fates(result):
    return [remark.reason if remark.outcome == "kept" else remark.outcome for remark in result.report.remarks]


@pytest.mark.parametrize("options", [{}, {"opset": 18}, {"target": "cpu"}, {"verify": True}], ids=str)
def test_a_search_finds_the_inputs_of_its_body_by_name(options):
    text = f"""g (int32[b,n] input_ids, int32[1] most) => (int32[b,m] logits) {{
        logits = com.microsoft.GreedySearch <eos_token_id = 9, pad_token_id = 9, decoder = decoder
            (int32[b,n] input_ids, int32[b,n] position_ids, int32[b,a] attention_mask,
             float[2,b,1,p,4] past_0)
            => (float[b,n,10] logits, float[2,b,1,a,4] present_0) {{
                e = Gather(table, input_ids)  l = MatMul(e, w)  s = Mul(l, g)  n = LayerNormalization(s, g, b)
                t = Transpose<perm=[0,2,1]>(n)  c = {bn("t")}  u = Transpose<perm=[0,2,1]>(c)
                logits = MatMul(u, head)
                k = Unsqueeze(e, axes)  kv = Tile(k, twice)  present_0 = Concat<axis=3>(past_0, kv)
            }}> (input_ids, most, most) }}"""
    arrays = weights(table=(10, 4), w=(4, 4), head=(4, 10))
    model = parse(text, axes=np.array([0, 2]), twice=np.array([2, 1, 1, 1, 1]), **arrays)
    result = same_after(model, {"input_ids": np.int32([[1, 2, 3]]), "most": np.int32([8])}, **options)
    assert "BatchNormalization" not in {node.op_type for node in all_nodes(result.model.graph)}


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
def test_ceil_mode_has_no_window_that_starts_in_the_padding(pool):
    text = f"""g (float[2,4,5,5] x) => (float[] y) {{
        p = {pool}<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        c = {bn("p")}  s = ReduceSum<keepdims=0>(c, axes)  y = MatMul(s, w) }}"""
    model = parse(text, 19, axes=np.array([2, 3]), **weights(w=(4, 3)))
    assert fates(same_after(model)) == ["folded"]


def test_a_dilated_pool_with_same_padding_has_no_known_size():
    text = f"""g (float[2,4,5] x) => (float[] y) {{
        p = MaxPool<kernel_shape=[3], strides=[2], dilations=[2], auto_pad="SAME_UPPER">(x)
        c = {bn("p")}  s = ReduceSum<keepdims=0>(c, axes)  y = MatMul(s, w) }}"""
    assert "folded" not in fates(same_after(parse(text, axes=np.array([2]), **weights(w=(4, 3)))))


@pytest.mark.parametrize("convert", [lambda model: model, ir.from_proto], ids=["proto", "ir"])
@pytest.mark.parametrize("opset", [None, 18])
def test_the_default_domain_by_its_other_name(convert, opset):
    model = conv_bn()
    model.opset_import[0].domain = "ai.onnx"
    result = normfuse.optimize(convert(model), opset=opset)
    after = ir.to_proto(result.model) if isinstance(result.model, ir.Model) else result.model
    onnx.checker.check_model(after, full_check=True)
    assert (fates(result), after.opset_import[0].version) == (["folded"], opset or 17)
    assert result.report.verdict


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"opset": 23}], ids=str)
@pytest.mark.parametrize(
    ("outputs", "inner"), [("", "<float[n,7] y>"), ("", "<float[4] y>"), (", float[n,7] y", "")]
)
def test_a_stale_shape_is_not_put_on_a_new_node(outputs, inner, options):
    text = f"g (float[n,4] h) => (float[n,3] z {outputs}) {inner} {{ {SPELLED_RMS}  z = MatMul(y, w) }}"
    assert fates(same_after(parse(text, w=normal(4, 3), **SCALARS), **options)) == ["fused"]


@pytest.mark.parametrize(
    ("declared", "fate"), [("n,4", "fused"), ("n,7", "unknown-shape"), ("1,4", "unknown-shape")]
)
def test_one_stale_shape_discredits_the_others(declared, fate):
    head = f"g (float[n,4] x) => (float[] y) <float[{declared}] t, float[n,4] h>"
    model = parse(f"{head} {{ t = Relu(x)  h = local.Unknown(t)  {SPELLED_RMS} }}", **SCALARS)
    assert fates(normfuse.optimize(model, target="cpu", verify=False)) == [fate]


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch_that_returns_a_baked_weight(condition):
    text = """g (float[2,4] x, bool c) => (float[2,4] y) {
        h, k = If(c) <
            then_branch = a () => (float[2,4] m, float[4,4] n) { n = LpNormalization(w)  m = MatMul(x, n) },
            else_branch = b () => (float[2,4] j, float[4,4] i) { i = Neg(w)  j = Neg(x) }>
        y = MatMul(h, k) }"""
    model = parse(text, w=normal(4, 4))
    result = optimize_onnx(model, {"c": np.array(condition)}, verify=True)
    assert (result.fates, result.report.verdict.status) == (["baked"], "equivalent")


@pytest.mark.parametrize(
    "nodes",
    [
        "h = com.microsoft.Attention<num_heads=2>(x, qkv, bias)",
        "h = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)",
        "h = com.microsoft.MatMulNBits<K=16, N=16, bits=4, block_size=16>(x, packed, scales)",
        "h = com.microsoft.DynamicQuantizeMatMul(x, bytes, scales)",
        "u = Unsqueeze<axes=[0]>(x)  h = Crop<border=[1,0,3,1]>(u)",
        "h = ScaledTanh<alpha=2.0, beta=1.0>(x)",
    ],
)
def test_shapes_are_followed_through_operators_of_the_runtime(nodes):
    arrays = {"qkv": normal(16, 48), "bias": normal(48), "scales": normal(16) / 64}
    arrays |= {
        "packed": np.arange(128, dtype=np.uint8).reshape(16, 1, 8),
        "bytes": np.eye(16, dtype=np.uint8),
    }
    text = f"g (float[n,3,16] x) => (float[] y) {{ {nodes}  {SPELLED_RMS} }}"
    assert fates(same_after(parse(text, 9, **arrays, **SCALARS), target="cpu")) == ["fused"]


def test_a_norm_inside_an_embedding_is_already_fused_and_passes_its_shape_on():
    embed = "h, mask = com.microsoft.EmbedLayerNormalization(ids, , table, table, , g, b)"
    model = parse(
        f"g (int32[n,3] ids) => (float[] y) {{ {embed}  {SPELLED_RMS} }}", **weights(table=(5, 4)), **SCALARS
    )
    assert fates(same_after(model, {"ids": np.int32([[1, 4, 2]])}, target="cpu")) == [
        "already-fused",
        "fused",
    ]


def listed(model):
    describe = onnx.helper.make_tensor_value_info
    model.graph.input.extend(describe(t.name, t.data_type, t.dims) for t in model.graph.initializer)
    return model


def test_freezing_folds_weights_that_are_listed_as_inputs():
    model = listed(conv_bn(9, 4))
    kept = normfuse.optimize(model)
    assert (fates(kept), kept.model.graph.input) == (["not-constant"], model.graph.input)
    assert sum("freeze_initializers=True" in note for note in kept.report.notes) == 1
    frozen = same_after(model, freeze_initializers=True, verify=True)
    assert (fates(frozen), [value.name for value in frozen.model.graph.input]) == (["folded"], ["x"])
    assert frozen.report.verdict and not any("freeze_" in note for note in frozen.report.notes)


def test_freezing_is_not_advised_where_it_would_not_help():
    model = listed(parse(f"g (float[n,4] x) => (float[n,4] y) {{ y = {bn('x')} }}", **weights()))
    assert not normfuse.inspect(model).notes


def test_freezing_leaves_a_model_of_ir_version_3_valid():
    assert optimize_onnx(listed(conv_bn(8, 3)), freeze_initializers=True).fates == ["folded"]

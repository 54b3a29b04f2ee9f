import numpy as np
import onnx
import onnxruntime as ort
import pytest

from normfuse.errors import NormfuseError
from normfuse.verification import compare_outputs, load_inputs, verify
from tests.verification.onnx_text import fold_pair, model, normal, respelled


def rows(body, width=16, dtype="float", **weights):
    return model(f"g ({dtype}[N,{width}] x) => ({dtype}[N,{width}] y) {{ {body} }}", **weights)


def by_outputs(proto, *inputs, **options):
    return compare_outputs(proto, respelled(proto), *inputs, **options)


def scaled(factor):
    return rows("y = Mul(x, k)", k=np.float32(factor))


def layer_norms(*epsilons):
    body = " ".join(
        f"h{i} = MatMul({f'n{i - 1}' if i else 'x'}, w) "
        f"[norm{i}] n{i} = LayerNormalization<epsilon={eps:e}>(h{i}, g, b)"
        for i, eps in enumerate(epsilons)
    )
    return rows(
        f"{body} y = Identity(n{len(epsilons) - 1})", w=normal(16, 16), g=normal(16), b=normal(16, seed=1)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mean", [0, 300])
def test_a_fold_is_equivalent(dtype, mean):
    verdict = verify(*fold_pair(dtype, mean / 30 if dtype == np.float16 else mean))
    assert verdict, verdict
    (output,) = verdict.outputs
    assert 0 < output.error == output.passing_atol <= output.tolerance
    assert 0 < output.noise < output.tolerance
    assert [check.status for check in verdict.regions] == ["equivalent"]
    assert not verdict.unpaired


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_one_quiet_channel_off_by_one_percent(dtype):
    def spoil(weights):
        weights["w"][np.argsort(np.abs(weights["w"]).sum((1, 2, 3)))[2]] *= 1.01

    verdict = verify(*fold_pair(dtype, spoil=spoil))
    assert verdict.status == "different"
    assert verdict.first_divergence.startswith("c to ")


def test_a_dropped_epsilon_is_found_where_the_outputs_are_equal():
    verdict = verify(layer_norms(1e-12, 1e-12, 1e-12), layer_norms(1e-12, 0, 0))
    assert verdict.outputs[0].error == 0
    assert [check.name for check in verdict.regions if check.status == "different"] == ["norm1", "norm2"]
    assert (verdict.status, verdict.first_divergence, verdict.failing_input) == ("different", "norm1", None)


def test_a_gross_fault_is_located_and_what_follows_is_unpaired():
    text = "[one] a = Tanh(x) [two] b = {}(a) [three] y = Sin(b)"
    verdict = verify(rows(text.format("Exp")), rows(text.format("Neg")))
    assert (verdict.status, verdict.first_divergence) == ("different", "two")
    assert verdict.unpaired == ("two", "three")


def test_the_failing_input_replays(tmp_path):
    mixes_rows = rows("m = ReduceMax(x, zero) y = Max(x, m)", zero=np.array([0]))
    verdict = verify(scaled(1), mixes_rows)
    assert len(verdict.failing_input["x"]) > 1
    verdict.save_failing_input(tmp_path / "failing.npz")
    replayed = verify(scaled(1), mixes_rows, tmp_path / "failing.npz")
    assert replayed.outputs[0].passing_atol == verdict.outputs[0].passing_atol


def test_tiny_outputs_are_held_to_a_tiny_tolerance():
    assert verify(scaled(1e-20), scaled(1.001e-20)).status == "different"


def test_float64_is_held_to_its_own_precision():
    def times(factor):
        return rows("y = Mul(x, k)", dtype="double", k=np.float64(factor))

    assert verify(times(0.1), rows("y = Div(x, k)", dtype="double", k=np.float64(10)))
    assert verify(times(0.1), times(0.1 + 1e-12)).status == "different"


def test_the_printed_tolerance_is_the_smallest_that_passes():
    a, b = scaled(1), scaled(1.01)
    atol = verify(a, b).outputs[0].passing_atol
    assert verify(a, b, atol=atol)
    assert not verify(a, b, atol=atol * 0.99)
    assert verify(a, b, rtol=0.0101)
    assert not verify(a, b, rtol=0.0099)
    with pytest.raises(NormfuseError, match="tolerance"):
        verify(a, b, atol=float("nan"))


@pytest.mark.parametrize(
    "text",
    [
        "g (float[N,16] x) => (float[N,16] renamed) { renamed = Identity(x) }",
        "g (float[N,16] renamed) => (float[N,16] y) { y = Identity(renamed) }",
        "g (float[N,16] x) => (double[N,16] y) { y = Cast<to=11>(x) }",
        "g (float[N,16] x) => (float[M,4] y) <int64[2] s = {-1, 4}> { y = Reshape(x, s) }",
        "g (float[N,16] x) => (float[N,16] y, float[N,16] more) { y = Identity(x) more = Neg(x) }",
        "g (float[1,16] x) => (float[1,16] y) { y = Identity(x) }",
    ],
)
def test_a_changed_interface_is_a_difference(text):
    assert verify(scaled(1), model(text)).status == "different"


def test_nan_never_passes():
    assert by_outputs(rows("y = Sqrt(x)")).status == "inconclusive"
    assert verify(rows("y = Relu(x)"), rows("r = Sqrt(x) y = Mul(r, r)"), atol=1e9).status == "different"
    assert verify(rows("y = Sqrt(x)"), rows("r = Abs(x) y = Sqrt(r)")).status == "different"


def test_equal_infinities_pass():
    masked = rows("y = Add(x, k)", k=np.array([0, -np.inf] * 8, np.float32))
    assert by_outputs(masked)


def test_a_constant_output_shows_nothing():
    constant = rows("z = Mul(x, zero) y = Add(z, b)", zero=np.float32(0), b=normal(16))
    assert "constant" in by_outputs(constant).cause


@pytest.mark.parametrize("labels", ["ArgMax<axis=1, keepdims=0>", "ArgMin<axis=1, keepdims=0>"])
def test_integer_outputs(labels):
    text = "g (float[N,16] x) => (int64[N] y) {{ y = {}(x) }}"
    verdict = verify(model(text.format("ArgMax<axis=1, keepdims=0>")), model(text.format(labels)))
    assert verdict.status == ("equivalent" if "Max" in labels else "different")


def test_ties_that_rounding_tips_are_no_difference():
    text = "g (float[400,1000] x) => (int64[400,1000] y) {{ h = {}(x, k) y = Cast<to=7>(h) }}"
    verdict = verify(
        model(text.format("Mul"), k=np.float32(1 / 0.0007)), model(text.format("Div"), k=np.float32(0.0007))
    )
    assert verdict.outputs[0].error > 0
    assert verdict, verdict


def test_zipmap_scores_are_compared():
    def classifier(factor):
        text = """g (float[N,3] x) => (seq(map(int64, float)) y) {
            h = Mul(x, k) p = Softmax(h) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(p) }"""
        return model(text, k=np.float32(factor))

    assert verify(classifier(1), classifier(1 + 1e-7))
    assert "y/scores" in verify(classifier(1), classifier(1.01)).cause


def test_random_operators_are_inconclusive_but_a_fault_behind_them_is_found():
    text = "r = RandomNormalLike(x) h = Add(x, r) y = LayerNormalization<epsilon={}>(h, g)"
    a, b = (rows(text.format(eps), g=normal(16)) for eps in (0.001, 0.002))
    verdict = by_outputs(a)
    assert verdict.status == "inconclusive"
    assert "random" in verdict.cause
    assert verify(a, b).status == "different"


def test_a_chaotic_model_is_inconclusive():
    body = " ".join(f"m{i} = Mul({f's{i - 1}' if i else 'x'}, k) s{i} = Sin(m{i})" for i in range(12))
    chaotic = rows(f"{body} y = Identity(s11)", k=np.float32(30.3))
    verdict = by_outputs(chaotic)
    assert verdict.status == "inconclusive"
    assert "too noisy" in verdict.cause and "`samples`" in verdict.cause


def test_an_operator_that_the_runtime_lacks():
    unknown = rows("y = acme.Mystery(x)")
    for verdict in (verify(unknown, respelled(unknown)), verify(scaled(1), unknown)):
        assert verdict.status == "inconclusive"
        assert "Mystery" in verdict.cause and "`samples`" not in verdict.cause
    assert compare_outputs(scaled(1), unknown).status == "different"


def test_a_scale_near_one_that_moved_is_no_difference():
    weights = {"w": normal(16, 16), "k": np.float32(1.0002)}
    late = rows("h = MatMul(x, w) r = Relu(h) t = Neg(r) y = Mul(t, k)", **weights)
    early = rows("h = MatMul(x, w) r = Relu(h) y = Neg(r)", w=weights["w"] * weights["k"])
    assert verify(late, early)
    assert verify(early, late)


def test_a_rewrite_may_rely_on_how_its_inputs_were_made():
    bounds = {"low": np.float32(0), "high": np.float32(1)}
    assert verify(rows("s = Sigmoid(x) y = Clip(s, low, high)", **bounds), rows("y = Sigmoid(x)"))
    assert verify(rows("e = Exp(x) y = Abs(e)"), rows("y = Exp(x)"))
    assert verify(
        rows("n = Neg(x) s = Sub(x, n) y = Sin(s)"),
        rows("n = Neg(x) s = Mul(n, k) y = Sin(s)", k=np.float32(-2)),
    )


def test_a_clip_that_ordinary_inputs_never_reach_is_found():
    clipped = rows(
        "t = Mul(x, k) y = Clip(t, low, high)", k=np.float32(2), low=np.float32(-50), high=np.float32(50)
    )
    assert verify(clipped, scaled(2)).status == "different"


def test_squares_that_overflow_float16_are_found_although_the_runtime_hides_them():
    norm = "s = Mul({0}, {0}) m = ReduceMean(s, last) r = Sqrt(m) {1} = Div({0}, r)"
    last = np.array([-1])
    careful = rows(f"f = Cast<to=1>(x) {norm.format('f', 'n')} y = Cast<to=10>(n)", 64, "float16", last=last)
    careless = rows(norm.format("x", "y"), 64, "float16", last=last)
    assert verify(careful, careless).status == "different"
    assert verify(careless, careful)


def test_token_ids_masks_and_sizes_are_generated():
    text = """g (int64[batch,length] ids, int64[batch,length] attention_mask) => (float[batch,length,4] y) {
        e = Gather(table, ids) f = Cast<to=1>(attention_mask) m = Unsqueeze(f, last) y = Mul(e, m) }"""
    table = normal(50, 4)
    a = model(text, table=table, last=np.array([-1]))
    assert by_outputs(a).cases == (
        "generated 1x16",
        "generated 3x16",
        "generated 3x16 padded on the other side",
        "generated 1x24",
    )
    assert not verify(a, model(text, table=table * (np.arange(50) < 25)[:, None], last=np.array([-1])))
    assert not verify(a, model(text.replace("Mul(e, m)", "Identity(e)"), table=table, last=np.array([-1])))


def test_inputs_that_cannot_be_guessed_name_the_flag():
    a = model("g (float[N,width] x) => (float[N,37] y) { n = Neg(x) y = Add(n, b) }", b=normal(37, 37))
    b = model("g (float[N,width] x) => (float[N,5] y) { n = Neg(x) y = MatMul(n, w) }", w=normal(37, 5))
    assert '`shapes={"x": SIZES}`' in by_outputs(b).cause
    assert by_outputs(b, shapes={"x": (2, 37)})
    assert by_outputs(a, (normal(37, 37, seed=1),))
    words = model("g (string[N] words) => (string[N] y) { y = Identity(words) }")
    assert "'words'" in by_outputs(words).cause
    assert by_outputs(words, {"words": np.array(["a", "b"])})


@pytest.mark.parametrize(
    "inputs",
    [
        {"z": normal(2, 16)},
        {},
        (normal(2, 15),),
        normal(16),
        (normal(2, 16),) * 2,
        np.ones((2, 16), np.int64),
        "no.npz",
    ],
)
def test_example_inputs_that_do_not_fit_are_refused(inputs):
    for each in (scaled(1), rows("y = acme.Mystery(x)")):
        with pytest.raises(NormfuseError):
            verify(each, each, inputs)


def test_a_file_that_is_not_npz_is_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    (tmp_path / "text.npz").write_text("x")
    for name in ("pickled.npz", "text.npz"):
        with pytest.raises(NormfuseError, match="plain arrays"):
            load_inputs(tmp_path / name)


def test_external_data_and_the_runtimes_own_optimizer(tmp_path, monkeypatch):
    monkeypatch.setattr("normfuse.verification.onnx.runner._LARGEST_IN_MEMORY", 0)
    onnx.save(fold_pair()[0], tmp_path / "a.onnx", save_as_external_data=True)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "b.onnx")
    ort.InferenceSession(fold_pair()[0].SerializeToString(), options)
    assert verify(tmp_path / "a.onnx", tmp_path / "b.onnx")


def test_values_that_are_all_zero_do_not_lead_the_pairing_astray():
    text = """g (float[N,8] x) => (float[N,8] y) {
        s = MatMul(x, w) d = Sub(s, s) h = Mul(d, k) r = MatMul(x, v) y = Add(h, r) }"""
    w, k, v = normal(8, 8), normal(8), normal(8, 8, seed=1)
    assert verify(model(text, w=w, k=k, v=v), model(text, w=2 * w, k=k / 2, v=v))


def test_a_shift_that_a_later_layer_takes_off_is_no_difference():
    head = "g (float[N,64] x) => (float[N,64] y)"
    weight, shift = normal(64), normal(64, seed=1) / 2
    bias = np.full(64, 0.01, np.float32)
    before = model(f"{head} {{ s = Mul(x, weight) y = Add(s, bias) }}", weight=weight, bias=bias)
    for factor, status in ((1, "equivalent"), (1.001, "different")):
        rest = (bias * factor - shift.astype(np.float64) * weight).astype(np.float32)
        text = f"{head} {{ t = Add(x, shift) s = Mul(t, weight) y = Add(s, rest) }}"
        assert verify(before, model(text, weight=weight, shift=shift, rest=rest)).status == status


@pytest.mark.parametrize(("data", "mask"), [("1,8", "1,8"), ("1,4,4,4", "1,1,4,4"), ("1,4,4", "1,4,1")])
@pytest.mark.parametrize("given", [False, True])
def test_an_ignored_mask_is_a_difference(data, mask, given):
    head = f"g (float[{data}] x, float[{mask}] mask) => (float[{data}] y)"
    x, ones = (normal(*map(int, shape.split(","))) for shape in (data, mask))
    example = {"x": x, "mask": np.ones_like(ones)} if given else None
    masked, unmasked = model(f"{head} {{ y = Mul(x, mask) }}"), model(f"{head} {{ y = Identity(x) }}")
    assert verify(masked, unmasked, example).status == "different"


def test_one_changed_row_of_a_large_embedding_is_found():
    def lookup(table):
        return model("g (int64[1,4] ids) => (float[1,4,8] y) { y = Gather(table, ids) }", table=table)

    table = normal(5000, 8)
    changed = table.copy()
    changed[101] *= 1.01
    assert verify(lookup(table), lookup(changed)).status == "different"


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_batch_of_one_and_of_several_are_both_tried(batch):
    cases = by_outputs(scaled(2), {"x": normal(batch, 16)}).cases
    batches = {case.split()[-1] for case in cases}
    assert "1x16" in batches and len(batches) > 1

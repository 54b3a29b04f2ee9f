"""Models that overflow float16, through both frontends: exact in float32, and close once converted."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normfuse
from normfuse import cli
from normfuse.driver.ir_text import ir_text
from normfuse.passes.compiler import PASSES
from normfuse.passes.precision import laws
from normfuse.passes.precision.windows import LEAST_HEADROOM
from normfuse.verification import run_strictly
from tests.passes.frontends import Net, export, parse, randomized

WIDTH, LOUD = 16, 1e6
TOKENS, IMAGE = (2, 6, WIDTH), (2, 4, 6, 6)


def dense(weight=1.0, inputs=WIDTH, outputs=WIDTH):
    return louder(nn.Linear(inputs, outputs), weight)


def louder(layer, weight):
    for parameter in layer.parameters():
        parameter.data *= weight
    return layer


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def pre_norm(norm, weights=(LOUD, LOUD)):
    def forward(m, x):
        x = m.stem(x)
        for layer in m.layers:
            x = x + layer(F.gelu(m.function_of_norm(x)))
        return m.head(m.function_of_norm(x))

    model = Net(forward, stem=dense(), layers=nn.ModuleList(map(dense, weights)), head=dense())
    model.function_of_norm = norm
    return model


def post_norm():
    parts = {"a": dense(LOUD), "b": dense(LOUD), "first": nn.LayerNorm(WIDTH), "last": nn.LayerNorm(WIDTH)}
    return Net(lambda m, x: m.last((y := m.first(x + m.a(x))) + m.b(y.relu())), **parts)


def sandwich():
    """As Gemma, whose weights are 1 + w."""

    def forward(m, x):
        x = m.stem(x)
        return m.head(rms(x + rms(m.inner(rms(x))) * (1 + m.w)))

    return Net(forward, stem=dense(), inner=dense(), head=dense(), w=torch.rand(WIDTH) * LOUD)


def gated_product():
    parts = {"gate": dense(1e3), "up": dense(1e3), "down": dense(1e-2), "norm": nn.LayerNorm(WIDTH)}
    return Net(lambda m, x: m.norm(m.down(F.silu(m.gate(x)) * m.up(x))), **parts)


def convolutional(norm):
    def forward(m, x):
        x = m.stem(x)
        x = F.interpolate(x + m.block(F.silu(m.norm(x))), scale_factor=2.0)
        return m.head(m.norm(F.max_pool2d(m.shortcut(x).relu(), 2)))

    convs = {name: nn.Conv2d(4, 4, 3, padding=1) for name in ("stem", "block", "shortcut", "head")}
    louder(convs["block"], LOUD)
    return Net(forward, norm=norm, **convs)


def attention_with_cache():
    def forward(m, x, past):
        x = m.stem(x)
        values = torch.cat([past, m.v(m.norm(x))], 1)
        weights = (m.q(m.norm(x)) @ values.transpose(1, 2)).softmax(-1)
        x = x + m.o(weights @ values)
        return m.norm(x), values, x

    return Net(forward, stem=dense(), q=dense(), v=dense(), o=dense(LOUD), norm=nn.LayerNorm(WIDTH))


OVERFLOWING = {
    "pre-norm": (lambda: pre_norm(nn.LayerNorm(WIDTH)), [TOKENS]),
    "spelled RMS norm": (lambda: pre_norm(rms), [TOKENS]),
    "only the square overflows": (lambda: pre_norm(rms, (1e3, 1e3)), [TOKENS]),
    "L2 norm": (lambda: pre_norm(lambda x: F.normalize(x, dim=-1)), [TOKENS]),
    "wider than float16": (lambda: pre_norm(nn.LayerNorm(WIDTH), (1, 1e4, 1e8, 1e12)), [TOKENS]),
    "post-norm": (post_norm, [TOKENS]),
    "sandwich": (sandwich, [TOKENS]),
    "gated product": (gated_product, [TOKENS]),
    "group norm": (lambda: convolutional(nn.GroupNorm(2, 4)), [IMAGE]),
    "instance norm": (lambda: convolutional(nn.InstanceNorm2d(4, affine=True)), [IMAGE]),
    "cache and hidden state": (attention_with_cache, [TOKENS, TOKENS]),
}


@pytest.fixture(params=["onnx", "pt2"])
def exported(request):
    def through(model, inputs):
        model = model.eval().requires_grad_(False)
        return export(model, inputs) if request.param == "onnx" else torch.export.export(model, inputs)

    return through


def draw(shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def outputs(model, inputs):
    return list(run_strictly(model, inputs).outputs.values())


def error(model, original, inputs):
    pairs = zip(outputs(model, inputs), outputs(original, inputs), strict=True)
    return np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])


def findings(result):
    return result.report.narrowing.findings


def reasons(result):
    return {str(operator.reason) for operator in findings(result).wide}


def plainly_cast(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    cast = convert_float_to_float16(copy.deepcopy(model), keep_io_types=True)
    OnnxModel(cast).topological_sort()
    return cast


@pytest.mark.parametrize("name", OVERFLOWING)
def test_exact_when_rescaled_and_close_when_converted(exported, name):
    build, shapes = OVERFLOWING[name]
    seen, unseen = draw(shapes), draw(shapes)
    original = exported(randomized(build(), positive=True), seen)
    ready = normfuse.optimize(original, seen, ready_for="float16", skip=PASSES, verify=False)
    assert findings(ready).overflows and error(ready.model, original, unseen) == 0
    half = normfuse.optimize(original, seen, dtype="float16", skip="fuse", verify=False)
    assert error(half.model, original, unseen) < 5e-3
    assert not any(operator.is_matmul for operator in findings(half).wide)
    assert findings(half).headroom >= LEAST_HEADROOM
    assert {y.dtype.name for y in outputs(half.model, unseen)} == {"float32"}


@pytest.mark.parametrize("name", ["pre-norm", "spelled RMS norm", "only the square overflows", "sandwich"])
def test_ready_model_survives_a_plain_cast(name):
    build, shapes = OVERFLOWING[name]
    seen, unseen = draw(shapes), draw(shapes)
    original = export(build().eval(), seen)
    ready = normfuse.optimize(original, seen, ready_for="float16").model
    assert not error(plainly_cast(original), original, unseen) < 0.05
    assert error(plainly_cast(ready), original, unseen) < 5e-3


def test_the_scale_steps_with_depth(exported):
    x = draw([TOKENS])
    result = normfuse.optimize(exported(OVERFLOWING["wider than float16"][0](), x), x, dtype="float16")
    assert len({region.exponent for region in findings(result).regions}) > 1 and result.report.verdict


def test_model_in_range_is_not_rescaled():
    x = draw([TOKENS])
    original = export(pre_norm(nn.LayerNorm(WIDTH), (1, 1)).eval(), x)
    result = normfuse.optimize(original, x, ready_for="float16", skip=PASSES)
    assert result.model.graph.initializer == original.graph.initializer
    assert "would not overflow" in str(result.report)


def test_a_tied_table_is_stored_once(exported):
    def forward(m, ids):
        x = m.table(ids)
        return F.linear(m.norm(x + m.layer(m.norm(x))), m.table.weight)

    parts = {"table": nn.Embedding(5000, WIDTH), "norm": nn.LayerNorm(WIDTH), "layer": dense(1e5)}
    ids = (torch.randint(5000, (2, 6)),)
    result = normfuse.optimize(exported(Net(forward, **parts), ids), ids, dtype="float16")
    tables = [
        each for each in run_strictly(result.model, ids).ranges if each.is_weight and "table" in each.name
    ]
    assert [each.dtype for each in tables] == ["float16"] and findings(result).regions


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9])
def test_a_mask_that_the_example_does_not_use_still_masks(exported, dtype, fill):
    def forward(m, x, mask):
        scores = m.q(x) @ x.transpose(1, 2) / 40 + (1 - mask[:, None]) * fill
        return scores.softmax(-1) @ m.v(x)

    x, mask = torch.randn(TOKENS), torch.ones(TOKENS[:2])
    original = exported(Net(forward, q=dense(), v=dense()), (x, mask))
    result = normfuse.optimize(original, (x, mask), dtype=dtype, verify=False)
    padded = torch.tensor([[1.0, 1, 1, 0, 0, 0], [0] * 6])
    assert error(result.model, original, (x, padded)) < 0.02 and reasons(result) == {"preparation"}


def test_positions_keep_their_bits(exported):
    def forward(m, x, positions):
        return m.layer(x) * (positions.float()[..., None] @ m.frequencies).cos()

    inputs = torch.randn(TOKENS), torch.randint(5000, 9000, TOKENS[:2])
    original = exported(Net(forward, layer=dense(), frequencies=torch.rand(1, WIDTH)), inputs)
    assert error(normfuse.optimize(original, inputs, dtype="float16").model, original, inputs) < 2e-3


def test_what_cannot_be_rescaled_stays_float32_with_a_reason(exported):
    x = draw([TOKENS])
    original = exported(Net(lambda m, x: m.b(F.gelu(m.a(x))), a=dense(LOUD), b=dense(1 / LOUD)), x)
    result = normfuse.optimize(original, x, dtype="float16")
    assert reasons(result) == {"range"} and not any(each.is_matmul for each in findings(result).wide)
    assert "[range]" in str(result.report) and error(result.model, original, x) < 2e-3


def test_a_skipped_layer_stays_float32(exported):
    x = draw([TOKENS])
    original = exported(pre_norm(nn.LayerNorm(WIDTH)), x)
    assert "skipped" in reasons(normfuse.optimize(original, x, dtype="float16", skip="*head*", verify=False))
    unscaled = normfuse.optimize(original, x, dtype="float16", skip="rescale", verify=False)
    assert not findings(unscaled).regions and error(unscaled.model, original, x) < 2e-3


@pytest.mark.parametrize("options", [{"ready_for": "float16"}, {"dtype": "float16"}, {"dtype": "bfloat16"}])
def test_a_large_mean_is_not_folded(exported, options):
    mean = torch.full((WIDTH,), 2000.0)
    x = (torch.randn(TOKENS) * 8 + mean,)
    original = exported(Net(lambda m, x: m.layer((x - m.mean) / 8), mean=mean, layer=dense()), x)
    result = normfuse.optimize(original, x, **options)
    assert [remark.reason for remark in result.report.remarks] == ["ready-for"]
    assert error(result.model, original, x) < (0.01 if "bfloat16" in options.values() else 1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_kernels_take_the_rescaled_epsilon(dtype):
    x = draw([TOKENS])
    original = torch.export.export(pre_norm(rms).eval(), x)
    result = normfuse.optimize(original, x, dtype=dtype, target="cpu")
    assert result.report.verdict and all("kernel" in remark.detail for remark in result.report.remarks)
    assert "statistics" not in reasons(result)


def test_a_branch_reads_the_value_that_it_always_did():
    model = parse(
        """g (float[2,4] x, bool c) => (float[2,4] y, float[2,4] z) {
            h = MatMul(x, w)
            z = LayerNormalization(h, weight)
            y = If(c) <then_branch = a () => (float[2,4] p) {p = Neg(h)},
                       else_branch = b () => (float[2,4] q) {q = Abs(h)}> }""",
        w=np.eye(4, dtype="f") * 1e6,
        weight=np.ones(4, "f"),
    )
    x = {"x": np.random.default_rng(0).normal(size=(2, 4)).astype("f"), "c": np.array(True)}
    result = normfuse.optimize(model, x, dtype="float16")
    onnx.checker.check_model(result.model, full_check=True)
    assert reasons(result) == {"body"} and error(result.model, model, x) < 2e-3


def test_a_sample_that_was_held_out_and_overflows_is_measured_too(exported):
    quiet, loud = draw([TOKENS]), (torch.randn(TOKENS) * 1e5,)
    original = exported(nn.Sequential(dense(1e3), nn.LayerNorm(WIDTH)), quiet)
    assert normfuse.optimize(original, quiet, samples=[quiet], dtype="float16").report.narrowing.examples == 1
    result = normfuse.optimize(original, quiet, samples=[loud], dtype="float16")
    assert result.report.narrowing.examples == 2 and error(result.model, original, loud) < 2e-3


def test_a_wrong_law_is_found_and_left_out(monkeypatch):
    monkeypatch.setattr(laws, "_BOUNDED", (*laws._BOUNDED, "tanh"))
    x = draw([TOKENS])
    model = Net(lambda m, x: rms(m.b(rms(y := m.a(x)) + y.tanh())), a=dense(LOUD), b=dense(LOUD))
    original = export(model.eval(), x)
    report = (result := normfuse.optimize(original, x, ready_for="float16")).report
    assert report.verdict and error(result.model, original, x) == 0 and findings(result).regions
    assert any("failed its check" in note and "Tanh" in note for note in report.notes)


def test_the_ir_shows_the_conversion(exported):
    x = draw([TOKENS])
    original = exported(pre_norm(nn.LayerNorm(WIDTH)), x)
    before, after = (ir_text(original, x, dtype="float16", after=stage) for stage in ("merge", "convert"))
    assert "float16" not in before and "_scaled: float16" in after and "eps=9.99" not in after


def test_a_response_norm_keeps_its_kernel(exported):
    def forward(m, x):
        length = torch.linalg.vector_norm(y := F.gelu(m.up(x)), dim=(1, 2), keepdim=True)
        return m.down(y * (length / (length.mean(-1, keepdim=True) + 1e-6)))

    x = draw([(1, 5, 5, WIDTH)])
    original = exported(Net(forward, up=dense(), down=dense()), x)
    assert "kind='response', channels=16, groups=16, dtype='float16'" in ir_text(
        original, x, dtype="float16", target="cpu"
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [({"dtype": "int4"}, "cannot be converted"), ({"dtype": "float16", "ready_for": "int8"}, "only one")],
)
def test_bad_options(options, words):
    with pytest.raises(normfuse.NormfuseError, match=words):
        normfuse.optimize(dense().eval(), torch.ones(WIDTH), **options)


@pytest.mark.parametrize("exports", [False, True])
def test_a_sample_that_does_not_fit_is_named(exports):
    model, x = dense().eval(), torch.ones(2, WIDTH)
    model = torch.export.export(model, (x,)) if exports else model
    with pytest.raises(normfuse.NormfuseError, match="fit"):
        normfuse.inspect(model, x, samples=[torch.ones(2, 3)], dtype="float16")


@pytest.mark.hub
def test_the_encoder_of_flan_t5():
    from transformers import AutoTokenizer, T5EncoderModel

    name = "google/flan-t5-small"
    texts = ["Translate to German: The house is wonderful.", "Who wrote Hamlet, and in which year was that?"]
    seen, unseen = (
        (torch.tensor([ids[:9]]),) for ids in AutoTokenizer.from_pretrained(name)(texts).input_ids
    )
    model = Net(lambda m, ids: m.encoder(ids)[0], encoder=T5EncoderModel.from_pretrained(name)).eval()
    original = torch.export.export(model, seen)
    result = normfuse.optimize(original, dtype="float16", verify=False)
    assert findings(result).overflows and error(result.model, original, unseen) < 5e-3


def test_only_float32_is_converted():
    program = torch.export.export(dense().eval().bfloat16(), (torch.ones(2, WIDTH).bfloat16(),))
    with pytest.raises(normfuse.NormfuseError, match="start from the model in float32"):
        normfuse.optimize(program, dtype="float16")


def test_the_commands_tell_where_it_overflows_and_what_was_done(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(export(pre_norm(nn.LayerNorm(WIDTH)).eval(), draw([TOKENS])), "m.onnx")
    for command in (
        "inspect m.onnx --ready-for float16",
        "optimize m.onnx -o h.onnx --dtype float16 --report r.json --report r.html",
        "verify m.onnx h.onnx",
    ):
        with pytest.raises(SystemExit) as ending:
            cli.main(command.split())
        assert ending.value.code == 0
    assert "first in /layers.0/MatMul" in " ".join(capsys.readouterr().out.split())
    (region,) = json.loads((tmp_path / "r.json").read_text())["narrowing"]["regions"]
    assert region["peak"] > 65504 and region["peak"] * region["factor"] == region["peak_after"]
    assert region["headroom"] >= LEAST_HEADROOM and "Range by depth" in (tmp_path / "r.html").read_text()


def two_branches(loud):
    """As a decoder that is merged for its first and its later steps."""
    random = np.random.default_rng(0)
    model = parse(
        """g (float[2,8] x, bool c) => (float[2,8] y) {
            s = MatMul(x, loud)
            y = If(c) <
                then_branch = a () => (float[2,8] p) {
                    h = MatMul(x, loud)
                    t = Add(h, s)
                    n = LayerNormalization(t, weight)
                    p = MatMul(n, head)},
                else_branch = b () => (float[2,8] q) {
                    m = LayerNormalization(s, weight)
                    q = MatMul(m, head)}> }""",
        loud=random.normal(size=(8, 8)).astype("f") * loud,
        head=random.normal(size=(8, 8)).astype("f"),
        weight=np.ones(8, "f"),
    )
    return model, [{"x": random.normal(size=(2, 8)).astype("f"), "c": np.array(c)} for c in (True, False) * 2]


def test_branches_are_converted_and_share_their_weights():
    model, inputs = two_branches(LOUD)
    ready = normfuse.optimize(model, samples=inputs[:2], ready_for="float16", skip=PASSES, verify=False)
    half = normfuse.optimize(model, samples=inputs[:3], dtype="float16")
    onnx.checker.check_model(half.model, full_check=True)
    for x in inputs[2:]:
        assert error(ready.model, model, x) == 0 and error(half.model, model, x) < 2e-3
    assert half.report.verdict and reasons(half) == {"body"}
    weights = [each for each in half.model.graph.initializer if each.name.startswith("head")]
    assert [each.data_type for each in weights] == [onnx.TensorProto.FLOAT16]


def test_a_branch_that_no_input_takes_stays_float32():
    model, inputs = two_branches(LOUD)
    result = normfuse.optimize(model, inputs[0], dtype="float16")
    assert reasons(result) == {"body", "unmeasured"} and "unmeasured layers" in str(result.report)
    assert error(result.model, model, inputs[1]) < 2e-3


def test_an_overflow_inside_a_branch_is_not_hidden():
    model, inputs = two_branches(1)
    half = normfuse.optimize(model, inputs[0], dtype="float16").model
    assert run_strictly(half, inputs[0] | {"x": inputs[0]["x"] * 0 + 6e4}).first_out_of_range.overflows
    assert "h" in {each.name for each in run_strictly(half, inputs[0]).ranges}


def test_layers_in_a_body_count_as_float32_products():
    model = Net(lambda m, x: torch.cond(x.sum() > 0, lambda x: m.a(x), torch.neg, (x,)), a=dense(LOUD))
    program = torch.export.export(model.eval().requires_grad_(False), draw([TOKENS]))
    assert "1 matrix product" in str(normfuse.inspect(program, dtype="float16"))


def hidden(mask):
    return 1 - mask[:, None]


def softmax_by_hand(scores):
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


MASKINGS = {
    "scaled": lambda s, mask: ((s + hidden(mask) * torch.finfo().min) * 0.5).softmax(-1),
    "subtracted": lambda s, mask: (s - hidden(mask) * 1e9).softmax(-1),
    "twice": lambda s, mask: (s + hidden(mask) * -1e9 + hidden(mask) * -1e9).softmax(-1),
    "logarithmic": lambda s, mask: (s + hidden(mask) * -1e9).log_softmax(-1).exp(),
    "by hand": lambda s, mask: softmax_by_hand(s.masked_fill(hidden(mask) > 0, -1e9)),
    "mean": lambda s, mask: s * mask[:, None] / mask.sum(1).clamp(min=1e-9)[:, None, None],
}


@pytest.mark.parametrize("name", MASKINGS)
def test_a_row_that_is_all_masked_gives_no_nan(exported, name):
    model = Net(lambda m, x, mask: MASKINGS[name](m.q(x) @ x.transpose(1, 2) / 40, mask) @ x, q=dense())
    inputs = torch.randn(TOKENS), torch.ones(TOKENS[:2])
    result = normfuse.optimize(original := exported(model, inputs), inputs, dtype="float16", verify=False)
    assert error(result.model, original, (inputs[0], torch.tensor([[1.0, 1, 1, 0, 0, 0], [0] * 6]))) < 5e-3
    assert not any(operator.is_matmul for operator in findings(result).wide)


def test_a_sum_in_float64_is_not_scaled(exported):
    model = Net(lambda m, x: (rms(y := m.a(x)), y.sum(dtype=torch.float64)), a=dense(LOUD))
    original = exported(model, x := draw([TOKENS]))
    ready = normfuse.optimize(original, x, ready_for="float16", skip=PASSES, verify=False)
    assert error(ready.model, original, x) == 0


def test_uninitialized_memory_is_no_range():
    def forward(m, x):
        return torch.baddbmm(torch.empty(2, 6, 6), m.q(x), x.transpose(1, 2), beta=0).softmax(-1)

    program = torch.export.export(Net(forward, q=dense()).eval(), draw([TOKENS]))
    litter = [torch.full((2, 6, 6), 1e35) for _ in range(200)]
    del litter
    assert reasons(normfuse.optimize(program, dtype=torch.float16, verify=False)) == {"preparation"}


def test_an_output_that_a_plain_cast_would_overflow_is_named():
    x = draw([TOKENS, TOKENS])
    result = normfuse.optimize(export(attention_with_cache().eval(), x), x, ready_for="float16", verify=False)
    assert [each.operator for each in findings(result).wide if each.reason == "output"] == ["Add"]
    assert "Ready for float16 but for" in str(result.report)

"""A module is converted in its own layers, so that its own code and every exporter are right."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normfuse
from benchmarks import planted
from normfuse.modules.rescaled.stand_ins import CastView

SEEN, UNSEEN = torch.randn(2, 6, 16)


class Stream(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.first, self.last = norm(16), norm(16)
        self.stem.weight.data *= 0.02  # The first epsilon matters.
        self.stem.bias.data *= 0.02
        self.block.weight.data *= 1e6
        self.eval()

    def grown(self, stream):
        return stream + self.block(self.first(stream))

    def forward(self, x):
        return self.head(self.last(self.grown(self.stem(x))))


class Handwritten(nn.Module):
    """It squares its input in that input's own type."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), 1e-5

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


def converted(model, example=SEEN, **options):
    return normfuse.optimize(model, example, **{"dtype": "float16", "target": "portable"} | options)


def error(found, wanted):
    return float((found.detach() - wanted.detach()).abs().max() / wanted.detach().abs().max())


def types(model):
    return {each.dtype for each in model.parameters()}


MODEL = Stream()


@pytest.fixture(scope="module")
def result():
    return converted(MODEL)


def test_its_parameters_are_float16_and_its_own_code_is_right(result):
    assert result.report.verdict and types(result.model) == {torch.float16}
    assert types(MODEL) == {torch.float32} and MODEL.first.eps == 1e-5 > result.model.first.eps
    for model in (result.model, copy.deepcopy(result.model).train(), result.plain()):
        found = model(UNSEEN.half())
        assert found.dtype == torch.float16 and error(found, MODEL(UNSEEN)) < 3e-3
    assert error(result.model(UNSEEN), MODEL(UNSEEN)) < 3e-3
    assert b"normfuse" not in pickle.dumps(result.plain())


def test_verify_agrees(result):
    verdict = normfuse.verify(MODEL, result.model, UNSEEN)
    assert verdict and verdict.precision == "float16"


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


EXPORTERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "jit.trace": lambda model, x: torch.jit.trace(model, (x,), check_trace=False),
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    "torch.save": lambda model, x: reloaded(model),
}


class StartsAtTheInput(Stream):
    def __init__(self):
        super().__init__()
        del self.stem

    def forward(self, x):
        return self.head(self.last(self.grown(1000 * x)))


class EndsInTheStream(Stream):
    def __init__(self):
        super().__init__()
        del self.last, self.head

    def forward(self, x):
        return self.grown(self.stem(x))


class HasALoudActivation(Stream):
    def __init__(self):
        super().__init__(Handwritten)
        self.block = nn.Sequential(self.block, nn.GELU()).eval()


@pytest.fixture(scope="module", params=[StartsAtTheInput, EndsInTheStream, HasALoudActivation])
def adapted(request):
    model = request.param()
    return model, converted(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_every_exporter_sees_multiplications_and_casts(adapted, exporter):
    model, result = adapted
    assert result.report.verdict and types(result.model) == {torch.float16}, result.report.notes
    with torch.no_grad():
        assert error(EXPORTERS[exporter](result.model, SEEN.half())(UNSEEN.half()), model(UNSEEN)) < 3e-3


def test_what_no_layer_holds_has_no_plain_form(adapted):
    with pytest.raises(normfuse.NormfuseError, match="no plain form"):
        adapted[1].plain()


def test_a_ready_module_is_exact_and_any_cast_of_it_holds():
    ready = converted(MODEL, dtype=None, ready_for="float16", skip=["fold", "fuse"]).model
    with torch.no_grad():
        assert torch.equal(ready(UNSEEN), MODEL(UNSEEN))
        exported = torch.export.export(copy.deepcopy(ready), (SEEN,), strict=True).module()
        assert error(exported.half()(UNSEEN.half()), MODEL(UNSEEN)) < 3e-3
        with torch.autocast("cpu", torch.float16):
            found = ready(UNSEEN)
        assert error(found, MODEL(UNSEEN)) < 3e-3
        assert error(ready.half()(UNSEEN.half()), MODEL(UNSEEN)) < 3e-3 and types(ready) == {torch.float16}


@pytest.mark.filterwarnings("ignore:The plain model keeps")
def test_a_ready_module_keeps_a_large_mean_unfolded():
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4)).eval()
    model[0].running_mean.fill_(300)
    result = converted(model, SEEN + 300, dtype=None, ready_for="float16", verify=False)
    assert [each.outcome for each in result.report.remarks] == ["kept"]
    with torch.no_grad():
        for form in (result.model, reloaded(result.model), result.plain()):
            assert "batch_norm" in str(torch.export.export(form, (SEEN,)).graph)
        assert types(reloaded(result.model).half()) == {torch.float16}


class TakesAnAddend(Stream):
    def forward(self, x, addend=None):
        stream = self.stem(x)
        return self.head(self.last(self.grown(stream if addend is None else stream + addend)))


def test_floats_in_an_argument_that_no_input_had_are_refused():
    model, addend = TakesAnAddend(), SEEN / 50
    without = converted(model, verify=False).model
    for form in (without, copy.deepcopy(without), reloaded(without)):
        with pytest.raises(normfuse.NormfuseError, match="no floats in the argument addend"):
            form(UNSEEN, addend)
    assert error(without(x=UNSEEN, addend=None), model(UNSEEN)) < 3e-3
    given = converted(model, samples=[(SEEN, addend)], verify=False).model
    assert error(given(UNSEEN, addend=addend), model(UNSEEN, addend)) < 3e-3


def test_two_arguments_that_come_in_turn_each_get_their_multiplication():
    class Either(StartsAtTheInput):
        def forward(self, x=None, y=None):
            return super().forward(y if x is None else x)

    result = converted(model := Either(), {"x": SEEN}, samples=[{"y": SEEN}], verify=False)
    assert types(result.model) == {torch.float16}
    for call in ({"x": UNSEEN}, {"y": UNSEEN}):
        assert error(result.model(**call), model(**call)) < 3e-3


def test_bfloat16_is_read_without_a_float32_copy():
    model = copy.deepcopy(MODEL).bfloat16()
    stand_in = CastView(model, torch.float32).module.block.weight
    assert stand_in.dtype == torch.float32 and stand_in.untyped_storage().nbytes() == 4
    result = converted(model, SEEN.bfloat16())
    assert (
        result.report.verdict and types(result.model) == {torch.float16} and types(model) == {torch.bfloat16}
    )
    assert error(result.model(UNSEEN.half()), model.float()(UNSEEN)) < 3e-3


def test_a_batch_norm_with_a_huge_variance_is_rescaled_and_folded():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).eval()
    model[0].weight.data *= 1e5
    model[1].running_var.fill_(4e9)
    result = converted(model)
    assert types(result.model) == {torch.float16} and [each.outcome for each in result.report.remarks] == [
        "folded"
    ]
    for form in (result.model, result.plain()):
        assert error(form(UNSEEN.half()), model(UNSEEN)) < 3e-3


class ReadsANumber(Stream):
    def forward(self, x):
        stream = self.grown(self.stem(x))
        self.peak = max(stream.float().flatten().tolist())
        return self.head(self.last(stream))


class KeepsTheStream(Stream):
    def forward(self, x):
        self.kept = self.grown(self.stem(x))
        return self.head(self.last(self.kept))


class HasAnotherWay(Stream):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(16, 16).eval()

    def forward(self, x, y=None):
        return self.head(self.last(self.grown(self.stem(x) if y is None else self.other(y))))


class FillsWithALargeNumber(Stream):
    def forward(self, x):
        return F.softmax(super().forward(x).masked_fill(torch.arange(16) > 12, -1e9), -1)


class WritesToItsArgument(Stream):
    def forward(self, x):
        return super().forward(x.relu_())


class WritesToAWeight(Stream):
    def forward(self, x):
        with torch.no_grad():
            self.head.bias[:4].zero_()
        return super().forward(x)


class WritesThroughData(Stream):
    def forward(self, x):
        self.head.weight.data[:4] = 0
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (WritesThroughData, "writes to its own parameters"),
        (WritesToItsArgument, "writes to an argument"),
        (WritesToAWeight, "writes to its own parameters"),
        (ReadsANumber, "Python code reads"),
        (KeepsTheStream, "outlives the call"),
        (HasAnotherWay, "other.weight, which none of the inputs uses"),
        (FillsWithALargeNumber, "does not run in a 16-bit type"),
    ],
)
def test_what_its_layers_cannot_hold_is_left_to_its_graphs(kind, cause):
    result = converted(model := kind(), verify=False)
    assert types(result.model) == {torch.float32} and cause in result.report.notes[0]
    with torch.no_grad():
        assert error(result.model(UNSEEN.half()), model(UNSEEN.clone())) < 3e-3


def test_a_write_through_a_view_keeps_one_scale():
    class Writing(Stream):
        def forward(self, x):
            stream = x.new_zeros(len(x), 16)
            stream[:, :8] = self.stem(x)[:, :8]
            stream[:, 8:] += self.stem(x)[:, 8:]
            return self.head(self.last(self.grown(stream)))

    result = converted(model := Writing(), verify=False)
    assert types(result.model) == {torch.float16}
    assert error(result.model(UNSEEN.half()), model(UNSEEN)) < 3e-3


def test_save_pretrained_writes_a_checkpoint_that_holds(tmp_path):
    model = planted.qwen3()
    result = converted(model, planted.draw(model) | {"use_cache": False}, verify=False)
    result.plain().save_pretrained(tmp_path)
    loaded, unseen = type(model).from_pretrained(tmp_path), planted.draw(model)
    assert types(loaded) == {torch.float16} and result.model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert error(loaded(**unseen).logits, model(**unseen).logits) < 5e-3


def test_save_pretrained_is_refused_where_a_config_cannot_say_it(tmp_path):
    model = planted.llama(3)
    call = planted.draw(model) | {"use_cache": False, "output_hidden_states": True}
    result = converted(model, call, verify=False)
    with pytest.raises(normfuse.NormfuseError, match="A config cannot say"):
        result.model.save_pretrained(tmp_path)
    with torch.no_grad():
        found, wanted = (each(**call).hidden_states[2] for each in (result.model, model))
    assert error(found, wanted) < 5e-3
    with pytest.raises(normfuse.NormfuseError, match="other results than those that were rescaled"):
        result.model(call["input_ids"])

import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import normfuse
from normfuse.errors import NormfuseError
from normfuse.modules.plain.pairs import wiring_of
from tests.frontends.torch.models import Lambda, assert_agree, conv_block, needs_torchscript, randomized

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:torch.quant"
)
IMAGE = torch.randn(2, 4, 4, 4)


def result_for(model, example=IMAGE, **options):
    return normfuse.optimize(model, example, target="portable", verify=False, **options)


def fates(result):
    return {remark.name: str(remark.reason or remark.outcome) for remark in result.plain_report.remarks}


def test_batch_norms_become_identities_and_other_tools_take_the_result():
    torchvision = pytest.importorskip("torchvision")
    head = nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 4), nn.BatchNorm1d(4)
    model = randomized(nn.Sequential(torchvision.models.resnet.BasicBlock(4, 4), *head))
    result = result_for(model)
    plain = result.plain()
    assert result.plain_report.verdict and set(fates(result).values()) == {"folded"}
    assert [type(layer) for layer in (plain[0].bn1, plain[0].bn2, plain[2], plain[4])] == [nn.Identity] * 4
    assert b"normfuse" not in pickle.dumps(plain)
    assert "quantized" in type(torch.ao.quantization.quantize_dynamic(plain)[3]).__module__
    assert_agree(result.model, model, IMAGE)


@needs_torchscript
def test_torchscript_takes_a_plain_model():
    model = conv_block()
    assert_agree(torch.jit.script(result_for(model).plain()), model, torch.randn(3, 4, 4, 4))


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_a_reparametrized_weight_loads_into_the_layer_without_it(wrap):
    model, bare = nn.Sequential(wrap(nn.Conv2d(4, 4, 1))).eval(), nn.Sequential(nn.Conv2d(4, 4, 1))
    plain = result_for(model).plain()
    bare.load_state_dict(plain.state_dict())
    plain.load_state_dict(bare.state_dict())
    torch.save(plain, io.BytesIO())
    assert type(plain[0]) is nn.Conv2d
    assert_agree(bare, model, IMAGE)


def test_a_hifigan_loads_into_its_class_without_weight_norm(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"upsample_rates": [2], "upsample_kernel_sizes": [4], "resblock_kernel_sizes": [3]}
    config = transformers.SpeechT5HifiGanConfig(
        model_in_dim=4,
        upsample_initial_channel=8,
        resblock_dilation_sizes=[[1]],
        initializer_range=0.3,
        **sizes,
    )
    model, x = transformers.SpeechT5HifiGan(config), torch.randn(5, 4)
    model.apply_weight_norm()
    result_for(model.eval(), x).plain().save_pretrained(tmp_path)
    assert_agree(type(model).from_pretrained(tmp_path), model, x)


def test_a_checkpoint_that_would_load_as_another_function_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(num_channels=4, embedding_size=4, hidden_sizes=[4], depths=[1])
    plain = result_for(randomized(transformers.ResNetForImageClassification(config))).plain()
    for part in (plain, plain.resnet, copy.deepcopy(plain)):
        with pytest.raises(NormfuseError, match="another function"):
            part.save_pretrained(tmp_path)
    pickled = pickle.dumps(plain)
    assert b"normfuse" not in pickled
    with pytest.raises(TypeError):
        pickle.loads(pickled).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_hand_written_norm_that_stays_is_reported():
    def forward(self, x):
        return nn.functional.linear(x, self.g * self.v / self.v.norm(dim=1, keepdim=True))

    scaled = Lambda(forward, g=nn.Parameter(torch.rand(4, 1)), v=nn.Parameter(torch.randn(4, 4)))
    result = result_for(nn.Sequential(conv_block(), scaled).eval())
    with pytest.warns(UserWarning, match="keeps 1;"):
        result.plain()
    assert fates(result) == {"0.1": "folded", "1": "no-absorber"}


def test_subclasses_become_stock_layers_where_those_do_the_same():
    timm = pytest.importorskip("timm")
    layers = (
        timm.layers.StdConv2d(4, 4, 3),
        timm.layers.BatchNormAct2d(4),
        timm.layers.StdConv2dSame(4, 4, 1, 2),
    )
    model = randomized(nn.Sequential(*layers))
    with pytest.warns(UserWarning, match="keeps 2"):
        plain = result_for(model).plain()
    assert type(plain[0]) is nn.Conv2d and type(plain[1][-1]) is nn.ReLU and type(plain[2]) is type(layers[2])
    assert_agree(plain, model, torch.randn(1, 4, 7, 6))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x, weight=None):
        y = self.bn(self.conv(x))
        return y if weight is None or y.sum() > 0 else y * weight


class Flag(Pair):
    def forward(self, x, raw=False):
        y = self.conv(x)
        return y if raw else self.bn(y)


class Optional(Pair):
    def forward(self, x, skip=None):
        y = self.conv(x)
        return self.bn(y if skip is None else y + skip)


class OnData(Pair):
    def forward(self, x):
        return self.bn(x if x.sum() > 1e9 else self.conv(x))


class OtherMethod(Pair):
    def features(self, x):
        return self.conv(x)


class Keeps(Pair):
    def forward(self, x):
        self.last = self.conv(x)
        return self.bn(self.last)


class ReadsWeight(Pair):
    def forward(self, x, penalty=False):
        return self.bn(self.conv(x)) + (self.conv.weight.sum() if penalty else 0)


class IsTrue(Pair):
    def forward(self, x, raw=False):
        y = self.conv(x)
        return y if raw is True else self.bn(y)


class OnType(Pair):
    def forward(self, x):
        if isinstance(x, list):
            return self.bn(sum(self.conv(each) for each in x))
        return self.bn(self.conv(x))


class OnAttribute(Pair):
    normalize = True

    def forward(self, x):
        if self.normalize:
            return self.bn(self.conv(x))
        return self.conv(x)


class Tied(Pair):
    def decode(self, z):
        return nn.functional.conv_transpose2d(z, self.conv.weight)


class MethodOption(Pair):
    def initial_state(self, x, normalize=True):
        y = self.conv(x)
        return self.bn(y) if normalize else y


class Recovers(Pair):
    def forward(self, x):
        y = self.conv(x)
        try:
            y = self.bn(y)
        except RuntimeError:
            return y
        return y


class OnMissingResult(Pair):
    def __init__(self):
        super().__init__()
        self.gate = Lambda(lambda self, x: x if x.shape[0] > 1 else None)

    def forward(self, x):
        y = self.conv(x)
        return y if self.gate(x) is None else self.bn(y)


class ByName(Pair):
    def step(self, name, x):
        return getattr(self, name)(x)


def hooked():
    model = Pair()
    model.conv.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "make",
    [
        *(Flag, Optional, OnData, OtherMethod, Keeps, ReadsWeight, hooked),
        *(IsTrue, OnType, OnAttribute, Tied, MethodOption, Recovers, OnMissingResult, ByName),
    ],
)
def test_what_another_call_could_observe_is_left_and_named(make):
    result = result_for(randomized(make()))
    with pytest.warns(UserWarning, match="keeps bn"):
        assert isinstance(result.plain().bn, nn.BatchNorm2d)
    assert fates(result) == {"bn": "no-absorber"}


class Parent(nn.Module):
    depth = 3

    def __init__(self):
        super().__init__()
        self.steps, self.blocks = conv_block(), nn.Sequential(Pair())

    def forward(self, x):
        return self.blocks(self.steps(x))


def parent_with(method):
    return randomized(type("Model", (Parent,), {"other": method})())


def folded(model):
    return {
        second
        for _, second in wiring_of(model, lambda m: m(IMAGE)).pairs()
        if second in ("steps.1", "blocks.0.bn")
    }


def tapped(self, x, taps=(2,)):
    outputs = []
    for index, layer in enumerate(self.steps):
        x = layer(x)
        if index in taps:
            outputs.append(x)
    return outputs


def stopped(self, x, last):
    for name, layer in self.steps.named_children():
        x = layer(x)
        if name == last:
            break
    return x


def looped(self, x):
    for index in range(len(self.steps)):
        x = self.steps[index](x)
    return x


def stored(self, x):
    table = {"block": self.blocks[0]}
    return table["block"].conv(x)


def first_half(block, x):
    return block.conv(x)


HIDDEN = functools.partial(first_half)


@pytest.mark.parametrize(
    ("method", "kept"),
    [
        (lambda self, x: self.steps[:1](x), "steps.1"),
        (lambda self, x, n: self.steps[:n](x), "steps.1"),
        (lambda self, x: self.steps[: self.depth](x), "steps.1"),
        (lambda self, x: [layer(x) for layer in self.steps], "steps.1"),
        (lambda self: self.steps[1].eps, "steps.1"),
        (tapped, "steps.1"),
        (stopped, "steps.1"),
        (lambda self, x, **options: self.blocks[0].conv(x) if options.get("raw") else x, "blocks.0.bn"),
        (lambda self, x: first_half(self.blocks[0], x), "blocks.0.bn"),
        (lambda self, x: HIDDEN(self.blocks[0], x), "blocks.0.bn"),
        (lambda self, x: [m(x) for m in self.blocks.modules()], "blocks.0.bn"),
        (property(lambda self: self.blocks[0].conv.weight), "blocks.0.bn"),
        (stored, "blocks.0.bn"),
        (looped, None),
        (lambda self, x: self.steps[:2](x), None),
        (lambda self, x, n: self.blocks[:n](x), None),
        (lambda self, x: x.to(self.steps[0].weight.dtype) * self.steps[0].out_channels, None),
    ],
)
def test_a_method_of_any_ancestor_keeps_only_the_pair_that_it_can_part(method, kept):
    assert folded(parent_with(method)) == {"steps.1", "blocks.0.bn"} - {kept}


@pytest.mark.parametrize(
    ("result", "pairs"), [("self.bn(y)", [("conv", "bn")]), ("y if raw is True else self.bn(y)", [])]
)
def test_code_without_source_folds_only_if_it_has_no_condition(result, pairs):
    scope = {}
    exec(f"def forward(self, x, raw=False):\n y = self.conv(x)\n return {result}", scope)
    model = type("Typed", (Pair,), {"forward": scope["forward"]})().eval()
    assert list(wiring_of(model, lambda m: m(IMAGE)).pairs()) == pairs


def test_the_report_names_the_method_that_keeps_a_norm():
    (remark,) = result_for(randomized(Tied())).plain_report.remarks
    assert remark.detail == "Tied.decode reads the weights of conv"


def test_a_batch_norm_subclass_with_another_path_stays():
    class Skips(nn.BatchNorm2d):
        def forward(self, x):
            return x if x.shape[-1] == 1 else super().forward(x)

    (remark,) = result_for(randomized(nn.Sequential(nn.Conv2d(4, 4, 1), Skips(4)))).plain_report.remarks
    assert remark.reason and "Skips.forward" in remark.detail


def test_a_standardized_weight_that_a_parent_reads_stays():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pytest.importorskip("timm").layers.StdConv2d(4, 4, 1)

        def forward(self, x, back=False):
            return nn.functional.conv_transpose2d(x, self.conv.weight) if back else self.conv(x)

    (remark,) = result_for(Reads().eval()).plain_report.remarks
    assert remark.reason and remark.detail == "Reads.forward reads the weights of conv"


@pytest.mark.parametrize("name", ["resnet18", "test_efficientnet", "transformers"])
def test_the_many_methods_of_a_library_model_prevent_nothing(name):
    if name == "transformers":
        transformers = pytest.importorskip("transformers")
        config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8)
        model = transformers.ResNetForImageClassification(config)
    else:
        model = pytest.importorskip("timm").create_model(name)
    wiring = wiring_of(model.eval(), lambda m: m(torch.randn(1, 3, 32, 32)))
    norms = {name for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)}
    assert norms <= {second for _, second in wiring.pairs()}


def test_branches_elsewhere_prevent_nothing():
    assert fates(result_for(randomized(Pair()))) == {"bn": "folded"}


def test_a_parent_that_reaches_in_and_a_norm_on_another_axis_prevent_a_fold():
    model = Lambda(lambda self, x: self.block(x) + self.block[:1](x), block=conv_block())
    assert fates(result_for(model)) == {"block.1": "no-absorber"}
    model = randomized(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    assert fates(result_for(model, IMAGE[0])) == {"1": "no-absorber"}


def test_the_passes_reasons_and_the_skip_list_hold():
    model = randomized(
        nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), conv_block())
    )
    assert fates(result_for(model, skip="3")) == {"0": "zero-padding", "3.1": "skipped"}


def test_only_a_module_has_a_plain_form():
    with pytest.raises(NormfuseError, match="Only a module"):
        result_for(torch.export.export(conv_block(), (IMAGE,))).plain()


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        state = None
        for _ in x.shape:
            state = (x, 1)
        return self.norm(self.conv(x)), state


class Nested(Looping):
    def search(self):
        for a in range(40):
            for b in range(40):
                for c in range(40):
                    for d in range(40):
                        for e in range(40):
                            yield a, b, c, d, e


def test_a_loop_of_unknown_length_that_sets_a_variable_is_read_to_its_end():
    assert list(wiring_of(Looping().eval(), lambda model: model(IMAGE)).pairs()) == [("conv", "norm")]


def test_a_method_that_takes_too_long_to_read_keeps_only_the_norms_of_its_module():
    model = nn.ModuleList([Nested(), Nested(), Looping()]).eval()
    wiring = wiring_of(model, lambda model: [each(IMAGE) for each in model])
    assert list(wiring.pairs()) == [("2.conv", "2.norm")]
    assert "Nested.search has too many loops" in wiring.why_seen("1.norm")

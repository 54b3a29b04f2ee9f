"""What the layout and the work between convolutions gain: python -m benchmarks.convolutions JOB

cpu  the optimized module over the same without the layout pass, and under torch.compile over that alone
gpu  large float16 models, over eager and over torch.compile with and without its freezing
"""

import argparse
import warnings
from functools import partial

import timm
import torch
import torch._inductor.config
import torchvision
from diffusers import UNet2DConditionModel
from diffusers.models.autoencoders.vae import Decoder

import normfuse
from benchmarks import zoo
from benchmarks.figures import record
from normfuse.driver.tuning.torch import in_a_row
from normfuse.support.timing import compare


def vae_decoder(size):
    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return decoder, (torch.randn(1, 4, size // 8, size // 8),)


def unet():
    model = zoo.FirstOutput(
        UNet2DConditionModel(cross_attention_dim=768), "sample", "timestep", "encoder_hidden_states"
    )
    return model, (torch.randn(2, 4, 64, 64), torch.tensor([10, 10]), torch.randn(2, 77, 768))


def classifier(create, name, batch):
    return create(name), (torch.randn(batch, 3, 224, 224),)


ON_A_CPU = {
    **{name: partial(zoo.module, name) for name in ("vae_decoder", "resnet50_gn", "conv_tasnet")},
    "sd_vae_decoder_128": partial(vae_decoder, 128),
    **{name: partial(classifier, timm.create_model, name, 1) for name in ("regnety_004", "regnety_016")},
}
ON_A_GPU = {
    "sd_vae_decoder_512": partial(vae_decoder, 512),
    "resnet50": partial(classifier, torchvision.models.get_model, "resnet50", 64),
    "resnet50_gn": partial(classifier, timm.create_model, "resnet50_gn", 64),
    "sd_unet": unet,
}


def speedup(baseline, candidate, inputs, seconds):
    calls = (in_a_row(partial(model, *inputs), inputs[0].device, calls=1) for model in (baseline, candidate))
    return f"{compare(*calls, seconds=seconds).speedup:.2f}"


def compiled(model, inputs, *, freezing):
    """Each gets a function of its own, or Dynamo would serve it what it has compiled with other settings."""
    scope = {"model": model}
    exec("def call(*inputs): return model(*inputs)", scope)
    function = torch.compile(scope["call"], dynamic=False)
    with torch._inductor.config.patch(freezing=freezing):
        function(*inputs)
    return function


def against_inductor(model, optimized, inputs, seconds):
    for freezing in (False, True):
        peer, name = compiled(model, inputs, freezing=freezing), "freezing" if freezing else "compile"
        yield f"over {name}", speedup(peer, optimized, inputs, seconds)
        under = compiled(optimized, inputs, freezing=freezing)
        yield f"under {name}", speedup(peer, under, inputs, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("cpu", "gpu"))
    parser.add_argument("names", nargs="*", help="of models; all by default")
    parser.add_argument("--seconds", type=float, default=2, help="for each comparison")
    parser.add_argument("--no-compile", dest="compiles", action="store_false")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    builders = ON_A_CPU if options.job == "cpu" else ON_A_GPU
    for name in options.names or builders:
        model, inputs = builders[name]()
        model.eval()
        if options.job == "gpu":
            model.half().cuda()
            inputs = tuple((x.half() if x.is_floating_point() else x).cuda() for x in inputs)
        with torch.no_grad():
            optimized = normfuse.optimize(model, inputs, verify=False).model
            figures = {"over eager": speedup(model, optimized, inputs, options.seconds)}
            if options.job == "cpu":
                plain = normfuse.optimize(model, inputs, verify=False, skip="layout").model
                figures["from the layout"] = speedup(plain, optimized, inputs, options.seconds)
            if options.compiles:
                figures.update(against_inductor(model, optimized, inputs, options.seconds))
        record(f"convolutions-{options.job}", {"model": name}, figures)


if __name__ == "__main__":
    main()
